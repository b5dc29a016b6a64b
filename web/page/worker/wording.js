// The library's messages speak of the command's flags and of the manual. The page has neither, so this rewords them.

/** @import { Summary } from "../pkg/nilgrad.js" */

/** @type {[RegExp, string][]} */
const REWORDINGS = [
  [/^tensor ".*": it lies in the side file (".*"), so load .*/s, "The model's side file $1 is missing. Add it."],
  [/; if it is UTF-16, give --encoding [^;]*/, "; if it is a table, save it as UTF-8"],
  [/; (see --encoding|--encoding chooses another)/, "; save it as UTF-8"],
  [/, or be set with --dim/, ""],
  [/the operators of docs\/models\.md/g, "other operators"],
  [/quantising the frozen weights, or training fewer, would help/, "only a smaller model would fit"],
];

/** What to do with files that are often taken for a model or for data, by their names. @type {[RegExp, string][]} */
const FOREIGN = [
  [
    /\.(pt|pth|ckpt)$|(^|\/)pytorch_model[^/]*\.bin$/i,
    "The page does not read PyTorch's own files. Export a model with torch.onnx.export, and save an array with numpy.save.",
  ],
  [/\.(pkl|pickle|joblib)$/i, "The page does not read Python's pickles. Export a model to ONNX, and save an array with numpy.save."],
  [/\.(h5|keras|pb|tflite|gguf)$/i, "The page does not read this format. Export a model to ONNX, and save an array as .npy."],
  [/\.(png|jpe?g|gif|webp|avif|bmp|svg)$/i, "This part takes no pictures. Save their pixels as an array, in a .npy file."],
];

/** @param {string} message */
export const reworded = (message) => REWORDINGS.reduce((text, [old, anew]) => text.replace(old, anew), message);

/** For a file that could not be read as data. @param {string} path */
export const adviceOn = (path) => FOREIGN.find(([names]) => names.test(path))?.[1];

/** @param {string} html The audit's page. */
export const withoutFlags = (html) => html.replace("with <code>--terms K</code>", "if only the first K terms are kept");

/**
 * The shape that an input takes. Most models that are saved with one batch size take any other.
 * @param {Summary["inputs"][number]} input
 * @param {Summary} summary
 */
export const shapeOf = ({ declared_shape, has_rows }, { fixed_batch }) =>
  has_rows && fixed_batch === null ? declared_shape.replace(/^\[\d+(?=[,\]])/, "[batch") : declared_shape;

/**
 * Where an input has a wrong shape, the library takes its first length for the batch's. Any other would do as well.
 * @param {string} message
 * @param {Summary} summary
 */
export function withOpenBatch(message, { inputs, fixed_batch }) {
  const misfit = /^(the input(?: "(.*)")? has shape \[(\d+)\b[^\]]*\], but \[)\3\b/;
  return message.replace(misfit, (whole, start, name = inputs[0].name) =>
    fixed_batch === null && inputs.some((input) => input.name === name && input.has_rows) ? `${start}batch` : whole,
  );
}
