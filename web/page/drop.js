// Hands what is dropped to the part that it is for. A drop anywhere counts, since the browser would otherwise leave
// the page for the file.

import { find } from "./dom.js";
import { entriesOfDrop } from "./folders.js";
import { isModel } from "./paths.js";

/** @import { Entry } from "./paths.js" */

/** @param {Entry} entry */
const isPicture = ({ file }) => file?.type.startsWith("image/");

/**
 * @param {(entry: Entry) => void} takePicture
 * @param {(entries: Entry[]) => void} takeFiles
 */
export function setUpDrop(takePicture, takeFiles) {
  const [picture, files] = ["#picture", "#drop"].map((selector) => find(selector, HTMLElement));
  /** @param {DragEvent} event */
  const zoneOf = ({ target }) => (target instanceof Node && picture.contains(target) ? picture : files);
  /** @param {HTMLElement} [zone] */
  const mark = (zone) => [picture, files].forEach((each) => each.classList.toggle("over", each === zone));

  document.ondragleave = () => mark();
  document.ondragover = (event) => {
    event.preventDefault();
    mark(zoneOf(event));
  };
  document.ondrop = async (event) => {
    event.preventDefault();
    mark();
    const entries = event.dataTransfer ? await entriesOfDrop(event.dataTransfer) : [];
    if (!entries.length) return;
    // Pictures and models each have only one use, wherever they land.
    const isForPicture = entries.every(isPicture) || (zoneOf(event) === picture && !entries.some(isModel));
    if (isForPicture) takePicture(entries.find(isPicture) ?? entries[0]);
    else takeFiles(entries);
    (isForPicture ? picture : files).scrollIntoView({ block: "nearest" });
  };
}
