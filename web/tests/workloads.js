// The page's report on the six workloads.

import assert from "node:assert/strict";
import { test } from "node:test";

import { open } from "./browser.js";

test("each workload passes its check, and is timed on WebGPU and the CPU path", async (t) => {
  const page = await open(t);
  await page.getByRole("button", { name: "Run the workloads" }).click();
  await page.locator("#report progress").waitFor({ state: "hidden", timeout: 1_200_000 });
  const rows = await page.locator("#report tbody tr").allInnerTexts();
  t.diagnostic(rows.join("\n"));
  assert.equal(rows.length, 6);
  for (const row of rows) assert.match(row, /^\w+\tPassed\t[\d,]+\t[^\t]+(\t[\d.,]+ ms){2}$/);
});
