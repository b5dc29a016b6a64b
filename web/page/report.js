// The list of all runs, the workloads that add to it, and the report that saves it.

import { download, figure, find, make, messageOf } from "./dom.js";
import { run } from "./job.js";
import { Task } from "./task.js";

/** @typedef {import("./worker/solve.js").Run} Run */
/** @typedef {(run: Run) => void} Keep Adds a run to the report, or brings it up to date. */

/**
 * @param {Promise<import("./worker/device.js").Adapter>} adapter
 * @returns {Keep}
 */
export function setUpReport(adapter) {
  /** @type {Map<number, Run>} */
  const runs = new Map();

  /** @type {Keep} */
  function keep(latest) {
    runs.set(latest.began, latest);
    find("#report tbody", HTMLElement).replaceChildren(...[...runs.values()].map(rowOf));
    find("#report .scrolls", HTMLElement).hidden = false;
  }

  const task = new Task("#report", () =>
    task.perform((signal) =>
      run("workloads", undefined, signal, (news) => {
        if (news.stage) task.show(news.stage, news.share);
        if (news.run) keep(news.run);
      }),
    ),
  );
  find("#save-report", HTMLElement).onclick = async () => {
    const report = { version: 1, browser: navigator.userAgent, adapter: await adapter.catch(messageOf), runs: [...runs.values()] };
    download("nilgrad-report.json", `${JSON.stringify(report, null, 2)}\n`);
  };
  return keep;
}

/** @param {Run} run */
function rowOf({ model, rows, check, error, gpu_ms, cpu_ms }) {
  const verdict = check && `${check.passed ? "Passed" : "Failed"}, ${figure(check.relative_error)}`;
  const times = [gpu_ms, cpu_ms].map((ms) => make("td", {}, ms === undefined ? "–" : `${figure(ms)} ms`));
  const className = error || check?.passed === false ? "error" : "";
  const outcome = make("td", { className }, [verdict, error].filter(Boolean).join(". ") || "–");
  return make("tr", {}, make("td", {}, model), make("td", {}, rows.toLocaleString("en")), outcome, ...times);
}
