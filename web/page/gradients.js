// Solves for the chosen model and batch, and shows each result as it arrives.

import { Batch } from "./batch.js";
import { counted, download, figure, find, say } from "./dom.js";
import { run } from "./job.js";
import { showSweeps } from "./sweeps.js";
import { Task } from "./task.js";

/** @param {import("./report.js").Keep} keep */
export function setUpGradients(keep) {
  const task = new Task("#gradients", () => batch.isComplete() && start());
  const batch = new Batch(() => {
    task.stop();
    say(task.line, "");
    hideResults();
  });

  /** @param {string} [sample] */
  const start = (sample) =>
    task.perform(async (signal) => {
      hideResults();
      if (sample) await batch.takeSample(await run("sample", sample, signal));
      signal.throwIfAborted();
      await run("solve", batch.chosen(), signal, (news) => {
        if (news.stage) task.show(news.stage, news.share);
        if (news.run) keep(news.run);
        show(news);
      });
    });

  for (const button of document.querySelectorAll("button")) {
    if (button.dataset.sample) button.onclick = () => start(button.dataset.sample);
  }
}

function hideResults() {
  for (const part of find("#results", HTMLElement).children) part.setAttribute("hidden", "");
}

/** @param {string} part @param {Parameters<typeof say>[1]} [text] @param {Parameters<typeof say>[2]} [tone] */
function reveal(part, text, tone) {
  find(part, HTMLElement).hidden = false;
  if (text) say(find(`${part} p`, HTMLElement), text, tone);
}

/** @param {import("./worker/solve.js").News} news */
function show({ found, inspection, run, audit }) {
  if (found) {
    reveal("#found", `The loss is ${figure(found.loss)}, and ${counted(found.count, "tensor")} got a gradient.`);
    find("#found button", HTMLElement).onclick = () => download("gradients.safetensors", found.file);
  }
  if (inspection) {
    showSweeps(inspection);
    reveal("#sweeps");
  }
  if (run?.check) {
    const { passed, worst_tensor, relative_error, tolerance, lost_at } = run.check;
    const whose = run.backend === "cpu" ? "The CPU path's" : "The GPU's";
    const verdict = passed ? `Passed. ${whose} gradients agree with` : `Failed. ${whose} gradients differ from`;
    const worst = `The worst is ${worst_tensor}, with a relative error of ${figure(relative_error)}; ${figure(tolerance)} is allowed.`;
    const cause = lost_at ? ` Rounding in f32 explains it: the digits are lost at ${lost_at}.` : "";
    reveal("#check", `${verdict} the CPU path's in f64. ${worst}${cause}`, passed ? "passed" : "error");
  }
  if (run?.cpu_ms !== undefined) {
    const { gpu_ms, cpu_ms } = run;
    const cpu = `${figure(cpu_ms)} ms on the CPU path, which has one thread here`;
    const gpu = gpu_ms && `${figure(gpu_ms)} ms on WebGPU, and ${cpu}. WebGPU is ${figure(cpu_ms / gpu_ms)} times as fast`;
    reveal("#times", `The forward pass and every gradient take ${gpu || cpu}.`);
  }
  if (audit) {
    reveal("#audit");
    find("#audit iframe", HTMLIFrameElement).srcdoc = audit;
    find("#audit button", HTMLElement).onclick = () => download("audit.html", audit);
  }
}
