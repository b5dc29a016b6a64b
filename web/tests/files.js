// The page's list of files: what is in it, and what is said of each.

import assert from "node:assert/strict";
import { appendFileSync } from "node:fs";
import { join } from "node:path";

import { open, testBothPaths } from "./browser.js";
import { changeFiles, DIGITS, drop, fixtures, press, saved, settle, solve } from "./visitor.js";

/** @import { Page } from "playwright-core" */
/** @import { Given } from "./visitor.js" */

const [MODEL, WEIGHTS, INPUT, TARGET] = DIGITS;

/** The error that is shown on each file that has one. @param {Page} page */
async function errors(page) {
  const items = await page.locator("#files li:has(.error:visible) div").allInnerTexts();
  return Object.fromEntries(items.map((text) => text.split("\n")));
}

/** @param {Page} page */
async function assertRightLoss(page) {
  assert.equal(await solve(page, "cross-entropy"), "Done.");
  assert.match(await page.innerText("#found"), /The loss is 0\.64,/);
}

testBothPaths("a model never gets the last model's side file", async (t, webgpu) => {
  const page = await open(t, { webgpu });
  await settle(page, webgpu);
  const missing = { "model.onnx": `The model's side file "model.onnx.data" is missing. Add it.` };
  /** @type {Given} */
  const otherWeights = [WEIGHTS[0], Buffer.alloc(WEIGHTS[1].length)];
  await drop(page, [MODEL, otherWeights, INPUT, TARGET]);
  assert.deepEqual(await errors(page), {});
  await drop(page, [MODEL]);
  assert.deepEqual(await errors(page), missing);
  assert.match(await page.innerText("#files"), /Removed with the last model: model\.onnx\.data\./);
  assert.ok(await page.isHidden("#batch"));

  await drop(page, [otherWeights]);
  await changeFiles(page, () => press(page, "Remove model.onnx"));
  await drop(page, [MODEL]);
  assert.deepEqual(await errors(page), missing);
  await drop(page, [WEIGHTS]);
  await assertRightLoss(page);
});

testBothPaths("a folder gives its files, and one that changes on disk gets an error of its own", async (t, webgpu) => {
  const page = await open(t, { webgpu });
  await settle(page, webgpu);
  // A name of the same length leaves the file valid.
  const model = Buffer.from(MODEL[1].toString("latin1").replaceAll("model.onnx.data", "sub/weights.bin"), "latin1");
  /** @type {Given[]} */
  const folder = [
    ["net/model.onnx", model],
    ["net/sub/weights.bin", WEIGHTS[1]],
    ["net/input.npy", INPUT[1]],
    ["net/target.npy", TARGET[1]],
    ["net/.hidden", Buffer.from("x")],
  ];
  const listed = /^net\/input\.npy\n1 array.*net\/model\.onnx\nA model.*net\/sub\/weights\.bin\nWeights of the model.*net\/target\.npy\n1 array/s;
  const place = await drop(page, folder);
  assert.match(await page.innerText("#files"), listed);
  await assertRightLoss(page);

  appendFileSync(join(place, "net/target.npy"), "more");
  assert.match(await solve(page, "cross-entropy"), /^net\/target\.npy cannot be read\. If it has changed/);
  assert.deepEqual(Object.keys(await errors(page)), ["net/target.npy"]);
  assert.ok(await page.isHidden("#found"));

  await changeFiles(page, () => page.setInputFiles("#own-folder", join(saved(folder), "net")));
  assert.match(await page.innerText("#files"), listed);
  assert.deepEqual(await errors(page), {});

  await drop(page, [["alone.onnx", model], ["weights.bin", WEIGHTS[1]]]);
  assert.match(await page.innerText("#files"), /^alone\.onnx\nA model.*\nweights\.bin\nWeights of the model/s);
});

testBothPaths("messages name nothing that the page lacks, and leave the batch open", async (t, webgpu) => {
  const page = await open(t, { webgpu });
  await settle(page, webgpu);
  const [[, convolution]] = fixtures("cases/conv-2d", "model.onnx");
  const emptyZip = Buffer.concat([Buffer.from("PK\x05\x06"), Buffer.alloc(18)]);
  await drop(page, [
    ["odd.onnx", Buffer.from(convolution.toString("latin1").replaceAll("Conv", "Cone"), "latin1")],
    ["net.pt", emptyZip],
    ["noise.bin", Buffer.from("1,2\n\x01\x02,3\n")],
    ["latin.csv", Buffer.from("größe,höhe\n1,2\n", "latin1")],
  ]);
  const shown = await errors(page);
  assert.match(shown["odd.onnx"], /Cone.*other operators/);
  assert.match(shown["net.pt"], /torch\.onnx\.export/);
  assert.match(shown["noise.bin"], /control character.*save it as UTF-8/);
  assert.match(await page.innerText("#files"), /is not UTF-8/);
  assert.doesNotMatch(await page.innerText("#files"), / --\w|\.md|as CSV/);

  await drop(page, [MODEL, WEIGHTS, ["input.npy", TARGET[1]], TARGET]);
  assert.match(await page.innerText("#ports label"), /^Input "\w+" \[batch, 64\]/);
  assert.equal(await solve(page, "cross-entropy"), "the input has shape [33], but [batch, 64] is needed");
});
