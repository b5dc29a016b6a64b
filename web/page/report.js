// Runs the workloads, and saves the report.

import { download, find, messageOf, onPress } from "./dom.js";
import { run } from "./job.js";
import { record, runs } from "./runs.js";
import { setting } from "./setting.js";
import { Task } from "./task.js";

/** The rows of `nilgrad bench`. */
const WORKLOADS = Object.entries({ tiny: 16384, mnist: 128, wide: 512, deep: 64, conv: 16, attention: 4 });

/** What the keys of a run mean, for the reader of the file. */
const KEYS = {
  began: "Milliseconds since 1970.",
  model: "The workload, or the model's file.",
  outcome: "One of: passed, failed, stopped, not run, running.",
  reason: "Why it failed or was stopped.",
  rows: "The examples in the batch.",
  backend: "Where the gradients were computed: webgpu or cpu.",
  first_gradient_ms: "The time of the first gradients, with planning and compiling.",
  check: "The gradients against the CPU path's in f64. Its relative_error is that of the worst tensor.",
  gpu_ms: "The mean time of the forward pass and every gradient, on WebGPU.",
  cpu_ms: "The same on one thread of the CPU.",
};

export function setUpReport() {
  const task = new Task("#report", () => task.perform((signal) => runWorkloads(task, signal)));
  onPress(find("#save-report", HTMLElement), save);
}

/** Each has a worker of its own, so the next still runs however one fails. @param {Task} task @param {AbortSignal} signal */
async function runWorkloads(task, signal) {
  let failed = 0;
  for (const [done, [name, rows]] of WORKLOADS.entries()) {
    const show = (stage = "Starting…", share = 0) => task.show(`${name}: ${stage}`, (done + share) / WORKLOADS.length);
    const { outcome } = await record(name, signal, (keep) => {
      show();
      return run("workload", { name, rows }, signal, ({ stage, share, measured }) => {
        if (stage) show(stage, share);
        keep(measured);
      });
    });
    if (outcome === "failed") failed++;
  }
  if (failed) throw new Error(`${failed} of ${WORKLOADS.length} workloads failed. The table says why.`);
}

async function save() {
  const found = await setting().catch((error) => ({ version: null, adapter: { error: messageOf(error) } }));
  const report = { version: 2, nilgrad: found.version, browser: navigator.userAgent, adapter: found.adapter, runs, keys: KEYS };
  download("nilgrad-report.json", `${JSON.stringify(report, null, 2)}\n`);
}
