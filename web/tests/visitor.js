// What a visitor does on the page, and the files that they bring.

import assert from "node:assert/strict";
import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { after } from "node:test";

import { own } from "./browser.js";

/** @import { Page } from "playwright-core" */
/** @typedef {[path: string, content: Buffer]} Given */

/** @param {string} folder @param {string[]} names @returns {Given[]} */
export const fixtures = (folder, ...names) => names.map((name) => [name, readFileSync(own(`tests/fixtures/${folder}/${name}`))]);
export const DIGITS = fixtures("cases/digits-mlp-external-data", "model.onnx", "model.onnx.data", "input.npy", "target.npy");

const disk = mkdtempSync(join(tmpdir(), "nilgrad-"));
after(() => rmSync(disk, { recursive: true }));

/** Writes files into a new folder, and gives that. @param {Given[]} files */
export function saved(files) {
  const folder = mkdtempSync(join(disk, "files-"));
  for (const [path, content] of files) {
    mkdirSync(dirname(join(folder, path)), { recursive: true });
    writeFileSync(join(folder, path), content);
  }
  return folder;
}

/** Drags files from the disk, those with a slash in their folder. Gives their place on disk. @param {Page} page @param {string} target @param {Given[]} files */
export async function dropOn(page, target, files) {
  const folder = saved(files);
  const paths = [...new Set(files.map(([path]) => join(folder, path.split("/")[0])))];
  await page.locator(target).scrollIntoViewIfNeeded();
  const { x, y } = (await page.locator(target).boundingBox()) ?? assert.fail(`${target} is not shown`);
  const session = await page.context().newCDPSession(page);
  for (const type of /** @type {const} */ (["dragEnter", "dragOver", "drop"])) {
    await session.send("Input.dispatchDragEvent", { type, x: x + 5, y: y + 5, data: { items: [], files: paths, dragOperationsMask: 1 } });
  }
  return folder;
}

/** Changes the list of files by `act`, and waits until the page has read them. @template T @param {Page} page @param {() => Promise<T>} act */
export async function changeFiles(page, act) {
  const old = await page.evaluateHandle(() => document.querySelector("#files li"));
  const result = await act();
  await page.waitForFunction((old) => document.querySelector("#files li") !== old, old);
  await page.locator("#files", { hasNotText: "Reading…" }).waitFor({ state: "attached" });
  return result;
}

/** @param {Page} page @param {Given[]} files */
export const drop = (page, files) => changeFiles(page, () => dropOn(page, "#gradients h2", files));

/** @param {Page} page @param {string} name */
export const press = (page, name) => page.getByRole("button", { name, exact: true }).click();

/** Waits for the end of a section's work, and gives its last words. @param {Page} page @param {string} section */
export async function outcome(page, section) {
  await page.locator(`${section} progress`).waitFor({ state: "hidden" });
  return page.innerText(`${section} .state p`);
}

/** @param {Page} page @param {string} loss */
export async function solve(page, loss) {
  await page.selectOption("select[name=loss]", loss);
  await press(page, "Solve");
  return outcome(page, "#gradients");
}

/** @param {Page} page @param {string} name */
export async function downloaded(page, name) {
  const [download] = await Promise.all([page.waitForEvent("download"), press(page, name)]);
  return readFileSync(await download.path());
}

/** Waits for the first step, or an error. @param {Page} page */
export async function learning(page) {
  const first = page.locator("#picture .state .error").or(page.locator("#learning", { hasText: "Step" }));
  assert.match(await first.first().innerText(), /^Step/);
}

/** Stops the learning with which the page opens, and makes sure of the path. @param {Page} page @param {boolean} webgpu */
export async function settle(page, webgpu) {
  // On a fast machine it may be over, and its button hidden.
  await page.dispatchEvent("#picture .stop", "click");
  const line = await page.locator("#adapter", { hasNotText: "Looking" }).innerText();
  assert.match(line, webgpu ? /^WebGPU on/ : /uses the CPU path/);
}
