// Reads the visitor's files. A fault of one file is that file's alone.

import { counted, messageOf } from "../dom.js";
import { isModel } from "../paths.js";
import { Model, readTensors } from "../pkg/nilgrad.js";
import { sideFilesOf } from "./side-files.js";
import { adviceOn, reworded, shapeOf } from "./wording.js";

/** @import { Entry } from "../paths.js" */
/** @import { Options, Summary, Tensor, Tensors } from "../pkg/nilgrad.js" */
/** @typedef {[path: string, array: string]} Place */
/** @typedef {{ about?: string, error?: string, notices?: string[] }} Note */
/**
 * @typedef {object} Contents
 * @property {Map<string, Note>} notes By path.
 * @property {{ place: Place, shape: number[] }[]} arrays
 * @property {{ inputs: { name: string, shape: string }[], outputs: Summary["outputs"] }} [ports] If the model loads.
 */
/**
 * @typedef {object} Choices
 * @property {[input: string, Place][]} inputs
 * @property {[output: string, Place][]} targets
 * @property {Omit<Options, "batch">} options
 */
/** @typedef {Choices & { model: Entry, others: Entry[] }} Chosen */

/** @param {Entry} entry */
async function bytesOf({ path, file, error }) {
  if (!file) throw new Error(error);
  if (file.size >= 2 ** 31) throw new Error(`${path} has 2 GiB or more, which is too large for the page.`);
  const buffer = await file.arrayBuffer().catch(() => {
    throw new Error(`${path} cannot be read. If it has changed or moved since it was added, add it again.`);
  });
  return new Uint8Array(buffer);
}

/** @param {Uint8Array} onnx @param {Map<string, Entry>} sideFiles */
async function modelOf(onnx, sideFiles) {
  const contents = new Map();
  for (const [location, entry] of sideFiles) contents.set(location, await bytesOf(entry));
  return Model.fromOnnx(onnx, contents);
}

/**
 * What each file holds, or what is wrong with it.
 * @param {Entry[]} entries
 * @returns {Promise<Contents>}
 */
export async function describe(entries) {
  /** @type {Contents} */
  const contents = { notes: new Map(), arrays: [] };
  /** @param {Entry} entry @param {(bytes: Uint8Array, notices: string[]) => string | Promise<string>} read */
  const note = async (entry, read) => {
    /** @type {string[]} */
    const notices = [];
    try {
      const about = await read(await bytesOf(entry), notices);
      contents.notes.set(entry.path, { about, notices: notices.map(reworded) });
    } catch (error) {
      if (error instanceof WebAssembly.RuntimeError) throw error;
      contents.notes.set(entry.path, { error: reworded(messageOf(error)) });
    }
  };

  const [models, others] = [entries.filter(isModel), entries.filter((entry) => !isModel(entry))];
  /** @type {Set<Entry>} */
  const weights = new Set();
  for (const entry of models) {
    await note(entry, async (onnx, notices) => {
      const sideFiles = sideFilesOf(entry, onnx, others);
      sideFiles.forEach((sideFile) => weights.add(sideFile));
      if (models.length > 1) throw new Error("There are several models. Remove all but one.");
      const model = await modelOf(onnx, sideFiles);
      const summary = model.summary();
      model.free();
      const { inputs, outputs, parameters } = summary;
      contents.ports = { inputs: inputs.map((input) => ({ name: input.name, shape: shapeOf(input, summary) })), outputs };
      notices.push(...summary.notices);
      const count = parameters.reduce((sum, { shape }) => sum + shape.reduce((a, b) => a * b, 1), 0);
      return `A model with ${counted(count, "weight")} in ${counted(parameters.length, "tensor")}`;
    });
  }
  for (const entry of others) {
    await note(entry, (bytes, notices) => {
      if (weights.has(entry)) return "Weights of the model";
      const tensors = tensorsOf(bytes, entry.path, (text) => notices.push(text));
      for (const [array, { shape }] of tensors) contents.arrays.push({ place: [entry.path, array], shape });
      return counted(tensors.size, "array");
    });
  }
  return contents;
}

/** @param {Uint8Array} bytes @param {string} path @param {(text: string) => void} [notice] */
function tensorsOf(bytes, path, notice) {
  try {
    return readTensors(bytes, path, notice);
  } catch (error) {
    const advice = adviceOn(path);
    throw advice && !(error instanceof WebAssembly.RuntimeError) ? new Error(advice) : error;
  }
}

/** Reads only the files that are used. @param {Chosen} chosen */
export async function load({ model: entry, others, inputs, targets, options }) {
  const onnx = await bytesOf(entry);
  const model = await modelOf(onnx, sideFilesOf(entry, onnx, others));
  const used = new Set([...inputs, ...targets].map(([, [path]]) => path));
  /** @type {Map<string, Tensors>} */
  const read = new Map();
  for (const other of others) {
    if (used.has(other.path)) read.set(other.path, tensorsOf(await bytesOf(other), other.path));
  }
  /** @param {[string, Place]} choice @returns {[string, Tensor]} */
  const pick = ([port, [path, array]]) => [port, /** @type {Tensor} */ (read.get(path)?.get(array))];
  const data = { inputs: new Map(inputs.map(pick)), targets: new Map(targets.map(pick)) };
  const counting = model.summary().inputs.find((input) => input.has_rows);
  const batch = data.inputs.get(counting?.name ?? "")?.shape[0] || 1;
  return { model, ...data, options: { ...options, batch } };
}
