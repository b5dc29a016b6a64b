// The files of "Solve for a gradient", and what is known of them. Nothing else keeps or changes them.

import { messageOf } from "./dom.js";
import { run } from "./job.js";
import { entryOf, folderOf, isModel } from "./paths.js";

/** @import { Entry } from "./paths.js" */

export class Files {
  /** In the order in which they came. @type {Entry[]} */
  entries = [];
  /** What they hold, once they have been read. @type {import("./worker/files.js").Contents | undefined} */
  contents;
  /** Why none of them could be read. @type {string | undefined} */
  error;
  /** Those that the last change took away with their model. @type {Entry[]} */
  gone = [];
  #isSample = false;
  /** Those that were found to hold arrays, and so to be no model's weights. @type {WeakSet<Entry>} */
  #data = new WeakSet();
  #reading = new AbortController();
  #show;

  /** @param {() => void} show Is called whenever one of the fields has changed. */
  constructor(show) {
    this.#show = show;
  }

  /** The model, if there is just one. */
  get model() {
    const models = this.entries.filter(isModel);
    return models.length === 1 ? models[0] : undefined;
  }

  /** A file replaces one of its path, a model the last model, and either a sample. @param {Entry[]} added */
  add(added) {
    const old = this.#isSample ? [] : this.entries;
    const paths = new Set(added.map(({ path }) => path));
    const [kept, gone] = added.some(isModel) ? this.#withoutModels(old) : [old, []];
    /** @param {Entry} entry */
    const isUnreplaced = ({ path }) => !paths.has(path);
    const latest = new Map(added.map((entry) => [entry.path, entry])).values();
    return this.#set([...kept.filter(isUnreplaced), ...latest], gone.filter(isUnreplaced));
  }

  /** @param {Entry} entry */
  remove(entry) {
    if (entry === this.model) return this.#set(...this.#withoutModels(this.entries, false));
    return this.#set(this.entries.filter((other) => other !== entry));
  }

  /** Replaces all. @param {File[]} files */
  takeSample(files) {
    return this.#set(files.map(entryOf), [], true);
  }

  /** Reads them all, which finds any that have changed on disk. */
  async read() {
    this.#reading.abort();
    const { signal } = (this.#reading = new AbortController());
    this.error = undefined;
    this.#show();
    try {
      const contents = await run("describe", this.entries, signal);
      const paths = new Set(contents.arrays.map(({ place: [path] }) => path));
      this.#data = new WeakSet(this.entries.filter(({ path }) => paths.has(path)));
      this.contents = contents;
    } catch (error) {
      if (signal.aborted) return;
      this.error = messageOf(error);
    }
    this.#show();
  }

  /**
   * What stays when the models go, and what goes with them. Side files often have the same name, and nothing in one
   * tells whose it is. So only data stays, and the next model can never get the last one's weights.
   * @param {Entry[]} entries
   * @param {boolean} withFolder Whether the data in a model's folder goes too.
   * @returns {[kept: Entry[], gone: Entry[]]}
   */
  #withoutModels(entries, withFolder = true) {
    const models = entries.filter(isModel);
    if (!models.length) return [entries, []];
    const folders = withFolder ? models.map(({ path }) => folderOf(path)).filter(Boolean) : [];
    const kept = entries.filter((entry) => this.#data.has(entry) && !folders.some((folder) => entry.path.startsWith(folder)));
    return [kept, entries.filter((entry) => !isModel(entry) && !kept.includes(entry))];
  }

  /** @param {Entry[]} entries @param {Entry[]} gone */
  #set(entries, gone = [], isSample = false) {
    this.entries = entries;
    this.gone = gone;
    this.contents = undefined;
    this.#isSample = isSample;
    return this.read();
  }
}
