// From a picture's file to the pixels that are learnt.

/** @typedef {{ name: string, level: number }} Ground What shows through a transparent picture. */
/** @typedef {{ image: HTMLImageElement, width: number, height: number, ground?: Ground }} Picture */

/** @type {Ground[]} */
const GROUNDS = [
  { name: "white", level: 255 },
  { name: "black", level: 0 },
  { name: "grey", level: 128 },
];

/**
 * @param {Blob | undefined} file
 * @param {string} name
 * @returns {Promise<Picture>}
 */
export async function decode(file, name) {
  // An image element reads SVG too, which `createImageBitmap` does not.
  const image = new Image();
  let data;
  try {
    image.src = URL.createObjectURL(new Blob([(await file?.arrayBuffer()) ?? ""], { type: file?.type }));
    await image.decode();
    ({ data } = drawn(image, 256, 256));
  } catch {
    throw new Error(`${name} is not a picture that this browser can read.`);
  } finally {
    URL.revokeObjectURL(image.src);
  }
  const opacities = data.filter((_, at) => at % 4 === 3);
  if (!opacities.some(Boolean)) throw new Error(`${name} is wholly transparent, so there is nothing to learn.`);
  const ground = opacities.every((opacity) => opacity === 255) ? undefined : groundFor(data);
  // An SVG need not have a size.
  return { image, width: image.naturalWidth || 150, height: image.naturalHeight || 150, ground };
}

/**
 * The whole picture in its own proportions, with about `side` × `side` pixels.
 * @param {Picture} picture
 * @param {number} side
 */
export function pixelsOf({ image, width, height, ground }, side) {
  const scale = Math.min(side / Math.sqrt(width * height), (4 * side) / Math.max(width, height));
  const [across, down] = [width, height].map((length) => Math.max(1, Math.round(length * scale)));
  return drawn(image, across, down, ground ?? GROUNDS[0]);
}

/** The ground against which the least of a picture is lost. @param {Uint8ClampedArray} data */
function groundFor(data) {
  const lost = GROUNDS.map(({ level }) => {
    let sum = 0;
    for (let at = 0; at < data.length; at += 4) {
      if (data.subarray(at, at + 3).every((channel) => Math.abs(channel - level) < 64)) sum += data[at + 3];
    }
    return sum;
  });
  return GROUNDS[lost.indexOf(Math.min(...lost))];
}

/** @param {HTMLImageElement} image @param {number} width @param {number} height @param {Ground} [ground] */
function drawn(image, width, height, ground) {
  const canvas = new OffscreenCanvas(width, height);
  const context = /** @type {OffscreenCanvasRenderingContext2D} */ (canvas.getContext("2d", { willReadFrequently: true }));
  if (ground) {
    context.fillStyle = `rgb(${ground.level} ${ground.level} ${ground.level})`;
    context.fillRect(0, 0, width, height);
  }
  context.imageSmoothingQuality = "high";
  context.drawImage(image, 0, 0, width, height);
  return context.getImageData(0, 0, width, height);
}
