// Each case and model of the fixtures gives PyTorch's gradients, on WebGPU and on the CPU path.

import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { test } from "node:test";

import { open, own } from "./browser.js";

for (const kind of ["cases", "models"]) {
  for (const entry of readdirSync(own(`tests/fixtures/${kind}`), { withFileTypes: true })) {
    if (entry.isDirectory()) test(`${kind}/${entry.name}`, (t) => compare(t, own(`tests/fixtures/${kind}/${entry.name}`)));
  }
}

/** @param {import("node:test").TestContext} t @param {string} folder */
async function compare(t, folder) {
  const page = await open(t, { blank: true });
  const files = readdirSync(folder).map((name) => [name, readFileSync(`${folder}/${name}`, "base64")]);
  const faults = await page.evaluate(async (given) => {
    const { default: init, Device, Model, readTensors, Solver } = await import("./pkg/nilgrad.js");
    await init();
    const files = new Map(given.map(([name, text]) => [name, Uint8Array.from(atob(text), (c) => c.charCodeAt(0))]));
    /** @param {string} name */
    const bytes = (name) => files.get(name) ?? new Uint8Array();
    /** The first of these files that there is. @param {string[]} names */
    const read = (...names) => readTensors(bytes(names.find((name) => files.has(name)) ?? ""), names[0]);
    const [inputs, targets] = [read("input.npy", "inputs.safetensors"), read("target.npy", "output-grads.safetensors")];
    const { loss = files.has("target.npy") ? "cross-entropy" : undefined } = JSON.parse(new TextDecoder().decode(bytes("case.json")));
    const model = Model.fromOnnx(bytes("model.onnx"), files);
    const want = [...read("gradients.safetensors")].filter(([name]) => name !== model.summary().input.name);
    /** @param {Float32Array} values */
    const norm = (values) => Math.sqrt(values.reduce((sum, value) => sum + value * value, 0));
    // In real models some gradients are 0 but for rounding, as that of a key's bias is.
    const floor = files.has("input.npy") ? 0 : 0.01 * Math.max(...want.map(([, { values }]) => norm(values)));
    const faults = want.length ? [] : ["there is nothing to compare"];
    // The kernels are those that a visitor with a GPU gets.
    for (const device of [await Device.gpu(), Device.cpu()]) {
      const solver = new Solver(device, model, { loss, batch: 64, kernels_for: "integrated" }, inputs, targets);
      const { gradients } = await solver.gradients(inputs, targets);
      for (const [name, { values }] of want) {
        const got = gradients.get(name)?.values ?? [];
        const error = norm(values.map((value, at) => value - got[at]));
        if (!(error <= 1e-4 * (norm(values) + floor))) faults.push(`${name} is off by ${error} on ${device.info.backend}`);
      }
      solver.free();
      device.free();
    }
    return faults;
  }, files);
  assert.deepEqual(faults, []);
}
