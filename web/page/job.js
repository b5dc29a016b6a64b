// Runs each job in a worker of its own. So the page stays responsive, and ending the worker stops any work at once.

import { fetchOwn, remembered } from "./fetch.js";

/** @typedef {typeof import("./worker/index.js").JOBS} Jobs */

const compiled = remembered(async () => WebAssembly.compile(await (await fetchOwn("pkg/nilgrad_bg.wasm")).arrayBuffer()));
const NO_WORKER = "The page's scripts could not be downloaded or started. You can try again.";

/**
 * @template {keyof Jobs} Name
 * @param {Name} name
 * @param {Parameters<Jobs[Name]>[0]} given
 * @param {AbortSignal} [signal]
 * @param {Parameters<Jobs[Name]>[1]} [hear] Gets what the job tells while it runs.
 * @returns {Promise<Awaited<ReturnType<Jobs[Name]>>>}
 */
export async function run(name, given, signal, hear) {
  signal?.throwIfAborted();
  /** @type {Promise<never>} */
  const aborted = new Promise((_, reject) => signal?.addEventListener("abort", () => reject(signal.reason)));
  const module = await Promise.race([aborted, compiled()]);
  const worker = new Worker(new URL("worker/index.js", import.meta.url), { type: "module" });
  try {
    return await new Promise((/** @type {(result: never) => void} */ resolve, reject) => {
      aborted.catch(reject);
      worker.onerror = (event) => reject(new Error(event.message ?? NO_WORKER));
      worker.onmessage = ({ data }) => {
        if ("news" in data) hear?.(data.news);
        else if ("error" in data) reject(new Error(data.error));
        else resolve(/** @type {never} */ (data.result));
      };
      worker.postMessage({ module, name, given });
    });
  } finally {
    worker.terminate();
  }
}
