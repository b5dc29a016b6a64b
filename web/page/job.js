// Runs each job in a worker of its own. So the page stays responsive, and ending the worker stops any work at once.

/** @typedef {typeof import("./worker/index.js").JOBS} Jobs */

const compiled = WebAssembly.compileStreaming(fetch(new URL("pkg/nilgrad_bg.wasm", import.meta.url)));

/**
 * @template {keyof Jobs} Name
 * @param {Name} name
 * @param {Parameters<Jobs[Name]>[0]} given
 * @param {AbortSignal} [signal]
 * @param {Parameters<Jobs[Name]>[1]} [hear] Gets what the job tells while it runs.
 * @returns {Promise<Awaited<ReturnType<Jobs[Name]>>>}
 */
export async function run(name, given, signal, hear) {
  const module = await compiled;
  signal?.throwIfAborted();
  const worker = new Worker(new URL("worker/index.js", import.meta.url), { type: "module" });
  try {
    return await new Promise((/** @type {(result: never) => void} */ resolve, reject) => {
      signal?.addEventListener("abort", () => reject(signal.reason));
      worker.onerror = (event) => reject(new Error(event.message ?? "the browser did not start a worker"));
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
