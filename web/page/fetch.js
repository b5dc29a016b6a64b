// Fetches the site's own files. A download that has failed is tried again when it is next needed.

/** @param {string} path From the page's folder. */
export async function fetchOwn(path) {
  try {
    const response = await fetch(new URL(path, import.meta.url));
    if (!response.ok) throw new Error(`the server answered ${response.status}`);
    return await response.blob();
  } catch (cause) {
    const why = cause instanceof TypeError ? "check the connection" : /** @type {Error} */ (cause).message;
    throw new Error(`${path} could not be downloaded: ${why}. You can try again.`, { cause });
  }
}

/**
 * Remembers what `get` gives, and forgets a failure.
 * @template T
 * @param {() => Promise<T>} get
 */
export function remembered(get) {
  /** @type {Promise<T> | undefined} */
  let kept;
  return () =>
    (kept ??= get().catch((error) => {
      kept = undefined;
      throw error;
    }));
}
