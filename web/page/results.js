// Shows each result of a solve as it arrives.

import { counted, download, figure, find, make, onPress, say } from "./dom.js";
import { pause, showSweeps } from "./sweeps.js";

export function clearResults() {
  for (const part of find("#results", HTMLElement).children) part.setAttribute("hidden", "");
  pause();
  document.querySelector("#audit iframe")?.remove();
}

/** @param {string} part @param {Parameters<typeof say>[1]} [text] @param {Parameters<typeof say>[2]} [tone] */
function reveal(part, text, tone) {
  find(part, HTMLElement).hidden = false;
  if (text) say(find(`${part} p`, HTMLElement), text, tone);
}

/** @param {import("./worker/solve.js").News} news */
export function showResults({ found, sweeps, measured, audit }) {
  if (found) {
    reveal("#found", `The loss is ${figure(found.loss)}, and ${counted(found.count, "tensor")} got a gradient.`);
    onPress(find("#found button", HTMLElement), () => download("gradients.safetensors", found.file));
  }
  if (sweeps) {
    showSweeps(sweeps);
    reveal("#sweeps");
  }
  if (measured?.check) {
    const { passed, worst_tensor, relative_error, tolerance, lost_at } = measured.check;
    const whose = measured.backend === "cpu" ? "The CPU path's" : "The GPU's";
    const verdict = passed ? `Passed. ${whose} gradients agree with` : `Failed. ${whose} gradients differ from`;
    const worst = `The worst is ${worst_tensor}, with a relative error of ${figure(relative_error)}; ${figure(tolerance)} is allowed.`;
    const cause = lost_at ? ` Rounding in f32 explains it: the digits are lost at ${lost_at}.` : "";
    reveal("#check", `${verdict} the CPU path's in f64. ${worst}${cause}`, passed ? "passed" : "error");
  }
  if (measured?.cpu_ms !== undefined) {
    const { gpu_ms, cpu_ms } = measured;
    const cpu = `${figure(cpu_ms)} ms on the CPU path, which has one thread here`;
    const gpu = gpu_ms && `${figure(gpu_ms)} ms on WebGPU, and ${cpu}. WebGPU is ${figure(cpu_ms / gpu_ms)} times as fast`;
    reveal("#times", `The forward pass and every gradient take ${gpu || cpu}.`);
  }
  if (audit) {
    reveal("#audit");
    // Each audit gets a new frame: Chromium does not lay out one that has been hidden and is loaded again.
    const frame = make("iframe", { title: "The audit", srcdoc: audit });
    frame.sandbox.add("allow-scripts");
    find("#audit", HTMLElement).append(frame);
    onPress(find("#audit button", HTMLElement), () => download("audit.html", audit));
  }
}
