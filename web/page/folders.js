// Turns what is dropped or chosen, folders too, into entries.

import { entryOf } from "./paths.js";

/** @import { Entry } from "./paths.js" */

/** Every file is read, so a folder with more is refused. */
const MOST_FILES = 1000;

/** @param {string} path */
const tooMany = (path) => [{ path, error: `This folder has more than ${MOST_FILES} files. Add those that you need.` }];

/** Such as `.git` and `.DS_Store`. @param {string} name */
const isHidden = (name) => name.startsWith(".");

/** @param {File[]} files Those of a chosen folder. @returns {Entry[]} */
export function entriesOfFolder(files) {
  const all = files.map(entryOf);
  const entries = all.filter(({ path }) => !path.split("/").slice(1).some(isHidden));
  if (entries.length > MOST_FILES) return tooMany(all[0].path.split("/")[0]);
  return entries.sort((a, b) => a.path.localeCompare(b.path));
}

/** @param {DataTransfer} transfer @returns {Promise<Entry[]>} */
export async function entriesOfDrop(transfer) {
  // The items can be read only during the event.
  const items = [...transfer.items].map((item) => {
    const [found, file] = [item.webkitGetAsEntry(), item.getAsFile()];
    if (found?.isDirectory) return entriesIn(/** @type {FileSystemDirectoryEntry} */ (found));
    return file ? [entryOf(file)] : [];
  });
  return (await Promise.all(items)).flat();
}

/** @param {FileSystemDirectoryEntry} root @returns {Promise<Entry[]>} */
async function entriesIn(root) {
  /** @type {Entry[]} */
  const entries = [];
  /** @type {FileSystemEntry[]} */
  const queue = [root];
  for (const found of queue) {
    const path = found.fullPath.slice(1);
    try {
      if (found.isDirectory) queue.push(...(await childrenOf(/** @type {FileSystemDirectoryEntry} */ (found))));
      else entries.push({ path, file: await fileOf(/** @type {FileSystemFileEntry} */ (found)) });
    } catch {
      entries.push({ path, error: "The browser cannot open this." });
    }
    if (entries.length > MOST_FILES) return tooMany(root.name);
  }
  if (!entries.length) return [{ path: root.name, error: "This folder has no files." }];
  return entries.sort((a, b) => a.path.localeCompare(b.path));
}

/** @param {FileSystemFileEntry} found @returns {Promise<File>} */
const fileOf = (found) => new Promise((resolve, reject) => found.file(resolve, reject));

/** @param {FileSystemDirectoryEntry} folder */
async function childrenOf(folder) {
  const reader = folder.createReader();
  const children = [];
  for (;;) {
    /** @type {FileSystemEntry[]} */
    const some = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!some.length) return children;
    children.push(...some.filter(({ name }) => !isHidden(name)));
  }
}
