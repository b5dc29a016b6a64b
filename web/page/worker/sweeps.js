// The layers that each sweep reaches, from all the outputs that have a target.

/** @import { Data, Inspection, Model, Options, Schedule } from "../pkg/nilgrad.js" */
/** @typedef {Pick<Inspection, "schedule" | "layers" | "layers_by_sweep">} Sweeps */

/**
 * An inspection follows one output. The system is linear, so a term of the series reaches the layers that it reaches
 * from any output. Substitution finishes a layer when the last of them has arrived.
 * @param {Model} model
 * @param {Options} options
 * @param {Schedule} schedule
 * @param {Data} inputs
 * @param {string[]} outputs
 * @returns {Sweeps}
 */
export function sweepsOf(model, options, schedule, inputs, outputs) {
  const parts = outputs.map((output) => {
    const part = model.withOutputs([output]);
    const inspection = part.inspect({ ...options, schedule }, inputs);
    part.free();
    return inspection;
  });
  const layers = [...new Set(parts.flatMap((part) => part.layers))];
  const count = Math.max(...parts.map((part) => part.layers_by_sweep.length));
  const reached = Array.from({ length: count }, (_, k) => [...new Set(parts.flatMap((part) => part.layers_by_sweep[k] ?? []))]);
  if (schedule === "neumann") return { schedule, layers, layers_by_sweep: reached };
  const last = new Map(reached.flatMap((names, k) => names.map((name) => [name, k])));
  return { schedule, layers, layers_by_sweep: reached.map((names, k) => names.filter((name) => last.get(name) === k)) };
}
