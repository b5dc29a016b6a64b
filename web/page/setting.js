// nilgrad's version and the adapter, which the page's head names once they are known.

import { find, messageOf, say } from "./dom.js";
import { remembered } from "./fetch.js";
import { run } from "./job.js";

const line = find("#adapter", HTMLElement);

export const setting = remembered(async () => {
  try {
    const found = await run("setting", undefined);
    showAdapter(found.adapter);
    find("#version", HTMLElement).textContent = `This is nilgrad ${found.version}.`;
    return found;
  } catch (error) {
    say(line, `nilgrad could not start. ${messageOf(error)}`, "error");
    throw error;
  }
});

/** @param {import("./worker/device.js").Adapter} adapter */
function showAdapter({ name, info, error }) {
  const hint = isSecureContext ? "" : " WebGPU needs https or localhost.";
  if (!info) say(line, `WebGPU on ${name} did not open: ${error}. The report below records this.`, "error");
  else if (info.backend === "cpu") say(line, `This browser offers no WebGPU adapter, so the page uses the CPU path.${hint}`);
  else say(line, `WebGPU on ${name}${info.class === "software" ? ", which is software and no GPU" : ""}.`);
}
