// The site as `scripts/web` serves it, in headless Chromium.

import assert from "node:assert/strict";
import { execSync, spawn } from "node:child_process";
import { createInterface } from "node:readline";
import { after } from "node:test";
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

/**
 * Opens a page for one test, which fails if the page logs an error. Without `webgpu` the browser has no adapter.
 * A `blank` page has the site's origin, and runs nothing.
 * @param {import("node:test").TestContext} test
 * @param {{ blank?: boolean, webgpu?: boolean, width?: number }} options
 */
export async function open(test, { blank = false, webgpu = true, width = 1100 } = {}) {
  const args = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    webgpu ? "--enable-unsafe-webgpu" : "--disable-gpu",
  ];
  const browser = await chromium.launch({ executablePath, args });
  /** @type {string[]} */
  const errors = [];
  test.after(async () => {
    await browser.close();
    assert.deepEqual(errors, []);
  });
  const page = await browser.newPage({ viewport: { width, height: 800 } });
  page.setDefaultTimeout(180_000);
  page.on("pageerror", (error) => errors.push(error.message));
  page.on("console", (message) => message.type() === "error" && errors.push(message.text()));
  if (blank) await page.route(site, (route) => route.fulfill({ contentType: "text/html", body: '<link rel="icon" href="data:,">' }), { times: 1 });
  await page.goto(site);
  return page;
}
