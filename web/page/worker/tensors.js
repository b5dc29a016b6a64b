// Makes tensors.

/**
 * @param {number[]} shape
 * @param {(row: number, place: number) => number} value
 */
export function filled(shape, value) {
  const width = shape.slice(1).reduce((size, length) => size * length, 1);
  const values = new Float32Array(shape[0] * width).map((_, at) => value(Math.floor(at / width), at % width));
  return { shape, values };
}
