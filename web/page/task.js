// The page's running job, with its section's buttons, progress bar and line of status. Only one runs at a time, so
// that timings are fair. Whatever ends one early says why.

import { find, messageOf, onPress, say } from "./dom.js";
import { setting } from "./setting.js";

/** @type {{ task: Task, controller: AbortController } | undefined} */
let running;

export class Task {
  #name;
  #start;
  #stop;
  #bar;
  #line;

  /**
   * @param {string} section The selector of the section that has its controls.
   * @param {() => void} start What its button does while it is not running.
   */
  constructor(section, start) {
    this.#name = find(`${section} h2`, HTMLElement).textContent;
    this.#start = find(`${section} .start`, HTMLButtonElement);
    this.#stop = find(`${section} .stop`, HTMLButtonElement);
    this.#bar = find(`${section} .state progress`, HTMLProgressElement);
    this.#line = find(`${section} .state p`, HTMLElement);
    onPress(this.#start, () => running?.task === this || start());
    onPress(this.#stop, () => this.#abort("Stopped at your request."));
  }

  /** @param {(signal: AbortSignal) => Promise<void>} work What it throws is shown. The signal's reason is a sentence. */
  async perform(work) {
    if (running) running.task.#abort(`Stopped, because "${this.#name}" was started: one job runs at a time.`);
    const controller = new AbortController();
    const { signal } = controller;
    running = { task: this, controller };
    this.#showControls(true);
    this.show("Starting…");
    // If nilgrad could not start, this is another try. The work meets the same error, and tells it.
    setting().catch(() => {});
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
    if (this.#line.textContent !== text) say(this.#line, text);
    if (share === undefined) this.#bar.removeAttribute("value");
    else this.#bar.value = share;
  }

  /** Stops the work, or else takes its last words away. @param {string} cause What has made it out of date. */
  outdate(cause) {
    if (running?.task === this) this.#abort(`Stopped, because ${cause}.`);
    else say(this.#line, "");
  }

  /** @param {string} reason */
  #abort(reason) {
    running?.controller.abort(reason);
    this.#end(reason);
  }

  /** @param {string} text @param {"error"} [tone] */
  #end(text, tone) {
    running = undefined;
    if (document.activeElement === this.#stop) this.#start.focus();
    this.#showControls(false);
    say(this.#line, text, tone);
  }

  /** @param {boolean} isRunning */
  #showControls(isRunning) {
    // A button that is truly disabled would lose the focus.
    this.#start.ariaDisabled = String(isRunning);
    this.#stop.hidden = this.#bar.hidden = !isRunning;
  }
}
