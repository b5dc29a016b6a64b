// The package, as a program uses it: on WebGPU and on the CPU path, with sizes of 32 bits.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import { open, own } from "./browser.js";

test("a trainer with the kernels for a GPU takes the CPU path's steps", async (t) => {
  const page = await open(t, { blank: true });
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

test("a call has copied its arrays when it returns", async (t) => {
  const page = await open(t, { blank: true });
  const [awaited, queued] = await page.evaluate(async () => {
    const { default: init, Device, Model, Solver } = await import("./pkg/nilgrad.js");
    await init();
    const solver = new Solver(await Device.gpu(), Model.fromRecipe("mlp:4,inputs=1,outputs=1"), { loss: "mse", batch: 1 });
    const row = { shape: [1, 1], values: new Float32Array(1) };
    /** @param {number} value */
    const loss = async (value) => (await solver.gradients({ ...row, values: row.values.fill(value) }, row)).loss;
    return [[await loss(1), await loss(2)], await Promise.all([loss(1), loss(2)])];
  });
  assert.notEqual(awaited[0], awaited[1]);
  assert.deepEqual(queued, awaited);
});

test("a compiler that fails gives an error, and the next device works", async (t) => {
  const page = await open(t, { blank: true });
  const [failed, next] = await page.evaluate(async () => {
    const { default: init, Device, Model, Solver } = await import("./pkg/nilgrad.js");
    await init();
    const row = { shape: [1, 1], values: new Float32Array(1) };
    const check = async () =>
      new Solver(await Device.gpu(), Model.fromRecipe("mlp:4,inputs=1,outputs=1"), { loss: "mse", batch: 1 }).check(row, row);
    // As a browser has it: an internal error and no other, and a pipeline that is invalid.
    const { createComputePipeline, pushErrorScope, popErrorScope } = GPUDevice.prototype;
    /** @type {string[]} */
    const filters = [];
    GPUDevice.prototype.createComputePipeline = function (/** @type {GPUComputePipelineDescriptor} */ { layout, compute }) {
      pushErrorScope.call(this, "validation");
      const invalid = createComputePipeline.call(this, { layout, compute: { ...compute, entryPoint: "none" } });
      popErrorScope.call(this);
      return invalid;
    };
    GPUDevice.prototype.pushErrorScope = function (/** @type {GPUErrorFilter} */ filter) {
      filters.push(filter);
      return pushErrorScope.call(this, filter);
    };
    GPUDevice.prototype.popErrorScope = function () {
      const answer = popErrorScope.call(this);
      return filters.pop() === "internal" ? Promise.resolve(new GPUInternalError("the compiler failed")) : answer;
    };
    const failed = await check().then(JSON.stringify, String);
    Object.assign(GPUDevice.prototype, { createComputePipeline, pushErrorScope, popErrorScope });
    return [failed, JSON.stringify(await check())];
  });
  assert.match(failed, /Invalid ComputePipeline/);
  assert.match(next, /"passed":true/);
});

test("products of more steps than 32 bits can count are planned", async (t) => {
  const page = await open(t, { blank: true });
  const depths = await page.evaluate(async () => {
    const { default: init, Device, Model, Solver } = await import("./pkg/nilgrad.js");
    await init();
    const dense = Model.fromRecipe("mlp:2048,2048,inputs=2048,outputs=2048");
    const images = Model.fromRecipe("cnn:1024,1024,outputs=2");
    new Solver(Device.cpu(), dense, { batch: 8192 }).free();
    new Solver(Device.cpu(), images, { batch: 1 }).free();
    return /** @type {const} */ (["discrete", "integrated", "software"]).flatMap((kernels_for) => [
      dense.inspect({ batch: 1 << 17, kernels_for }).layers.length,
      images.inspect({ batch: 2, kernels_for }).layers.length,
    ]);
  });
  assert.deepEqual(depths, Array(6).fill(3));
});

test("rows that are long, or merged with a dynamic batch, get the right gradient", async (t) => {
  /** A field of protobuf. @param {number} number @param {(number[] | string)[]} parts */
  const field = (number, ...parts) => {
    const bytes = parts.flatMap((part) => [...Buffer.from(part)]);
    return [8 * number + 2, (bytes.length & 127) | 128, bytes.length >> 7, ...bytes];
  };
  /** @param {string} type @param {string[]} inputs @param {string} output */
  const node = (type, inputs, output) => field(1, ...inputs.map((name) => field(1, name)), field(2, output), field(4, type));
  /** A vector of that ONNX type. @param {string} name @param {number} type @param {Float32Array | BigInt64Array} values */
  const stored = (name, type, values) => field(5, [8, values.length, 16, type], field(8, name), field(9, [...new Uint8Array(values.buffer)]));
  // Floats of the shape [n, 8192].
  const port = field(2, field(1, [8, 1], field(2, field(1, field(2, "n")), field(1, [8, 128, 64]))));
  /** y = w · x, by way of another shape. @param {bigint[]} shape */
  const scaling = (shape) => [
    ...[8, 8, ...field(8, [16, 17])],
    ...field(
      7,
      ...[node("Reshape", ["x", "there"], "a"), node("Mul", ["a", "w"], "b"), node("Reshape", ["b", "back"], "y")],
      ...[stored("there", 7, new BigInt64Array(shape)), stored("back", 7, BigInt64Array.of(-1n, 8192n))],
      ...[stored("w", 1, Float32Array.of(2)), field(11, field(1, "x"), port), field(12, field(1, "y"), port)],
    ),
  ];
  const page = await open(t, { blank: true });
  const [gradients, workloads] = await page.evaluate(async (files) => {
    const { default: init, Device, Model, Solver } = await import("./pkg/nilgrad.js");
    await init();
    const [device, ones] = [await Device.gpu(), { shape: [3, 8192], values: new Float32Array(3 * 8192).fill(1) }];
    const gradients = [];
    for (const file of files) {
      const solver = new Solver(device, Model.fromOnnx(new Uint8Array(file)), { batch: 3 });
      gradients.push((await solver.gradients(ones, ones)).gradients.get("w")?.values[0]);
    }
    const names = ["tiny", "mnist", "wide", "deep", "conv", "attention"];
    return [gradients, names.filter((name) => Model.fromRecipe(name).inspect({ batch: 16 }).sweeps > 0)];
  }, [[-1n, 64n, 128n], [0n, -1n, 2n], [-1n, 1n]].map(scaling));
  assert.deepEqual(gradients, Array(3).fill(3 * 8192));
  assert.equal(workloads.length, 6);
});

test("the manual's example runs", async (t) => {
  const example = /```js\n(.*?)```/s.exec(readFileSync(own("docs/browser.md"), "utf8"))?.[1];
  const page = await open(t, { blank: true });
  const logged = Promise.race([page.waitForEvent("console"), page.waitForEvent("pageerror").then(assert.ifError)]);
  await page.addScriptTag({ type: "module", content: example });
  assert.match((await logged)?.text() ?? "", /^[\d.]+ .* true$/);
});

test("bad arguments get errors that name the cause, and leave the solver usable", async (t) => {
  const page = await open(t, { blank: true });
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
