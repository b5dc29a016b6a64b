// Plays the sweeps back: which layers each one reaches.

import { counted, find, make } from "./dom.js";

const slider = find("#sweeps input", HTMLInputElement);
const button = find("#sweeps button", HTMLButtonElement);
/** @type {ReturnType<typeof setInterval> | undefined} */
let timer;

export function pause() {
  clearInterval(timer);
  timer = undefined;
  button.textContent = "Play";
}

/** @param {import("./worker/sweeps.js").Sweeps} sweeps */
export function showSweeps({ layers, layers_by_sweep: sweeps, schedule }) {
  const chips = layers.map((name) => make("li", {}, name));
  find("#sweeps ol", HTMLElement).replaceChildren(...chips);
  const last = Math.max(sweeps.length - 1, 0);
  /** @type {Map<string, number>} */
  const firstSweep = new Map();
  sweeps.forEach((names, sweep) => names.forEach((name) => firstSweep.has(name) || firstSweep.set(name, sweep)));

  /** @param {number} sweep */
  function show(sweep) {
    const now = new Set(sweeps[sweep]);
    layers.forEach((name, index) => {
      chips[index].className = now.has(name) ? "now" : (firstSweep.get(name) ?? Infinity) < sweep ? "reached" : "";
    });
    const term = ["G", "BG"][sweep] ?? `B${[...String(sweep)].map((digit) => "⁰¹²³⁴⁵⁶⁷⁸⁹"[+digit]).join("")}G`;
    const deed = schedule === "neumann" ? `forms ${term}, which reaches` : "finishes";
    const text = `Sweep ${sweep} ${deed} ${now.size} of ${counted(layers.length, "weight layer")}.`;
    find("#sweeps p", HTMLElement).textContent = slider.ariaValueText = text;
    slider.valueAsNumber = sweep;
    if (sweep === last) pause();
  }

  function play() {
    button.textContent = "Pause";
    timer = setInterval(() => show(slider.valueAsNumber + 1), Math.min(700, 8000 / sweeps.length));
    show(slider.valueAsNumber === last ? 0 : slider.valueAsNumber);
  }

  pause();
  slider.max = String(last);
  slider.oninput = () => {
    pause();
    show(slider.valueAsNumber);
  };
  button.onclick = () => (timer ? pause() : play());
  show(0);
  if (!matchMedia("(prefers-reduced-motion)").matches) play();
}
