// The package, as a program uses it: on WebGPU and on the CPU path, with sizes of 32 bits.

import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { test } from "node:test";

import { open, own } from "./browser.js";

/** A page of the site's origin that runs nothing. @param {import("node:test").TestContext} t */
const blank = (t) => open(t, { path: "style.css" });

test("each case and model gives PyTorch's gradients", async (t) => {
  const page = await blank(t);
  const folders = ["cases", "models"].flatMap((kind) =>
    readdirSync(own(`tests/fixtures/${kind}`), { withFileTypes: true })
      .filter((entry) => entry.isDirectory())
      .map(({ name }) => own(`tests/fixtures/${kind}/${name}`)),
  );
  assert.ok(folders.length > 50);
  for (const folder of folders) {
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
    assert.deepEqual(faults, [], folder);
  }
  t.diagnostic(`${folders.length} models`);
});

test("a trainer with the kernels for a GPU takes the CPU path's steps", async (t) => {
  const page = await blank(t);
  const [gpu, cpu] = await page.evaluate(async () => {
    const { default: init, Device, Model, Trainer } = await import("./pkg/nilgrad.js");
    await init();
    const places = { shape: [512, 2], values: new Float32Array(1024).map((_, at) => (at * 0.618) % 1) };
    const losses = [];
    for (const device of [await Device.gpu(), Device.cpu()]) {
      const options = /** @type {const} */ ({ loss: "mse", batch: 256, kernels_for: "integrated" });
      const trainer = new Trainer(device, Model.field(2, 2, 64), options, { optimizer: "adam", lr: 0.01, sparse: true });
      await trainer.loadData(places, places);
      const before = await trainer.evaluate(places, places);
      for (let step = 0; step < 5; step++) await trainer.stepOnSample(256, step);
      losses.push([before.loss, (await trainer.evaluate(places, places)).loss].map(Number));
    }
    return losses;
  });
  assert.ok(cpu[1] < cpu[0] / 2 && Math.abs(gpu[1] / cpu[1] - 1) < 1e-2, `${gpu} against ${cpu}`);
});

test("the manual's example runs", async (t) => {
  const example = /```js\n(.*?)```/s.exec(readFileSync(own("docs/browser.md"), "utf8"))?.[1];
  const page = await blank(t);
  const logged = Promise.race([page.waitForEvent("console"), page.waitForEvent("pageerror").then(assert.ifError)]);
  await page.addScriptTag({ type: "module", content: example });
  assert.match((await logged)?.text() ?? "", /^[\d.]+ .* true$/);
});

test("bad arguments get errors that name the cause, and leave the solver usable", async (t) => {
  const page = await blank(t);
  const messages = await page.evaluate(async () => {
    const { default: init, Device, Model, Solver } = await import("./pkg/nilgrad.js");
    await init();
    const [device, model] = [await Device.gpu(), Model.fromRecipe("mlp:4,inputs=2,outputs=1")];
    const solver = new Solver(device, model, { loss: "mse", batch: 1 });
    /** @param {number[]} values */
    const row = (...values) => ({ shape: [1, values.length], values: new Float32Array(values) });
    const calls = [
      // @ts-expect-error: a misspelt key
      () => new Solver(device, model, { batch: 1, los: "mse" }),
      () => new Solver(device, model, { batch: 1, label_smoothing: NaN }),
      // @ts-expect-error: no tensor
      () => solver.gradients([1, 2], row(0)),
      () => solver.gradients({ shape: [65536, 65536], values: new Float32Array() }, row(0)),
      () => solver.gradients(row(1, 2, 3), row(0)),
      () => solver.gradients(row(1, NaN), row(0)),
      async () => JSON.stringify(await solver.check(row(1, 2), row(0))),
    ];
    const messages = [];
    for (const call of calls) messages.push(String(await (async () => call())().catch(String)));
    return messages;
  });
  const causes = [/unknown field `los`/, /label_smoothing is NaN/, /must be a tensor/, /shape \[65536, 65536\]/, /\[1, 3\]/, /NaN/, /"passed":true/];
  causes.forEach((cause, index) => assert.match(messages[index], cause));
});
