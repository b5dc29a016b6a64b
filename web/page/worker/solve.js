// Gradients, their check, their time and their audit.

import { messageOf } from "../dom.js";
import { audit, Device, Model, Solver, toSafetensors } from "../pkg/nilgrad.js";
import { isHardware, open } from "./device.js";
import { load } from "./files.js";
import { sweepsOf } from "./sweeps.js";
import { filled } from "./tensors.js";
import { withOpenBatch, withoutFlags } from "./wording.js";

/** @import { Check, Data, Options, Schedule, Tensors } from "../pkg/nilgrad.js" */
/** @typedef {{ model: Model, options: Options, inputs: Data, targets: Data }} Problem */
/**
 * @typedef {object} Measured What the report keeps of a run.
 * @property {number} [rows]
 * @property {string} [backend]
 * @property {number} [first_gradient_ms] With planning and compiling.
 * @property {Check} [check]
 * @property {number} [gpu_ms]
 * @property {number} [cpu_ms]
 */
/**
 * @typedef {object} News
 * @property {string} [stage] What begins now.
 * @property {number} [share] How much is done, from 0 to 1.
 * @property {Measured} [measured] All so far.
 * @property {{ loss: number, count: number, file: Uint8Array<ArrayBuffer> }} [found]
 * @property {import("./sweeps.js").Sweeps} [sweeps]
 * @property {string} [audit] A page of HTML.
 */

/**
 * @param {import("./files.js").Chosen} chosen
 * @param {(news: News) => void} tell
 */
export async function solve(chosen, tell) {
  const [device, problem] = [await open(), await load(chosen)];
  const { model, options, inputs, targets } = problem;
  await measure(device, problem, tell, (loss, gradients, schedule) => {
    tell({ found: { loss, count: gradients.size, file: toSafetensors(gradients) } });
    tell({ sweeps: sweepsOf(model, options, schedule, inputs, [...targets.keys()]) });
  }).catch((error) => {
    throw error instanceof WebAssembly.RuntimeError ? error : new Error(withOpenBatch(messageOf(error), model.summary()));
  });
  tell({ stage: "Following the gradient for the audit…", share: 0.8 });
  // An audit runs both schedules.
  const forAudit = { ...options, schedule: undefined };
  const { html } = await audit(device, model, forAudit, inputs, targets, chosen.model.path);
  tell({ audit: withoutFlags(html) });
}

/**
 * Without a GPU the batch is a sixteenth of `rows`.
 * @param {{ name: string, rows: number }} given
 * @param {(news: News) => void} tell
 */
export async function workload({ name, rows }, tell) {
  const [device, model] = [await open(), Model.fromRecipe(name)];
  const batch = isHardware(device.info) ? rows : Math.ceil(rows / 16);
  const { input, output } = model.summary();
  const [inputs, targets] = [input, output].map(({ shape }) => filled([batch, ...shape], () => 2 * Math.random() - 1));
  await measure(device, { model, options: { loss: "mse", batch }, inputs, targets }, tell);
}

/**
 * @param {Device} device
 * @param {Problem} problem
 * @param {(news: News) => void} tell
 * @param {(loss: number, gradients: Tensors, schedule: Schedule) => void} [take]
 */
async function measure(device, { model, options, inputs, targets }, tell, take) {
  /** @type {Measured} */
  const measured = { rows: options.batch, backend: device.info.backend };
  tell({ stage: "Compiling the kernels, and solving…", share: 0, measured });
  const began = Date.now();
  let solver = new Solver(device, model, options, inputs, targets);
  const { loss, gradients } = await solver.gradients(inputs, targets);
  measured.first_gradient_ms = Date.now() - began;
  take?.(loss, gradients, await solver.schedule());

  tell({ stage: "Checking against the CPU path in f64…", share: 0.2, measured });
  measured.check = await solver.check(inputs, targets);
  if (measured.backend !== "cpu") {
    tell({ stage: "Timing WebGPU…", share: 0.4, measured });
    measured.gpu_ms = await stepTime(solver);
    solver.free();
    solver = new Solver(Device.cpu(), model, options, inputs, targets);
  }
  tell({ stage: "Timing the CPU path…", share: 0.6, measured });
  await solver.gradients(inputs, targets);
  measured.cpu_ms = await stepTime(solver);
  solver.free();
  tell({ measured });
}

/**
 * The mean over a second, and at least two steps. A browser's clock is too coarse for a median of single steps.
 * @param {Solver} solver
 */
async function stepTime(solver) {
  const began = performance.now();
  let steps = 0;
  for (; steps < 2 || performance.now() - began < 1000; steps++) await solver.repeat();
  return (performance.now() - began) / steps;
}
