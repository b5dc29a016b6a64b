// The report, when runs are stopped or fail.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";

import { open, own, testBothPaths } from "./browser.js";
import { downloaded, outcome, press, settle } from "./visitor.js";

/** @import { Page } from "playwright-core" */

/** @param {Page} page */
const results = (page) => page.locator("#runs td:nth-child(2)").allInnerTexts();

/** @param {Page} page @returns {Promise<{ nilgrad: string, runs: import("../page/runs.js").Run[], keys: object }>} */
const report = async (page) => JSON.parse((await downloaded(page, "Save the report")).toString());

/** Has every later worker run `code` as it starts. @param {Page} page @param {string} code */
const inWorkers = (page, code) =>
  page.context().route("**/worker/solve.js", (route) =>
    route.fulfill({ contentType: "text/javascript", body: readFileSync(own("web/page/worker/solve.js")) + code }),
  );

testBothPaths("a report outlasts a bad picture, tells why it was stopped, and fits a phone", async (t, webgpu) => {
  const page = await open(t, { webgpu, width: 390 });
  await settle(page, webgpu);
  // The second workload never ends, so that it is the one to be stopped on any machine.
  await inWorkers(page, `const build = Model.fromRecipe;
    Model.fromRecipe = (name) => { if (name !== "tiny") Solver.prototype.gradients = () => new Promise(() => {}); return build(name); };`);
  await press(page, "Run the workloads");
  await page.setInputFiles("#own-picture", { name: "me.png", mimeType: "image/png", buffer: Buffer.from("text") });
  assert.equal(await page.locator("#refusal:not(:empty)").innerText(), "me.png is not a picture that this browser can read.");
  assert.ok(await page.isVisible("#report progress"));
  await page.locator("#report .state", { hasText: "mnist: Compiling" }).waitFor();
  assert.ok(Number(await page.getAttribute("#report progress", "value")) > 0);

  const worker = page.workers().at(-1);
  await Promise.all([new Promise((ended) => worker?.once("close", ended)), press(page, "Stop")]);
  assert.equal(await outcome(page, "#report"), "Stopped at your request.");
  assert.deepEqual(await results(page), ["Passed", "Stopped at your request.", ...Array(4).fill("Not run")]);
  const { nilgrad, runs, keys } = await report(page);
  assert.deepEqual(runs.map(({ outcome }) => outcome), ["passed", "stopped", ...Array(4).fill("not run")]);
  assert.equal(nilgrad, /^version = "(.*)"/m.exec(readFileSync(own("Cargo.toml"), "utf8"))?.[1]);
  assert.deepEqual(runs.flatMap(Object.keys).filter((key) => !(key in keys)), []);

  const times = await page.locator("#runs td", { hasText: / ms$/ }).all();
  assert.equal(times.length, webgpu ? 2 : 1);
  for (const time of times) {
    const { x, width } = (await time.boundingBox()) ?? assert.fail("a time is hidden");
    assert.ok(x >= 0 && x + width <= 390, `a time lies from ${x} to ${x + width}`);
  }
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 390);

  await inWorkers(page, "Solver.prototype.gradients = () => new Promise(() => {});");
  await press(page, "Run the workloads");
  await press(page, "Start again");
  const reason = 'Stopped, because "Learn a picture" was started: one job runs at a time.';
  assert.equal(await outcome(page, "#report"), reason);
  assert.equal((await results(page))[6], reason);
});

testBothPaths("workloads that fail show in the status, the table and the file", async (t, webgpu) => {
  const page = await open(t, { webgpu });
  await settle(page, webgpu);
  await inWorkers(page, 'Model.fromRecipe = (name) => { throw new Error(`no room for ${name}`); };');
  await press(page, "Run the workloads");
  assert.equal(await outcome(page, "#report"), "6 of 6 workloads failed. The table says why.");
  const reasons = ["tiny", "mnist", "wide", "deep", "conv", "attention"].map((name) => `no room for ${name}`);
  assert.deepEqual(await results(page), reasons.map((reason) => `Failed: ${reason}`));
  const { runs } = await report(page);
  assert.deepEqual(runs.map(({ outcome, reason }) => [outcome, reason]), reasons.map((reason) => ["failed", reason]));
});
