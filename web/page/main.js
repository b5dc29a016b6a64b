// Names the adapter, and sets up the page's three parts.

import { find, messageOf, say } from "./dom.js";
import { setUpGradients } from "./gradients.js";
import { run } from "./job.js";
import { setUpPicture } from "./picture.js";
import { setUpReport } from "./report.js";

const line = find("#adapter", HTMLElement);
try {
  const adapter = await run("adapter", undefined);
  const kind = adapter.class === "software" ? ", which is software and no GPU" : "";
  line.textContent =
    adapter.backend === "cpu"
      ? `This browser offers no WebGPU adapter, so the page uses the CPU path.${isSecureContext ? "" : " WebGPU needs https or localhost."}`
      : `WebGPU on ${adapter.name}${kind}.`;
  setUpGradients(adapter, setUpReport(adapter));
  setUpPicture(adapter);
} catch (error) {
  say(line, `nilgrad could not start: ${messageOf(error)}`, "error");
}
