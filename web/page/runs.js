// Every run on this page, with how it ended, and their table.

import { figure, find, make, messageOf } from "./dom.js";

/** @typedef {import("./worker/solve.js").Measured} Measured */
/**
 * @typedef {object} Course
 * @property {number} began In milliseconds since 1970.
 * @property {string} model
 * @property {"running" | "passed" | "failed" | "stopped" | "not run"} outcome
 * @property {string} [reason] Why it failed or was stopped.
 */
/** @typedef {Course & Measured} Run */

/** @type {Run[]} */
export const runs = [];

/**
 * Adds a run, and follows it to its end. A failure is part of the run, and is not thrown.
 * @param {string} model
 * @param {AbortSignal} signal
 * @param {(keep: (measured?: Measured) => void) => Promise<void>} work
 */
export async function record(model, signal, work) {
  /** @type {Run} */
  const run = { began: Date.now(), model, outcome: signal.aborted ? "not run" : "running" };
  runs.push(run);
  const row = find("#report tbody", HTMLTableSectionElement).insertRow();
  find("#runs", HTMLElement).hidden = false;
  /** @param {Partial<Run>} [news] */
  const keep = (news) => row.replaceChildren(...cellsOf(Object.assign(run, news)));
  keep();
  if (signal.aborted) return run;
  try {
    await work(keep);
    keep(run.check?.passed ? { outcome: "passed" } : { outcome: "failed", reason: "The gradients failed their check." });
  } catch (error) {
    keep(signal.aborted ? { outcome: "stopped", reason: signal.reason } : { outcome: "failed", reason: messageOf(error) });
  }
  return run;
}

/** @param {Run} run */
function cellsOf({ model, rows, outcome, reason, check, gpu_ms, cpu_ms }) {
  const result = { running: "Running…", passed: "Passed", failed: `Failed: ${reason}`, stopped: reason, "not run": "Not run" }[outcome];
  const times = [gpu_ms, cpu_ms].map((ms) => (ms === undefined ? undefined : `${figure(ms)} ms`));
  const texts = [model, result, rows?.toLocaleString("en"), check && figure(check.relative_error), ...times];
  const headings = document.querySelectorAll("#report th");
  return texts.map((text, column) => {
    const cell = make("td", { className: text === result && outcome === "failed" ? "error" : "" }, text ?? "–");
    // A narrow page has no row of headings, and shows this in each cell.
    cell.dataset.heading = headings[column].textContent ?? "";
    return cell;
  });
}
