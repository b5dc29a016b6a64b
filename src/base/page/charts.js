// Charts as SVG: grids of cells, lines and bars. Each shows values on hover.

const WIDTH = 440, HEIGHT = 310;
const COLOURS = ["var(--first)", "var(--second)", "var(--third)"];

// JSON has null for what is missing or not finite.
function number(value) {
  if (value === null || !Number.isFinite(value)) return "–";
  if (value === 0) return "0";
  return value >= 1e-3 && value < 1e3 ? value.toPrecision(3) : value.toExponential(2).replace("e+", "e");
}

function shortened(name, most) {
  const letters = [...name];
  return letters.length > most ? "…" + letters.slice(1 - most).join("") : name;
}

// In the charts' font, as page.css sets it. An SVG's own text has no width until its frame has a layout.
function widthOf(text) {
  const ruler = document.createElement("canvas").getContext("2d");
  ruler.font = "11.5px system-ui, sans-serif";
  return ruler.measureText(text).width;
}

function shape(parent, tag, attributes, text) {
  const node = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (text !== undefined) node.textContent = text;
  return node;
}

// The multiples of 1, 2 or 5 times a power of ten from `low` to `high`: about `most` of them at most.
function ticks(low, high, most) {
  const least = Math.max((high - low) / most, 1), unit = 10 ** Math.floor(Math.log10(least));
  const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= least);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, at) => (first + at) * step);
}

// A plot area with titled axes. Places within it run from 0 to 1, rightwards and downwards.
class Plot {
  constructor(figure, xTitle, yTitle, left = 62) {
    this.svg = shape(figure, "svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img" });
    this.svg.setAttribute("aria-label", `${yTitle} by ${xTitle}`);
    Object.assign(this, { left, top: 26, width: WIDTH - left - 14, height: HEIGHT - 68, legendEnd: left });
    const title = { class: "title", "text-anchor": "middle" };
    this.add("text", { ...title, x: this.x(0.5), y: HEIGHT - 6 }, xTitle);
    this.add("text", { ...title, transform: `translate(11 ${this.y(0.5)}) rotate(-90)` }, yTitle);
  }

  x(place) { return +(this.left + place * this.width).toFixed(2); }
  y(place) { return +(this.top + place * this.height).toFixed(2); }
  add(tag, attributes, text) { return shape(this.svg, tag, attributes, text); }
  xLabel(place, text) { this.add("text", { x: this.x(place), y: this.y(1) + 16, "text-anchor": "middle" }, text); }
  yLabel(place, text) { this.add("text", { x: this.left - 6, y: this.y(place) + 4, "text-anchor": "end" }, text); }

  rule(place, attributes = { class: "grid" }) {
    this.add("line", { x1: this.x(0), x2: this.x(1), y1: this.y(place), y2: this.y(place), ...attributes });
  }

  // Labels `count` equal bands: all by name if `names` has few, and else some by number.
  bands(label, count, names, few, letters) {
    const named = names && count <= few;
    for (const at of ticks(0, count - 1, named ? count : 8)) {
      label.call(this, (at + 0.5) / count, named ? shortened(names[at], letters(count)) : at);
    }
  }
  columns(count, names) { this.bands(this.xLabel, count, names, 6, (all) => Math.floor(this.width / all / 7)); }
  rows(count, names) { this.bands(this.yLabel, count, names, 16, () => Math.floor((this.left - 22) / 7)); }

  legend(colour, text) {
    this.add("rect", { x: this.legendEnd, y: 6, width: 11, height: 11, rx: 2, fill: colour });
    this.add("text", { x: this.legendEnd + 15, y: 16 }, text);
    this.legendEnd += 26 + widthOf(text);
  }

  // Frames the plot, and shows the lines of `describe(row, column)` for the cell under the pointer.
  hover(rows, columns, describe) {
    const mark = this.add("rect", { class: "mark", width: this.width / columns, height: this.height / rows, display: "none" });
    const frame = this.add("rect", { class: "frame", x: this.left, y: this.top, width: this.width, height: this.height });
    const tip = document.getElementById("tip");
    frame.addEventListener("pointermove", ({ clientX, clientY }) => {
      const box = frame.getBoundingClientRect();
      const band = (share, count) => Math.max(0, Math.min(count - 1, Math.floor(share * count)));
      const row = band((clientY - box.top) / box.height, rows);
      const column = band((clientX - box.left) / box.width, columns);
      mark.setAttribute("x", this.x(column / columns));
      mark.setAttribute("y", this.y(row / rows));
      mark.removeAttribute("display");
      tip.textContent = describe(row, column).join("\n");
      tip.hidden = false;
      tip.style.left = "0";
      tip.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
      tip.style.top = `${clientY + (clientY > innerHeight / 2 ? -14 - tip.offsetHeight : 14)}px`;
    });
    frame.addEventListener("pointerleave", () => {
      mark.setAttribute("display", "none");
      tip.hidden = true;
    });
  }

  // Fills each cell with `colour(row, column)`, if that gives one. Cells of one colour share a path.
  cells(rows, columns, colour) {
    const paths = new Map(), gap = Math.max(rows, columns) <= 32 ? 0.04 : 0;
    for (let row = 0; row < rows; row++) {
      for (let column = 0; column < columns; column++) {
        const fill = colour(row, column), first = column;
        if (!fill) continue;
        while (!gap && column + 1 < columns && colour(row, column + 1) === fill) column++;
        const [left, right] = [first + gap, column + 1 - gap].map((at) => this.x(at / columns));
        const [top, bottom] = [row + gap, row + 1 - gap].map((at) => this.y(at / rows));
        paths.set(fill, `${paths.get(fill) ?? ""}M${left} ${top}H${right}V${bottom}H${left}z`);
      }
    }
    for (const [fill, d] of paths) this.add("path", { d, fill, "shape-rendering": "crispEdges" });
  }

  // Draws lines of [name, values] on a logarithmic axis, with exact zeros apart at the bottom.
  // What lies under `floor` is drawn on it. Returns the place of a value.
  lines(series, heading, floor = 0) {
    const all = series.flatMap(([, values]) => values), count = series[0][1].length;
    const power = (value) => Math.log10(Math.max(value, floor));
    const powers = all.filter((value) => value > 0).map(power);
    const high = powers.length ? Math.ceil(Math.max(...powers)) : 0;
    const low = Math.min(Math.floor(Math.min(...powers)), high - 1), bottom = all.includes(0) ? 0.87 : 0.97;
    const place = (exponent) => 0.03 + ((high - exponent) / (high - low)) * (bottom - 0.03);
    const placeOf = (value) => (value === 0 ? 0.97 : place(power(value)));
    for (const exponent of ticks(low, high, 7)) {
      this.rule(place(exponent));
      const cut = floor && exponent === power(floor) ? "≤" : "";
      this.yLabel(place(exponent), cut + (Math.abs(exponent) < 4 ? Number(`1e${exponent}`) : `1e${exponent}`));
    }
    if (all.includes(0)) this.yLabel(0.97, "0");
    series.forEach(([name, values], at) => {
      let d = "";
      values.forEach((value, k) => {
        if (value === null) return;
        const [cx, cy] = [this.x((k + 0.5) / count), this.y(placeOf(value))];
        // No line crosses the break between the logarithmic axis and 0.
        const joined = (other) => other !== null && other !== undefined && (other === 0) === (value === 0);
        d += `${joined(values[k - 1]) ? "L" : "M"}${cx} ${cy}`;
        if (count <= 40 || !(joined(values[k - 1]) || joined(values[k + 1]))) {
          this.add("circle", { cx, cy, r: 3.5 - at, fill: COLOURS[at] });
        }
      });
      this.add("path", { d, fill: "none", stroke: COLOURS[at], "stroke-width": 2 - at / 2, "stroke-linejoin": "round" });
      this.legend(COLOURS[at], name);
    });
    this.hover(1, count, (_, k) => [heading(k), ...series.map(([name, values]) => `${name}: ${number(values[k])}`)]);
    return (value) => (power(value) >= low && power(value) <= high ? placeOf(value) : null);
  }

  // Draws lines of [name, values] on a linear axis, labelled by `text(value)`.
  curves(series, heading, text) {
    const all = series.flatMap(([, values]) => values).filter((value) => value !== null), count = series[0][1].length;
    const high = Math.max(...all), low = Math.min(...all), span = high - low || 1;
    for (const share of [0, 0.25, 0.5, 0.75, 1]) {
      this.rule(0.03 + 0.94 * share);
      this.yLabel(0.03 + 0.94 * share, text(high - share * span));
    }
    for (const at of ticks(1, count, 8)) this.xLabel((at - 0.5) / count, at);
    series.forEach(([name, values], at) => {
      const place = (value, k) => [this.x((k + 0.5) / count), this.y(0.03 + (0.94 * (high - value)) / span)];
      const points = values.flatMap((value, k) => (value === null ? [] : [place(value, k)]));
      this.add("polyline", { points: points.join(" "), fill: "none", stroke: COLOURS[at], "stroke-width": 2 });
      if (count <= 40) for (const [cx, cy] of points) this.add("circle", { cx, cy, r: 2.5, fill: COLOURS[at] });
      this.legend(COLOURS[at], name);
    });
    this.hover(1, count, (_, k) => [heading(k), ...series.map(([name, values]) => `${name}: ${text(values[k])}`)]);
  }

  // Draws a row of bars for each name, one bar from each of `series`.
  bars(names, series) {
    const peak = Math.max(...series.flatMap(([, values]) => values)) || 1;
    for (const share of [0, 0.5, 1]) this.xLabel(0.9 * share, number(peak * share));
    series.forEach(([name, values], at) => {
      values.forEach((value, row) => {
        const y = this.y((row + 0.12 + 0.38 * at) / names.length), height = (0.36 * this.height) / names.length;
        this.add("rect", { x: this.x(0), y, width: (0.9 * this.width * value) / peak, height, fill: COLOURS[at] });
      });
      this.legend(COLOURS[at], name);
    });
    this.rows(names.length, names);
    this.hover(names.length, 1, (row) => [names[row], ...series.map(([name, values]) => `${name}: ${number(values[row])}`)]);
  }
}
