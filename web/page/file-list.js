// Shows the files, each with what it holds or what is wrong with it.

import { find, make, onPress } from "./dom.js";
import { isModel } from "./paths.js";

/** @import { Entry } from "./paths.js" */

/**
 * @param {import("./files.js").Files} files
 * @param {(entry: Entry) => void} remove
 */
export function showFiles(files, remove) {
  const { entries, contents, error, gone } = files;
  const items = entries.map((entry) => {
    const note = contents?.notes.get(entry.path) ?? { about: error ? "Not read" : "Reading…" };
    const lines = [note.error ?? note.about ?? "", ...(note.notices ?? [])].map((line) => make("small", {}, line));
    if (note.error) lines[0].className = "error";
    const button = buttonOf("Remove", () => remove(entry));
    button.ariaLabel = `Remove ${entry.path}`;
    return make("li", {}, make("div", {}, entry.path, ...lines), button);
  });
  if (error) items.push(make("li", {}, make("div", { className: "error" }, error), buttonOf("Try again", () => files.read())));
  if (gone.length) items.push(make("li", {}, `Removed with the last model: ${gone.map(({ path }) => path).join(", ")}.`));
  if (entries.length && !entries.some(isModel)) items.push(make("li", {}, "There is no model yet. Its file's name must end in .onnx."));
  find("#files", HTMLElement).replaceChildren(...items);
}

/** A button that is gone once pressed, and so hands the focus on. @param {string} label @param {() => void} act */
function buttonOf(label, act) {
  const button = make("button", { type: "button" }, label);
  // The second click of a double click would meet the next file's button.
  onPress(button, () => {
    act();
    find("#own-files", HTMLElement).focus();
  });
  return button;
}
