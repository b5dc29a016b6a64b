// Makes the files of the samples.

import { fetchOwn } from "../fetch.js";
import { Model, readTensors, toSafetensors } from "../pkg/nilgrad.js";
import { filled } from "./tensors.js";

/** @type {Record<string, string>} */
const RECIPES = {
  chain: "mlp:128,128,64,64,32,inputs=64,outputs=10",
  residual: "residual:width=32,depth=16,inputs=64,outputs=10",
};

/**
 * A new model, and 256 handwritten digits with their classes.
 * @param {string} name
 */
export async function sample(name) {
  const table = new Uint8Array(await (await fetchOwn("digits.csv.gz")).arrayBuffer());
  const [{ values }] = readTensors(table, "digits.csv.gz").values();
  const batch = new Map([
    ["input", filled([256, 64], (row, pixel) => values[65 * row + pixel] / 16)],
    ["target", filled([256], (row) => values[65 * row + 64])],
  ]);
  const onnx = Model.fromRecipe(RECIPES[name]).toOnnx();
  return [new File([onnx], `${name}.onnx`), new File([toSafetensors(batch)], "digits.safetensors")];
}
