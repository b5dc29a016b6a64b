// The picture that is learnt while it is drawn.

import { figure, find, onFiles } from "./dom.js";
import { run } from "./job.js";
import { Task } from "./task.js";

const PLANS = {
  hardware: { side: 256, batch: 16384, steps: 1000 },
  software: { side: 128, batch: 2048, steps: 300 },
};

/** @param {Promise<import("./worker/device.js").Adapter>} adapter */
export function setUpPicture(adapter) {
  const [original, learnt] = ["#original", "#learnt"].map(
    (selector) => /** @type {CanvasRenderingContext2D} */ (find(selector, HTMLCanvasElement).getContext("2d", { willReadFrequently: true })),
  );
  let chosen = fetch("astronaut.jpg").then(async (response) => createImageBitmap(await response.blob()));
  const task = new Task("#picture", () => start());

  /** @param {File} [file] Takes the place of the last picture. */
  const start = (file) =>
    task.perform(async (signal) => {
      if (file) {
        const bitmap = await createImageBitmap(file).catch(() => {
          throw new Error(`${file.name} is not a picture that this browser can read`);
        });
        chosen = Promise.resolve(bitmap);
        find("#credit", HTMLElement).textContent = file.name;
      }
      const plan = (await adapter).is_hardware ? PLANS.hardware : PLANS.software;
      const bitmap = await chosen;
      signal.throwIfAborted();
      for (const { canvas } of [original, learnt]) canvas.width = canvas.height = plan.side;
      await run("learn", { picture: show(bitmap, original), ...plan }, signal, ({ steps, loss, drawn }) => {
        learnt.putImageData(drawn, 0, 0);
        find("#learning", HTMLElement).textContent = `Step ${steps}, loss ${figure(loss)}`;
        task.show("Learning…", steps / plan.steps);
      });
    });

  onFiles("#own-picture", ([file]) => start(file));
  start();
}

/**
 * Draws the middle square of a picture, on white, and gives its pixels.
 * @param {ImageBitmap} bitmap
 * @param {CanvasRenderingContext2D} context
 */
function show(bitmap, context) {
  const side = context.canvas.width;
  const scale = side / Math.min(bitmap.width, bitmap.height);
  const [width, height] = [bitmap.width * scale, bitmap.height * scale];
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, side, side);
  context.drawImage(bitmap, (side - width) / 2, (side - height) / 2, width, height);
  return context.getImageData(0, 0, side, side);
}
