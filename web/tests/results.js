// What the page shows of a solve.

import assert from "node:assert/strict";

import { open, testBothPaths } from "./browser.js";
import { DIGITS, drop, dropOn, fixtures, outcome, press, settle, solve } from "./visitor.js";

/** @import { Page } from "playwright-core" */

/** The audit has a height, and no label of a legend runs into the next one's square. @param {Page} page */
async function assertAuditIsLegible(page) {
  await page.locator("#audit iframe").scrollIntoViewIfNeeded();
  const frame = page.frameLocator("#audit iframe");
  await frame.locator("svg").first().waitFor({ timeout: 30_000 });
  const gaps = await frame.locator("svg").evaluateAll((charts) =>
    charts.flatMap((chart) => {
      const [squares, labels] = ["rect[rx]", "rect[rx] + text"].map((selector) =>
        [...chart.querySelectorAll(selector)].map((part) => part.getBoundingClientRect()),
      );
      return squares.slice(1).map((square, at) => labels[at].width && square.left - labels[at].right);
    }),
  );
  assert.ok(gaps.length > 3 && gaps.every((gap) => gap > 2), `the gaps are ${gaps}`);
  assert.doesNotMatch(await frame.locator("body").innerText(), / --\w/);
}

testBothPaths("each solve shows its audit, and neither a double click nor a photograph undoes one", async (t, webgpu) => {
  const page = await open(t, { webgpu });
  await settle(page, webgpu);
  await drop(page, DIGITS);
  assert.equal(await solve(page, "cross-entropy"), "Done.");
  await assertAuditIsLegible(page);

  await page.getByRole("button", { name: "Solve" }).dblclick();
  assert.equal(await outcome(page, "#gradients"), "Done.");
  await assertAuditIsLegible(page);
  assert.deepEqual(await page.locator("#runs td:nth-child(2)").allInnerTexts(), ["Passed", "Passed"]);

  // A frame that surely has no layout while its charts are drawn.
  await page.locator("#audit iframe").evaluate(async (/** @type {HTMLIFrameElement} */ frame) => {
    const hidden = Object.assign(document.createElement("iframe"), { srcdoc: frame.srcdoc, hidden: true });
    frame.replaceWith(hidden);
    await new Promise((loaded) => (hidden.onload = loaded));
    hidden.hidden = false;
  });
  await assertAuditIsLegible(page);

  const files = await page.innerText("#files");
  for (const [name, target] of [["here.png", "#picture h2"], ["elsewhere.png", "#gradients h2"]]) {
    await dropOn(page, target, [[name, await page.locator("h1").screenshot()]]);
    await page.locator("#credit", { hasText: name }).waitFor();
    await page.locator("#learning", { hasText: "Step" }).waitFor();
  }
  assert.equal(await page.innerText("#files"), files);
  assert.ok(await page.isVisible("#check .passed"));
});

testBothPaths("the sweeps reach the layers of every output that has a target", async (t, webgpu) => {
  const page = await open(t, { webgpu });
  await settle(page, webgpu);
  await drop(page, fixtures("models/clip", "model.onnx", "inputs.safetensors", "output-grads.safetensors"));
  await page.selectOption("select[name=loss]", "given");
  await press(page, "Solve");
  await page.locator("#sweeps:visible, #gradients .state .error").waitFor();
  await page.getByRole("slider").press("End");
  assert.match(await page.innerText("#sweeps p"), /of 28 weight layers/);
  assert.equal(await page.locator("#sweeps .reached:visible, #sweeps .now:visible").count(), 28);
  await page.getByRole("slider").press("Home");
  assert.equal(await page.locator("#sweeps .now").count(), 2, "each output has a projection");
});
