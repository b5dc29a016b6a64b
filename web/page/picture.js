// The picture that is learnt while it is drawn.

import { figure, find, messageOf, onFiles } from "./dom.js";
import { fetchOwn } from "./fetch.js";
import { run } from "./job.js";
import { entryOf } from "./paths.js";
import { decode, pixelsOf } from "./pixels.js";
import { setting } from "./setting.js";
import { Task } from "./task.js";

/** @typedef {import("./pixels.js").Picture & { credit: string }} Credited */

const PLANS = {
  hardware: { side: 256, batch: 16384, steps: 1000 },
  software: { side: 128, batch: 2048, steps: 300 },
};

/** @returns {Promise<Credited>} */
async function photograph() {
  const picture = await decode(await fetchOwn("astronaut.jpg"), "astronaut.jpg");
  return { ...picture, credit: "Photograph by NASA, in the public domain" };
}

/** Starts on the photograph. Gives the function that takes a picture of the visitor's. */
export function setUpPicture() {
  /** @type {Credited | undefined} */
  let own;
  let choices = 0;
  // A refusal has a line of its own, since the work goes on.
  const refusal = find("#refusal", HTMLElement);
  const task = new Task("#picture", start);

  function start() {
    refusal.textContent = "";
    task.perform(async (signal) => {
      const [picture, { adapter }] = await Promise.all([own ?? photograph(), setting()]);
      signal.throwIfAborted();
      const { side, batch, steps } = adapter.is_hardware ? PLANS.hardware : PLANS.software;
      const pixels = pixelsOf(picture, side);
      show("#original", pixels, captionOf(picture, pixels));
      show("#learnt", new ImageData(pixels.width, pixels.height), "The network's picture");
      await run("learn", { picture: pixels, batch, steps }, signal, (news) => {
        show("#learnt", news.drawn, `Step ${news.steps}, loss ${figure(news.loss)}`);
        task.show("Learning…", news.steps / steps);
      });
    });
  }

  /** Nothing is stopped or replaced until the file has proved to be a picture. @param {import("./paths.js").Entry} entry */
  async function take({ path, file }) {
    const choice = ++choices;
    try {
      const picture = await decode(file, path);
      if (choice !== choices) return;
      own = { ...picture, credit: path };
      start();
    } catch (error) {
      if (choice === choices) refusal.textContent = messageOf(error);
    }
  }

  onFiles("#own-picture", ([file]) => take(entryOf(file)));
  start();
  return take;
}

/** @param {Credited} picture @param {ImageData} pixels */
function captionOf({ credit, ground }, { width, height }) {
  return `${credit}. Learnt at ${width} × ${height} pixels${ground ? `, on ${ground.name} where it is transparent` : ""}.`;
}

/** A canvas and its caption change only together. @param {string} selector @param {ImageData} pixels @param {string} caption */
function show(selector, pixels, caption) {
  const canvas = Object.assign(find(selector, HTMLCanvasElement), { width: pixels.width, height: pixels.height });
  canvas.getContext("2d", { willReadFrequently: true })?.putImageData(pixels, 0, 0);
  find(`${selector} + figcaption`, HTMLElement).textContent = caption;
}
