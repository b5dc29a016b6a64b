// A visitor's file, under its path.

/**
 * @typedef {object} Entry
 * @property {string} path Its name, after those of the folders that it was added with.
 * @property {File} [file]
 * @property {string} [error] Why there is no file, as for an empty folder.
 */

/** @param {File} file @returns {Entry} */
export const entryOf = (file) => ({ path: file.webkitRelativePath || file.name, file });

/** With its last slash, or else empty. @param {string} path */
export const folderOf = (path) => path.slice(0, path.lastIndexOf("/") + 1);

/** @param {string} path */
export const nameOf = (path) => path.slice(folderOf(path).length);

/** @param {Entry} entry */
export const isModel = ({ path }) => /\.onnx$/i.test(path);
