// The form: an array for each input and output of the model, the loss and the schedule.

import { find, make } from "./dom.js";
import { nameOf } from "./paths.js";

/** @import { Choices, Contents, Place } from "./worker/files.js" */

export class Batch {
  #form = find("#batch", HTMLFormElement);
  /** The model that the choices are for. @type {import("./paths.js").Entry | undefined} */
  #model;
  /** What the visitor has chosen for each field of an array, by its title. @type {Map<string, string>} */
  #picked = new Map();
  /** Whether an output has several axes that could hold the classes. */
  #hasAxes = false;

  /** @param {() => void} onChange Is called when the visitor has changed a choice. */
  constructor(onChange) {
    this.#form.onchange = () => {
      this.#showClassAxis();
      onChange();
    };
  }

  /** @param {import("./files.js").Files} files */
  show({ model, contents }) {
    // The choices for one model say nothing about the next.
    if (model !== this.#model) {
      this.#model = model;
      this.#form.reset();
      this.#picked.clear();
    }
    this.#form.hidden = !contents?.ports;
    if (!contents?.ports) return;
    const { inputs, outputs } = contents.ports;
    const [isOneInput, isOneOutput] = [inputs.length === 1, outputs.length === 1];
    find("#ports", HTMLElement).replaceChildren(
      ...inputs.map(({ name, shape }) =>
        this.#field(contents, "input", name, `Input "${name}" ${shape}`, true, isOneInput && /^(x|inputs?)$/i),
      ),
      ...outputs.map(({ name }) =>
        this.#field(contents, "target", name, `Target for "${name}"`, isOneOutput, isOneOutput && /^(y|targets?|labels?)$/i),
      ),
    );
    this.#hasAxes = outputs.some(({ shape }) => shape.length !== 1);
    this.#showClassAxis();
  }

  chooseForSample() {
    this.#select("loss").value = "cross-entropy";
    this.#select("schedule").value = "neumann";
  }

  /** Points at a choice that is still to be made. */
  isComplete() {
    return this.#form.reportValidity();
  }

  /** @returns {Choices} */
  choices() {
    /** @param {string} role @returns {[string, Place][]} */
    const places = (role) =>
      [...this.#form.querySelectorAll("select")]
        .filter((select) => select.dataset.role === role && select.value)
        .map((select) => [select.dataset.port ?? "", JSON.parse(select.value)]);
    const [loss, schedule, axis] = ["loss", "schedule", "axis"].map((name) => this.#select(name).value);
    const options = {
      loss: loss === "given" ? undefined : loss,
      schedule: schedule || undefined,
      class_axis: axis ? Number(axis) : undefined,
    };
    return { inputs: places("input"), targets: places("target"), options: /** @type {{}} */ (options) };
  }

  /** @param {string} name */
  #select(name) {
    return find(`#batch select[name=${name}]`, HTMLSelectElement);
  }

  #showClassAxis() {
    const matters = this.#hasAxes && this.#select("loss").value === "cross-entropy";
    find("#class-axis", HTMLElement).hidden = !matters;
    if (!matters) this.#select("axis").value = "";
  }

  /**
   * @param {Contents} contents
   * @param {"input" | "target"} role
   * @param {string} port
   * @param {string} title
   * @param {boolean} required
   * @param {RegExp | false} usual Other names that its array often has.
   */
  #field({ arrays }, role, port, title, required, usual) {
    const select = make("select", { required }, new Option(required ? "Choose…" : "None", ""));
    Object.assign(select.dataset, { role, port });
    for (const { place, shape } of arrays) {
      select.add(new Option(`${place.filter(Boolean).join(": ")} [${shape.join(", ")}]`, JSON.stringify(place)));
    }
    // An array is chosen beforehand only where its name, or else its file's, leaves no doubt.
    const fitting = arrays.filter(({ place: [path, array] }) => {
      const name = array || nameOf(path).split(".")[0];
      return name === port || (usual && usual.test(name));
    });
    if (fitting.length === 1) select.value = JSON.stringify(fitting[0].place);
    // Where the visitor's choice is gone, no other takes its place unasked.
    const picked = this.#picked.get(title);
    if (picked !== undefined) select.value = [...select.options].some(({ value }) => value === picked) ? picked : "";
    select.onchange = () => this.#picked.set(title, select.value);
    return make("label", {}, title, select);
  }
}
