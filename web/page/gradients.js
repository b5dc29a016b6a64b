// Ties the files, the form and the results of "Solve for a gradient" together.

import { Batch } from "./batch.js";
import { onFiles, onPress } from "./dom.js";
import { showFiles } from "./file-list.js";
import { Files } from "./files.js";
import { entriesOfFolder } from "./folders.js";
import { run } from "./job.js";
import { entryOf } from "./paths.js";
import { clearResults, showResults } from "./results.js";
import { record } from "./runs.js";
import { Task } from "./task.js";

/** @import { Entry } from "./paths.js" */

/** Gives the function that takes the visitor's files. */
export function setUpGradients() {
  const task = new Task("#gradients", () => batch.isComplete() && task.perform(solve));
  const batch = new Batch(() => outdate("a choice has changed"));
  const files = new Files(() => {
    showFiles(files, remove);
    batch.show(files);
  });

  /** @param {string} cause */
  function outdate(cause) {
    task.outdate(cause);
    clearResults();
  }

  /** @param {Entry[]} entries */
  function add(entries) {
    outdate("the files have changed");
    files.add(entries);
  }

  /** @param {Entry} entry */
  function remove(entry) {
    outdate("the files have changed");
    files.remove(entry);
  }

  /** @param {AbortSignal} signal */
  async function solve(signal) {
    clearResults();
    const { model, entries, contents, error } = files;
    if (!model || !contents?.ports) throw new Error(error ?? "There is no model to solve.");
    const chosen = { model, others: entries.filter((entry) => entry !== model), ...batch.choices() };
    const { outcome, reason } = await record(model.path, signal, (keep) =>
      run("solve", chosen, signal, (news) => {
        if (news.stage) task.show(news.stage, news.share);
        keep(news.measured);
        showResults(news);
      }),
    );
    if (outcome !== "failed") return;
    // A file may have changed on disk, which the list should show too.
    await files.read();
    throw new Error(reason);
  }

  /** @param {string} name */
  const solveSample = (name) =>
    task.perform(async (signal) => {
      const sample = await run("sample", name, signal);
      clearResults();
      await files.takeSample(sample);
      signal.throwIfAborted();
      batch.chooseForSample();
      await solve(signal);
    });

  onFiles("#own-files", (chosen) => add(chosen.map(entryOf)));
  onFiles("#own-folder", (chosen) => add(entriesOfFolder(chosen)));
  for (const button of document.querySelectorAll("button")) {
    const { sample } = button.dataset;
    if (sample) onPress(button, () => solveSample(sample));
  }
  return add;
}
