// Gradients, their check, their time and their audit.

import { messageOf } from "../dom.js";
import { audit, Device, Model, Solver, toSafetensors } from "../pkg/nilgrad.js";
import { isHardware, open } from "./device.js";
import { load } from "./files.js";
import { filled } from "./tensors.js";

/** @import { Check, Data, Inspection, Options, Tensors } from "../pkg/nilgrad.js" */
/** @typedef {{ name: string, model: Model, options: Options, inputs: Data, targets: Data }} Problem */
/**
 * @typedef {object} Run An entry of the report.
 * @property {number} began In milliseconds since 1970.
 * @property {string} model
 * @property {number} rows
 * @property {string} backend
 * @property {number} [first_gradient_ms] With planning and compiling.
 * @property {Check} [check]
 * @property {number} [gpu_ms]
 * @property {number} [cpu_ms]
 * @property {string} [error]
 */
/**
 * @typedef {object} News
 * @property {string} [stage] What begins now.
 * @property {number} [share] How much is done, from 0 to 1.
 * @property {Run} [run]
 * @property {{ loss: number, count: number, file: Uint8Array<ArrayBuffer> }} [found]
 * @property {Inspection} [inspection]
 * @property {string} [audit] A page of HTML.
 */

/** The rows of `nilgrad bench`. */
const WORKLOADS = { tiny: 16384, mnist: 128, wide: 512, deep: 64, conv: 16, attention: 4 };

/**
 * @param {import("./files.js").Chosen} chosen
 * @param {(news: News) => void} tell
 */
export async function solve(chosen, tell) {
  const [device, problem] = [await open(), await load(chosen)];
  const { name, model, options, inputs, targets } = problem;
  await measure(device, problem, tell, (loss, gradients) => {
    tell({ found: { loss, count: gradients.size, file: toSafetensors(gradients) } });
    tell({ inspection: model.inspect(options, inputs) });
  });
  tell({ stage: "Following the gradient for the audit…", share: 0.8 });
  // An audit runs both schedules.
  const forAudit = { ...options, schedule: undefined };
  tell({ audit: (await audit(device, model, forAudit, inputs, targets, name)).html });
}

/**
 * Without a GPU the batches are smaller. A workload that fails is part of the report, and the next one still runs.
 * @param {undefined} _
 * @param {(news: News) => void} tell
 */
export async function workloads(_, tell) {
  const all = Object.entries(WORKLOADS);
  for (const [done, [name, rows]] of all.entries()) {
    // After an error a device takes no more work.
    const [device, model] = [await open(), Model.fromRecipe(name)];
    const batch = isHardware(device.info) ? rows : Math.ceil(rows / 16);
    const { input, output } = model.summary();
    const [inputs, targets] = [input, output].map(({ shape }) => filled([batch, ...shape], () => 2 * Math.random() - 1));
    await measure(device, { name, model, options: { loss: "mse", batch }, inputs, targets }, ({ stage, share = 0, run }) =>
      tell({ stage: stage && `${name}: ${stage}`, share: (done + share) / all.length, run }),
    ).catch(() => {});
    model.free();
    device.free();
  }
}

/**
 * Tells a run each time that it has grown, and its error too.
 * @param {Device} device
 * @param {Problem} problem
 * @param {(news: News) => void} tell
 * @param {(loss: number, gradients: Tensors) => void} [take]
 */
async function measure(device, { name, model, options, inputs, targets }, tell, take) {
  /** @type {Run} */
  const run = { began: Date.now(), model: name, rows: options.batch, backend: device.info.backend };
  /** @type {Solver | undefined} */
  let solver;
  try {
    tell({ stage: "Compiling the kernels, and solving…", share: 0, run });
    solver = new Solver(device, model, options, inputs, targets);
    const { loss, gradients } = await solver.gradients(inputs, targets);
    run.first_gradient_ms = Date.now() - run.began;
    take?.(loss, gradients);

    tell({ stage: "Checking against the CPU path in f64…", share: 0.2 });
    run.check = await solver.check(inputs, targets);
    if (run.backend !== "cpu") {
      tell({ stage: "Timing WebGPU…", share: 0.4, run });
      run.gpu_ms = await stepTime(solver);
      solver.free();
      solver = undefined;
      solver = new Solver(Device.cpu(), model, options, inputs, targets);
    }
    tell({ stage: "Timing the CPU path…", share: 0.6, run });
    await solver.gradients(inputs, targets);
    run.cpu_ms = await stepTime(solver);
  } catch (error) {
    run.error = messageOf(error);
    throw error;
  } finally {
    solver?.free();
    tell({ run });
  }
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
