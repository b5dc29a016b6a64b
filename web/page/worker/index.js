// A worker's entry. It does one job, and answers with news, and then a result or an error.

import { messageOf } from "../dom.js";
import init from "../pkg/nilgrad.js";
import { setting } from "./device.js";
import { describe } from "./files.js";
import { learn } from "./learn.js";
import { sample } from "./samples.js";
import { solve, workload } from "./solve.js";
import { reworded } from "./wording.js";

export const JOBS = { describe, learn, sample, setting, solve, workload };

/** @param {unknown} error */
function fail(error) {
  // Rust ends with this trap when it can get no more memory.
  const hint = error instanceof WebAssembly.RuntimeError ? "The page is probably out of memory: " : "";
  postMessage({ error: hint + reworded(messageOf(error)) });
}

// A trap inside a future rejects no promise of ours.
addEventListener("error", (event) => fail(event.error));
addEventListener("unhandledrejection", (event) => fail(event.reason));

addEventListener("message", async ({ data: { module, name, given } }) => {
  try {
    await init({ module_or_path: module });
    const job = JOBS[/** @type {keyof typeof JOBS} */ (name)];
    postMessage({ result: await job(/** @type {never} */ (given), (/** @type {unknown} */ news) => postMessage({ news })) });
  } catch (error) {
    fail(error);
  }
});
