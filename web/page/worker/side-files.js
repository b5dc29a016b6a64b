// Finds the side files that a model names among the visitor's files.

import { folderOf, nameOf } from "../paths.js";

/** @import { Entry } from "../paths.js" */

/** The fields of ONNX's messages, by number, that lead to a tensor's `external_data`. @type {Record<string, Record<number, string>>} */
const WAYS = {
  model: { 7: "graph", 25: "function" },
  function: { 7: "node" },
  graph: { 1: "node", 5: "tensor" },
  node: { 5: "attribute" },
  attribute: { 5: "tensor", 6: "graph" },
  tensor: { 13: "entry" },
};

/**
 * Each side file under the name by which the model calls it. It lies at that path from the model's folder, or it was
 * added by itself. The library tells of those that are missing.
 * @param {Entry} model
 * @param {Uint8Array} onnx
 * @param {Entry[]} others In the order in which they came. The latest counts.
 */
export function sideFilesOf(model, onnx, others) {
  const locations = [...locationsIn(onnx)];
  /** @type {Map<string, Entry>} */
  const found = new Map();
  for (const location of locations) {
    const path = location.split("/").filter((part) => part && part !== ".").join("/");
    const name = nameOf(path);
    const paths = [folderOf(model.path) + path, path];
    if (locations.filter((other) => nameOf(other) === name).length === 1) paths.push(name);
    const entry = others.findLast((entry) => paths.includes(entry.path));
    if (entry) found.set(location, entry);
  }
  return found;
}

/** @param {Uint8Array} onnx */
function locationsIn(onnx) {
  const decoder = new TextDecoder();
  /** @type {Set<string>} */
  const locations = new Set();
  const messages = [{ kind: "model", bytes: onnx }];
  for (const { kind, bytes } of messages) {
    if (kind === "entry") {
      const { 1: key, 2: value } = Object.fromEntries(fieldsOf(bytes));
      if (decoder.decode(key) === "location") locations.add(decoder.decode(value));
      continue;
    }
    for (const [number, content] of fieldsOf(bytes)) {
      if (WAYS[kind][number]) messages.push({ kind: WAYS[kind][number], bytes: content });
    }
  }
  return locations;
}

/**
 * The fields of a protobuf message that hold bytes, up to any damage.
 * @param {Uint8Array} bytes
 * @returns {Generator<[number, Uint8Array]>}
 */
function* fieldsOf(bytes) {
  let at = 0;
  const varint = () => {
    let value = 0;
    for (let scale = 1; at < bytes.length; scale *= 128) {
      value += (bytes[at] & 127) * scale;
      if (bytes[at++] < 128) break;
    }
    return value;
  };
  while (at < bytes.length) {
    const key = varint();
    const type = key % 8;
    if (type === 0) varint();
    else if (type === 1) at += 8;
    else if (type === 5) at += 4;
    else if (type === 2) {
      const length = varint();
      yield [Math.floor(key / 8), bytes.subarray(at, at + length)];
      at += length;
    } else return;
  }
}
