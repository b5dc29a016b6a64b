// Small helpers for the document. Text from a file reaches it only as text nodes.

/**
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} type
 */
export function find(selector, type) {
  const found = document.querySelector(selector);
  if (!(found instanceof type)) throw new TypeError(`the page has no ${selector}`);
  return found;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/**
 * @param {HTMLElement} element
 * @param {string} text
 * @param {"" | "error" | "passed"} tone
 */
export function say(element, text, tone = "") {
  element.textContent = text;
  element.className = tone;
}

/**
 * Calls `take` with the files chosen in an input, also when they are the same as last time.
 * @param {string} selector
 * @param {(files: File[]) => void} take
 */
export function onFiles(selector, take) {
  const input = find(selector, HTMLInputElement);
  input.onchange = () => {
    const files = [...(input.files ?? [])];
    input.value = "";
    if (files.length) take(files);
  };
}

/**
 * Calls `act` when a button is pressed. A double click counts once.
 * @param {HTMLElement} button
 * @param {() => void} act
 */
export function onPress(button, act) {
  button.onclick = ({ detail }) => detail > 1 || act();
}

/**
 * @param {string} name
 * @param {BlobPart} content
 */
export function download(name, content) {
  const href = URL.createObjectURL(new Blob([content]));
  make("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** @param {number} count @param {string} noun */
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** @param {number | null} value `null` is what the library gives for one that is not finite. */
export function figure(value) {
  if (value === null) return "not finite";
  if (value !== 0 && Math.abs(value) < 1e-3) return value.toExponential(1);
  return value.toLocaleString("en", { maximumSignificantDigits: 3 });
}
