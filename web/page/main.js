// Names the adapter, and sets up the page's three parts.

import { find, messageOf, say } from "./dom.js";
import { setUpGradients } from "./gradients.js";
import { run } from "./job.js";
import { setUpPicture } from "./picture.js";
import { setUpReport } from "./report.js";

const line = find("#adapter", HTMLElement);
const adapter = run("adapter", undefined);
// The controls work while the library is still on its way.
setUpGradients(setUpReport(adapter));
setUpPicture(adapter);
try {
  const { name, info, error } = await adapter;
  const hint = isSecureContext ? "" : " WebGPU needs https or localhost.";
  if (!info) say(line, `WebGPU on ${name} did not open: ${error}. Please save the report below, and send it in.`, "error");
  else if (info.backend === "cpu") say(line, `This browser offers no WebGPU adapter, so the page uses the CPU path.${hint}`);
  else say(line, `WebGPU on ${name}${info.class === "software" ? ", which is software and no GPU" : ""}.`);
} catch (error) {
  say(line, `nilgrad could not start: ${messageOf(error)}`, "error");
}
