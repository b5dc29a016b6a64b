// Long work with a button, a progress bar and a line of status. Only one runs at a time, so that timings are fair.

import { find, messageOf, say } from "./dom.js";

/** @type {Task | undefined} */
let running;

export class Task {
  #controller = new AbortController();

  /**
   * @param {string} section The selector of the section that has its controls.
   * @param {() => void} start What its button does while it is not running.
   */
  constructor(section, start) {
    this.button = find(`${section} .start`, HTMLButtonElement);
    this.bar = find(`${section} .state progress`, HTMLProgressElement);
    this.line = find(`${section} .state p`, HTMLElement);
    this.label = this.button.textContent;
    this.button.onclick = () => (running === this ? this.stop() : start());
  }

  /** @param {(signal: AbortSignal) => Promise<void>} work */
  async perform(work) {
    running?.stop();
    running = this;
    const { signal } = (this.#controller = new AbortController());
    this.button.textContent = "Stop";
    this.bar.hidden = false;
    this.show("Starting…");
    try {
      await work(signal);
      if (!signal.aborted) this.#end("Done.");
    } catch (error) {
      if (!signal.aborted) this.#end(messageOf(error), "error");
    }
  }

  /** @param {string} text @param {number} [share] How much is done, from 0 to 1. */
  show(text, share) {
    // A screen reader would speak even the same text again.
    if (this.line.textContent !== text) say(this.line, text);
    if (share === undefined) this.bar.removeAttribute("value");
    else this.bar.value = share;
  }

  stop() {
    if (running !== this) return;
    this.#controller.abort();
    this.#end("Stopped.");
  }

  /** @param {string} text @param {"error"} [tone] */
  #end(text, tone) {
    running = undefined;
    this.button.textContent = this.label;
    this.bar.hidden = true;
    say(this.line, text, tone);
  }
}
