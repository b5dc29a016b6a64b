// The page, as a visitor uses it.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { gzipSync } from "node:zlib";

import { open, own } from "./browser.js";
import { DIGITS, downloaded, drop, fixtures, learning, outcome, solve } from "./visitor.js";

/** @import { Page } from "playwright-core" */

/** @param {Page} page */
async function assertLearns(page) {
  const loss = async () => Number((await page.innerText("#learning")).split("loss ")[1]);
  await learning(page);
  const first = await loss();
  assert.equal(await outcome(page, "#picture"), "Done.");
  const last = await loss();
  assert.ok(last < first / 10, `the loss went from ${first} to ${last}`);
  const [want, got] = await page.$$eval("canvas", (canvases) =>
    canvases.map((canvas) => [...(canvas.getContext("2d")?.getImageData(0, 0, canvas.width, canvas.height).data ?? [])]),
  );
  const error = Math.sqrt(want.reduce((sum, level, at) => sum + (level - got[at]) ** 2, 0) / want.length);
  assert.ok(error < 10, `the drawing is off by ${error} levels`);
  return `the loss fell from ${first} to ${last}, and the drawing is off by ${error.toFixed(1)} levels of 255`;
}

test("the wasm file is under 3 MB gzipped, and needs no relaxed SIMD", (t) => {
  const wasm = readFileSync(own("target/site/pkg/nilgrad_bg.wasm"));
  const [features] = WebAssembly.Module.customSections(new WebAssembly.Module(wasm), "target_features");
  assert.doesNotMatch(Buffer.from(features).toString(), /relaxed/);
  const size = gzipSync(wasm).length;
  t.diagnostic(`${size} bytes`);
  assert.ok(size < 3e6);
});

test("the page names the adapter, and learns the picture", async (t) => {
  const page = await open(t);
  t.diagnostic(await assertLearns(page));
  assert.match(await page.innerText("#adapter"), /^WebGPU on .*swiftshader/i);
});

test("a dropped model is solved, checked, timed, audited and reported", async (t) => {
  const page = await open(t);
  await drop(page, DIGITS);
  assert.match(await page.innerText("#files"), /model\.onnx\.data\s+Weights of the model/);
  assert.equal(await solve(page, "cross-entropy"), "Done.");
  assert.match(await page.innerText("#found"), /The loss is 0\.64,/);
  assert.match(await page.innerText("#check p"), /^Passed\. The GPU's/);
  assert.match(await page.innerText("#times p"), /\d ms on WebGPU, and [\d.,]+ ms on the CPU path/);
  assert.ok(await page.frameLocator("iframe").locator("svg").count());

  const layers = await page.locator("#sweeps li").allInnerTexts();
  for (const [key, layer] of [["Home", layers[1]], ["End", layers[0]]]) {
    await page.getByRole("slider").press(key);
    assert.deepEqual(await page.locator("#sweeps .now").allInnerTexts(), [layer]);
  }

  const files = [await downloaded(page, "Download the gradients"), fixtures("cases/digits-mlp-external-data", "gradients.safetensors")[0][1]];
  const errors = await page.evaluate(async (files) => {
    const nilgrad = await import("./pkg/nilgrad.js");
    await nilgrad.default();
    const [got, want] = files.map((bytes) => nilgrad.readTensors(new Uint8Array(bytes), "gradients"));
    return [...got].map(([name, { values }]) => {
      const right = want.get(name)?.values ?? [];
      return Math.hypot(...values.map((value, at) => value - right[at])) / Math.hypot(...right);
    });
  }, files.map((bytes) => [...bytes]));
  assert.ok(errors.length === 4 && errors.every((error) => error < 1e-4), String(errors));

  const { adapter, runs } = JSON.parse((await downloaded(page, "Save the report")).toString());
  assert.equal(adapter.info.backend, "webgpu");
  assert.ok(runs.length === 1 && runs[0].check.passed && runs[0].gpu_ms > 0 && runs[0].cpu_ms > 0);
});

test("a damaged file gets the library's message, and the page goes on", async (t) => {
  const page = await open(t);
  const [model, weights, input, target] = DIGITS;
  /** @param {[string, Buffer]} file @returns {[string, Buffer]} */
  const cut = ([name, bytes]) => [name, bytes.subarray(0, bytes.length / 2)];
  await drop(page, [cut(model), cut(input)]);
  const [ofModel, ofInput] = await page.locator("#files .error").allInnerTexts();
  assert.match(ofModel, /is not an ONNX model, or is cut off/);
  assert.match(ofInput, /^input\.npy: .*cut off/);
  await drop(page, [model, input, target]);
  assert.match(await page.innerText("#files .error"), /side file "model\.onnx\.data"/);
  await drop(page, [weights]);
  assert.match(await solve(page, "mse"), /target.*shape/);
  assert.equal(await solve(page, "cross-entropy"), "Done.");
});

test("a choice of an array outlasts further files, and another choice takes the results away", async (t) => {
  const page = await open(t, { webgpu: false });
  const [model, weights, input, target] = DIGITS;
  await drop(page, [model, weights, ["pixels.npy", input[1]]]);
  await page.getByLabel(/^Input/).selectOption({ index: 1 });
  await drop(page, [target, ["x.npy", target[1]]]);
  assert.equal(await solve(page, "cross-entropy"), "Done.");
  await page.getByLabel("Loss").last().selectOption("mse");
  assert.ok(await page.isHidden("#check"));
});

test("an adapter that does not open is named in the report, with its error", async (t) => {
  const page = await open(t, { blank: true });
  await page.context().route("**/worker/device.js", async (route) => {
    const refusal = "GPUAdapter.prototype.requestDevice = () => Promise.reject(new Error('not today'));";
    await route.fulfill({ contentType: "text/javascript", body: readFileSync(own("web/page/worker/device.js")) + refusal });
  });
  await page.reload();
  assert.match(await page.innerText("#adapter.error"), /swiftshader.* did not open: .*not today/is);
  const { adapter } = JSON.parse((await downloaded(page, "Save the report")).toString());
  assert.match(`${adapter.name} ${adapter.error}`, /swiftshader.*not today/is);
});

test("names from a file stay text", async (t) => {
  const page = await open(t);
  const [[, model], ...others] = DIGITS;
  // A name of the same length leaves the file valid.
  const marked = Buffer.from(model.toString("latin1").replaceAll("node_linear_1", "<u>linear</u>"), "latin1");
  await drop(page, [["<u>m.onnx", marked], ...others, ["<u>d.csv", Buffer.from("a,b\n1,<u>\n")]]);
  assert.equal(await solve(page, "cross-entropy"), "Done.");
  assert.match(await page.innerText("#sweeps"), /<u>linear<\/u>/);
  assert.match(await page.frameLocator("iframe").locator("h1").innerText(), /<u>m\.onnx/);
  for (const frame of page.frames()) assert.equal(await frame.locator("u").count(), 0);
});

test("without WebGPU it says so, and works on the CPU path, by keyboard and at a phone's width", async (t) => {
  const page = await open(t, { webgpu: false, width: 360 });
  await assertLearns(page);
  assert.match(await page.innerText("#adapter"), /no WebGPU adapter, so the page uses the CPU path/);
  for (let presses = 0; presses < 6; presses++) await page.keyboard.press("Tab");
  assert.equal(await page.innerText(":focus"), "Sample: a residual network");
  await page.keyboard.press("Enter");
  assert.equal(await outcome(page, "#gradients"), "Done.");
  assert.match(await page.innerText("#check p"), /^Passed\. The CPU path's/);
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360);
});
