// The visitor's files, and the choice of an array for each input and output of the model.

import { find, make, messageOf, onFiles } from "./dom.js";
import { run } from "./job.js";

/** @typedef {import("./worker/files.js").Contents} Contents */
/** @typedef {import("./worker/files.js").Place} Place */

/** @param {File} file */
const isModel = (file) => /\.onnx$/i.test(file.name);

export class Batch {
  /** @type {File[]} */
  #files = [];
  #isSample = false;
  /** What the visitor has chosen for each field of an array, by its title. @type {Map<string, string>} */
  #picked = new Map();
  #reading = new AbortController();
  #form = find("#batch", HTMLFormElement);
  #list = find("#files", HTMLElement);

  /** @param {() => void} onChange Is called when the visitor has changed the files or a choice. */
  constructor(onChange) {
    /** @param {File[]} files */
    this.change = (files) => {
      onChange();
      this.#isSample = false;
      this.#read(files);
    };
    /** A file replaces one of its name, and a model the last model. @param {File[]} files */
    const add = (files) => {
      /** @param {File} old */
      const stays = (old) => !files.some((file) => file.name === old.name || (isModel(file) && isModel(old)));
      this.change([...(this.#isSample ? [] : this.#files.filter(stays)), ...files]);
    };
    onFiles("#own-files", add);
    this.#form.onchange = onChange;
    // A drop anywhere counts, since the browser would otherwise leave the page for the file.
    const zone = find("#drop", HTMLElement);
    document.ondragleave = () => zone.classList.remove("over");
    document.ondragover = (event) => {
      event.preventDefault();
      zone.classList.add("over");
    };
    document.ondrop = (event) => {
      event.preventDefault();
      zone.classList.remove("over");
      if (!event.dataTransfer?.files.length) return;
      add([...event.dataTransfer.files]);
      zone.scrollIntoView({ block: "nearest" });
    };
  }

  /** @param {File[]} files */
  async takeSample(files) {
    this.#isSample = true;
    await this.#read(files);
    // The visitor's own files may have come meanwhile.
    if (!this.#isSample) return;
    this.#select("loss").value = "cross-entropy";
    this.#select("schedule").value = "neumann";
  }

  /** Points at a choice that is still to be made. */
  isComplete() {
    return this.#form.reportValidity();
  }

  /** @returns {import("./worker/files.js").Chosen} */
  chosen() {
    /** @param {string} role @returns {[string, Place][]} */
    const places = (role) =>
      [...this.#form.querySelectorAll("select")]
        .filter((select) => select.dataset.role === role && select.value)
        .map((select) => [select.dataset.port ?? "", JSON.parse(select.value)]);
    const [loss, schedule] = [this.#select("loss").value, this.#select("schedule").value];
    return {
      model: this.#files.filter(isModel)[0],
      others: this.#files.filter((file) => !isModel(file)),
      inputs: places("input"),
      targets: places("target"),
      options: /** @type {{}} */ ({ loss: loss === "given" ? undefined : loss, schedule: schedule || undefined }),
    };
  }

  /** @param {string} name */
  #select(name) {
    return find(`#batch select[name=${name}]`, HTMLSelectElement);
  }

  /** @param {File[]} files */
  async #read(files) {
    this.#reading.abort();
    const { signal } = (this.#reading = new AbortController());
    // The choices for one model say nothing about the next.
    const models = files.filter(isModel);
    if (!this.#files.includes(models[0])) {
      this.#form.reset();
      this.#picked.clear();
    }
    this.#files = files;
    this.#form.hidden = true;
    this.#showFiles(() => ({ about: "Reading…" }));
    try {
      if (models.length > 1) throw new Error("There are several models. Keep one.");
      const others = files.filter((file) => !isModel(file));
      const contents = await run("describe", { model: models[0], others }, signal);
      this.#showFiles((file) => contents.notes.get(file.name) ?? {});
      this.#showPorts(contents);
    } catch (error) {
      if (!signal.aborted) this.#showFiles(() => ({ error: messageOf(error) }));
    }
  }

  /** @param {(file: File) => import("./worker/files.js").Note} noteOn */
  #showFiles(noteOn) {
    const items = this.#files.map((file) => {
      const { about, error, notices = [] } = noteOn(file);
      const remove = make("button", { type: "button", ariaLabel: `Remove ${file.name}` }, "Remove");
      remove.onclick = () => {
        this.change(this.#files.filter((other) => other !== file));
        find("#own-files", HTMLElement).focus();
      };
      const lines = [error ?? about ?? "", ...notices].map((line) => make("small", {}, line));
      if (error) lines[0].className = "error";
      return make("li", {}, make("div", {}, file.name, ...lines), remove);
    });
    const hint = make("li", {}, "There is no model yet. Its file's name must end in .onnx.");
    this.#list.replaceChildren(...items, ...(items.length && !this.#files.some(isModel) ? [hint] : []));
  }

  /** @param {Contents} contents */
  #showPorts({ summary, arrays }) {
    if (!summary) return;
    /** @param {"input" | "target"} role @param {string} port @param {string} title @param {RegExp | false} usual */
    const field = (role, port, title, usual) => {
      const required = role === "input" || summary.outputs.length === 1;
      const select = make("select", { required }, new Option(required ? "Choose…" : "None", ""));
      Object.assign(select.dataset, { role, port });
      for (const { place, shape } of arrays) {
        select.add(new Option(`${place.filter(Boolean).join(": ")} [${shape.join(", ")}]`, JSON.stringify(place)));
      }
      // An array is chosen beforehand only where its name, or else its file's, leaves no doubt.
      const fitting = arrays.filter(({ place: [file, array] }) => {
        const name = array || file.split(".")[0];
        return name === port || (usual && usual.test(name));
      });
      if (fitting.length === 1) select.value = JSON.stringify(fitting[0].place);
      const picked = [...select.options].find(({ value }) => value === this.#picked.get(title));
      if (picked) picked.selected = true;
      select.onchange = () => this.#picked.set(title, select.value);
      return make("label", {}, title, select);
    };
    const { inputs, outputs } = summary;
    find("#ports", HTMLElement).replaceChildren(
      ...inputs.map(({ name, declared_shape }) =>
        field("input", name, `Input "${name}" ${declared_shape}`, inputs.length === 1 && /^(x|inputs?)$/i),
      ),
      ...outputs.map(({ name }) =>
        field("target", name, `Target for "${name}"`, outputs.length === 1 && /^(y|targets?|labels?)$/i),
      ),
    );
    this.#form.hidden = false;
  }
}
