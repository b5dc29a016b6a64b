// The picture that is learnt while it is drawn.

import { figure, find, onFiles } from "./dom.js";
import { run } from "./job.js";
import { Task } from "./task.js";

/** @param {import("./worker/device.js").Adapter} adapter */
export function setUpPicture(adapter) {
  const plan = adapter.is_hardware ? { side: 256, batch: 16384, steps: 1000 } : { side: 128, batch: 2048, steps: 300 };
  const [original, learnt] = ["#original", "#learnt"].map((selector) => {
    const canvas = Object.assign(find(selector, HTMLCanvasElement), { width: plan.side, height: plan.side });
    return /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d", { willReadFrequently: true }));
  });
  const task = new Task("#picture", () => start());

  /** @param {() => Promise<void>} [prepare] */
  const start = (prepare) =>
    task.perform(async (signal) => {
      await prepare?.();
      const picture = original.getImageData(0, 0, plan.side, plan.side);
      await run("learn", { picture, ...plan }, signal, ({ steps, loss, drawn }) => {
        learnt.putImageData(drawn, 0, 0);
        find("#learning", HTMLElement).textContent = `Step ${steps}, loss ${figure(loss)}`;
        task.show("Learning…", steps / plan.steps);
      });
    });

  /** Shows the middle square of a picture, on white. @param {Blob} file */
  async function show(file) {
    const bitmap = await createImageBitmap(file);
    const scale = plan.side / Math.min(bitmap.width, bitmap.height);
    const [width, height] = [bitmap.width * scale, bitmap.height * scale];
    Object.assign(original, { fillStyle: "white", imageSmoothingQuality: "high" });
    original.fillRect(0, 0, plan.side, plan.side);
    original.drawImage(bitmap, (plan.side - width) / 2, (plan.side - height) / 2, width, height);
  }

  onFiles("#own-picture", ([file]) =>
    start(async () => {
      await show(file).catch(() => {
        throw new Error(`${file.name} is not a picture that this browser can read`);
      });
      find("#credit", HTMLElement).textContent = file.name;
    }),
  );
  start(async () => show(await (await fetch("astronaut.jpg")).blob()));
}
