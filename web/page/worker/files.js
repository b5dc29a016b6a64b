// Reads the visitor's files, and makes those of the samples.

import { counted, messageOf } from "../dom.js";
import { Model, readTensors, toSafetensors } from "../pkg/nilgrad.js";
import { filled } from "./tensors.js";

/** @import { Options, Summary, Tensor, Tensors } from "../pkg/nilgrad.js" */
/** @typedef {[file: string, array: string]} Place */
/** @typedef {{ about?: string, error?: string, notices?: string[] }} Note */
/** @typedef {{ notes: Map<string, Note>, summary?: Summary, arrays: { place: Place, shape: number[] }[] }} Contents */
/**
 * @typedef {object} Chosen
 * @property {File} model
 * @property {File[]} others
 * @property {[input: string, Place][]} inputs
 * @property {[output: string, Place][]} targets
 * @property {Omit<Options, "batch">} options
 */

/** @type {Record<string, string>} */
const SAMPLES = {
  chain: "mlp:128,128,64,64,32,inputs=64,outputs=10",
  residual: "residual:width=32,depth=16,inputs=64,outputs=10",
};

/** @param {Blob} file */
const bytesOf = async (file) => new Uint8Array(await file.arrayBuffer());

/** @param {File[]} files */
async function contentsOf(files) {
  /** @type {Map<string, Uint8Array>} */
  const contents = new Map();
  for (const file of files) contents.set(file.name, await bytesOf(file));
  return contents;
}

/**
 * What each file holds, or what is wrong with it.
 * @param {{ model?: File, others: File[] }} given
 * @returns {Promise<Contents>}
 */
export async function describe({ model, others }) {
  const files = await contentsOf(others);
  /** @type {Contents} */
  const contents = { notes: new Map(), arrays: [] };
  /** @param {string} name @param {(notices: string[]) => string} read */
  const note = (name, read) => {
    /** @type {string[]} */
    const notices = [];
    try {
      contents.notes.set(name, { about: read(notices), notices });
    } catch (error) {
      if (error instanceof WebAssembly.RuntimeError) throw error;
      contents.notes.set(name, { error: messageOf(error) });
    }
  };

  const onnx = model && (await bytesOf(model));
  if (model && onnx) {
    note(model.name, (notices) => {
      const { parameters, notices: own } = (contents.summary = summaryOf(onnx, files));
      notices.push(...own);
      const weights = parameters.reduce((sum, { shape }) => sum + shape.reduce((a, b) => a * b, 1), 0);
      return `A model with ${counted(weights, "weight")} in ${counted(parameters.length, "tensor")}`;
    });
  }
  for (const [name, bytes] of files) {
    note(name, (notices) => {
      const tensors = readTensors(bytes, name, (text) => notices.push(text));
      for (const [array, { shape }] of tensors) contents.arrays.push({ place: [name, array], shape });
      return counted(tensors.size, "array");
    });
    // A file that is no data may be one that the model can't do without.
    if (onnx && contents.summary && contents.notes.get(name)?.error) {
      try {
        summaryOf(onnx, new Map([...files].filter(([other]) => other !== name)));
      } catch {
        contents.notes.set(name, { about: "Weights of the model" });
      }
    }
  }
  return contents;
}

/** @param {Uint8Array} onnx @param {Map<string, Uint8Array>} sideFiles */
function summaryOf(onnx, sideFiles) {
  const model = Model.fromOnnx(onnx, sideFiles);
  const summary = model.summary();
  model.free();
  return summary;
}

/** @param {Chosen} chosen */
export async function load({ model: file, others, inputs, targets, options }) {
  const files = await contentsOf(others);
  /** @type {Map<string, Tensors>} */
  const read = new Map();
  /** @param {[string, Place]} choice @returns {[string, Tensor]} */
  const pick = ([port, [name, array]]) => {
    if (!read.has(name)) read.set(name, readTensors(/** @type {Uint8Array} */ (files.get(name)), name));
    return [port, /** @type {Tensor} */ (read.get(name)?.get(array))];
  };
  const model = Model.fromOnnx(await bytesOf(file), files);
  const data = { inputs: new Map(inputs.map(pick)), targets: new Map(targets.map(pick)) };
  const counting = model.summary().inputs.find((input) => input.has_rows);
  const batch = data.inputs.get(counting?.name ?? "")?.shape[0] || 1;
  return { name: file.name, model, ...data, options: { ...options, batch } };
}

/**
 * A new model, and 256 handwritten digits with their classes.
 * @param {string} name
 */
export async function sample(name) {
  const table = await bytesOf(await (await fetch(new URL("../digits.csv.gz", import.meta.url))).blob());
  const [{ values }] = readTensors(table, "digits.csv.gz").values();
  const batch = new Map([
    ["input", filled([256, 64], (row, pixel) => values[65 * row + pixel] / 16)],
    ["target", filled([256], (row) => values[65 * row + 64])],
  ]);
  const onnx = Model.fromRecipe(SAMPLES[name]).toOnnx();
  return [new File([onnx], `${name}.onnx`), new File([toSafetensors(batch)], "digits.safetensors")];
}
