// Trains a network on a picture's pixels, and tells what it draws.

import { Model, Trainer } from "../pkg/nilgrad.js";
import { open } from "./device.js";
import { filled } from "./tensors.js";

/**
 * @param {{ picture: ImageData, batch: number, steps: number }} given
 * @param {(news: { steps: number, loss: number | null, drawn: ImageData }) => void} tell
 */
export async function learn({ picture, batch, steps }, tell) {
  const { width, height } = picture;
  const [pixels, side] = [width * height, Math.max(width, height)];
  const places = filled([pixels, 2], (pixel, axis) => ((axis ? Math.floor(pixel / width) : pixel % width) + 0.5) / side);
  const colours = filled([pixels, 3], (pixel, channel) => picture.data[4 * pixel + channel] / 255);
  const trainer = new Trainer(
    await open(),
    Model.field(2, 3, side),
    { loss: "mse", batch },
    { optimizer: "adam", lr: 0.01, betas: [0.9, 0.99], epsilon: 1e-15, cosine_steps: steps, sparse: true },
  );
  await trainer.loadData(places, colours);
  const predictor = await trainer.predictor(pixels);

  for (let step = 0; step < steps; ) {
    // The picture changes most in the first steps, so the frames begin close together.
    const end = Math.min(steps, step + 1 + Math.min(step >> 3, 15));
    while (step < end) await trainer.stepOnSample(batch, step++);
    const { loss } = await trainer.progress();
    const [{ values }] = (await predictor.predict(places)).values();
    const drawn = new ImageData(width, height);
    drawn.data.forEach((_, at) => (drawn.data[at] = at % 4 === 3 ? 255 : 255 * values[3 * (at >> 2) + (at % 4)]));
    tell({ steps: step, loss, drawn });
  }
}
