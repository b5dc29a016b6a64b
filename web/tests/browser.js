// The site as `scripts/web` serves it, in headless Chromium.

import assert from "node:assert/strict";
import { execSync, spawn } from "node:child_process";
import { createInterface } from "node:readline";
import { after, test } from "node:test";
import { fileURLToPath } from "node:url";

import { chromium } from "playwright-core";

/** A path from the project's root. @param {string} path */
export const own = (path) => fileURLToPath(new URL(`../../${path}`, import.meta.url));

const server = spawn(own("scripts/web"), ["0"], { stdio: ["ignore", "pipe", "ignore"] });
const { value: greeting } = await createInterface(server.stdout)[Symbol.asyncIterator]().next();
const site = /http:[^)]+/.exec(greeting)?.[0] ?? assert.fail("scripts/web serves nothing");
after(() => server.kill());

const executablePath = execSync("command -v chromium || command -v chromium-browser || command -v google-chrome")
  .toString()
  .trim();

/** One with WebGPU and one without, for all the tests of a file. @type {Map<boolean, import("playwright-core").Browser>} */
const browsers = new Map();
after(() => Promise.all([...browsers.values()].map((browser) => browser.close())));

/** @param {boolean} webgpu */
async function browserWith(webgpu) {
  const args = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    webgpu ? "--enable-unsafe-webgpu" : "--disable-gpu",
  ];
  const browser = browsers.get(webgpu) ?? (await chromium.launch({ executablePath, args }));
  browsers.set(webgpu, browser);
  return browser;
}

/**
 * Opens a page for one test, which fails if the page logs an error that is not `expected`. Without `webgpu` the
 * browser has no adapter. A `blank` page has the site's origin, and runs nothing.
 * @param {import("node:test").TestContext} test
 * @param {{ blank?: boolean, webgpu?: boolean, width?: number, expected?: RegExp }} options
 */
export async function open(test, { blank = false, webgpu = true, width = 1100, expected } = {}) {
  const page = await (await browserWith(webgpu)).newPage({ viewport: { width, height: 800 } });
  /** @type {string[]} */
  const errors = [];
  test.after(async () => {
    await page.context().close();
    assert.deepEqual(errors.filter((error) => !expected?.test(error)), []);
  });
  page.setDefaultTimeout(180_000);
  page.on("pageerror", (error) => errors.push(error.message));
  page.on("console", (message) => message.type() === "error" && errors.push(message.text()));
  if (blank) await page.route(site, (route) => route.fulfill({ contentType: "text/html", body: '<link rel="icon" href="data:,">' }), { times: 1 });
  await page.goto(site);
  return page;
}

/**
 * Declares a test twice: with WebGPU, and on the CPU path.
 * @param {string} name
 * @param {(t: import("node:test").TestContext, webgpu: boolean) => Promise<void>} body
 */
export function testBothPaths(name, body) {
  test(`${name}, on WebGPU`, (t) => body(t, true));
  test(`${name}, on the CPU path`, (t) => body(t, false));
}
