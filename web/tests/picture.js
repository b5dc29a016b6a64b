// "Learn a picture", with pictures of the visitor's and with downloads that fail.

import assert from "node:assert/strict";

import { open, testBothPaths } from "./browser.js";
import { DIGITS, drop, learning, outcome, press, settle } from "./visitor.js";

/** @import { Page } from "playwright-core" */

/** @param {Page} page @param {string} name @param {string} mimeType @param {Buffer} buffer */
async function choose(page, name, mimeType, buffer) {
  await page.setInputFiles("#own-picture", { name, mimeType, buffer });
  await page.locator("#credit, #refusal").filter({ hasText: name }).waitFor();
  assert.equal(await page.innerText("#refusal"), "");
}

/** A PNG whose left and right tenths have these colours, and whose middle is transparent. @param {Page} page @param {number[]} size @param {string[]} colours */
async function banner(page, size, colours) {
  const url = await page.evaluate(({ size: [width, height], colours }) => {
    const canvas = Object.assign(document.createElement("canvas"), { width, height });
    const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d", { willReadFrequently: true }));
    colours.forEach((colour, end) => Object.assign(context, { fillStyle: colour }).fillRect(0.9 * width * end, 0, 0.1 * width, height));
    return canvas.toDataURL();
  }, { size, colours });
  return Buffer.from(url.split(",")[1], "base64");
}

/** A canvas's proportions, and its left, middle and right pixels with each channel rounded to 0 or 1. @param {Page} page @param {string} selector */
const seen = (page, selector) =>
  page.$eval(selector, (/** @type {HTMLCanvasElement} */ canvas) => {
    const { width, height } = canvas;
    const pixel = (/** @type {number} */ share) => canvas.getContext("2d")?.getImageData(share * width, height / 2, 1, 1).data ?? [];
    const colours = [0.03, 0.5, 0.97].map((share) => [...pixel(share)].slice(0, 3).map((level) => level >> 7).join(""));
    return { ratio: width / height, colours };
  });

testBothPaths("the whole picture is learnt, whatever its proportions, transparency or format", async (t, webgpu) => {
  const page = await open(t, { webgpu });
  await settle(page, webgpu);
  for (const [width, height] of [[600, 400], [2000, 20]]) {
    await choose(page, `${width}.png`, "image/png", await banner(page, [width, height], ["red", "blue"]));
    await learning(page);
    assert.deepEqual((await seen(page, "#original")).colours, ["100", "111", "001"]);
    for (const selector of ["#original", "#learnt"]) {
      const { ratio } = await seen(page, selector);
      assert.ok(Math.abs((ratio * height) / width - 1) < 0.05, `${selector} has the ratio ${ratio}`);
    }
  }
  const drawn = async () => (await seen(page, "#learnt")).colours.join();
  while ((await drawn()) !== "100,111,001" && (await page.isVisible("#picture progress"))) await page.waitForTimeout(200);
  assert.equal(await drawn(), "100,111,001");

  // With its worker held back, the next picture has had no step.
  await page.context().route("**/worker/index.js", () => {});
  await choose(page, "white.png", "image/png", await banner(page, [60, 60], ["white", "white"]));
  assert.deepEqual((await seen(page, "#original")).colours, ["111", "000", "111"]);
  assert.match(await page.innerText("#credit"), /on black where it is transparent/);
  assert.equal(await page.innerText("#learning"), "The network's picture");
  await page.context().unrouteAll({ behavior: "ignoreErrors" });

  const svg = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 20 10"><path d="M0 0h4v10H0z" fill="red"/></svg>';
  await choose(page, "drawing.svg", "image/svg+xml", Buffer.from(svg));
  assert.deepEqual((await seen(page, "#original")).colours, ["100", "111", "111"]);
  await learning(page);
});

testBothPaths("whatever could not be downloaded gets another try", async (t, webgpu) => {
  const page = await open(t, { webgpu, blank: true, expected: /Failed to load resource/ });
  const broken = new Set(["astronaut.jpg", "nilgrad_bg.wasm", "nilgrad.js", "digits.csv.gz"]);
  await page.context().route(
    ({ pathname }) => broken.has(pathname.slice(pathname.lastIndexOf("/") + 1)),
    (route) => (route.request().url().endsWith(".gz") ? route.fulfill({ status: 503 }) : route.abort()),
  );
  await page.reload();
  assert.match(await outcome(page, "#picture"), /could not be downloaded/);
  await drop(page, DIGITS);
  assert.match(await page.innerText("#files .error"), /nilgrad_bg\.wasm could not be downloaded/);

  for (const [mended, next] of /** @type {const} */ ([["astronaut.jpg", /nilgrad_bg\.wasm could not/], ["nilgrad_bg.wasm", /scripts could not/]])) {
    broken.delete(mended);
    await press(page, "Start again");
    assert.match(await outcome(page, "#picture"), next);
  }
  broken.delete("nilgrad.js");
  await press(page, "Start again");
  await learning(page);
  await settle(page, webgpu);
  await press(page, "Try again");
  await page.locator("#batch").waitFor();

  await press(page, "Sample: a chain");
  assert.match(await outcome(page, "#gradients"), /^digits\.csv\.gz could not be downloaded: the server answered 503/);
  broken.clear();
  await press(page, "Sample: a chain");
  await page.locator("#files", { hasText: "chain.onnx" }).waitFor();
});
