// Fills the page from the audit's figures.

const audit = report;
const { layers } = audit;
const names = layers.map((layer) => layer.name);
const termCount = audit.term_norms.length;
const layerTitle = (at) => `${names[at]} (layer ${at})`;
const layerMargin = layers.length <= 16 ? marginFor(names) : 52;

function parameterNorm({ parameters }) {
  const norms = parameters.map((parameter) => parameter.gradient_norm);
  return norms.length && !norms.includes(null) ? Math.hypot(...norms) : null;
}

function showFindings() {
  for (const { message, remedy } of audit.findings) {
    const card = element(byId("findings"), "article");
    element(card, "h2", message);
    element(card, "p", remedy, "remedy");
  }
  if (!audit.findings.length) {
    const card = element(byId("findings"), "article", undefined, "none");
    element(card, "h2", "No findings");
    element(card, "p", "The gradient is finite, neither vanishes nor explodes, and no layer is dead.", "remedy");
  }
}

function showBlocks(figure) {
  const plot = new Plot(figure, "from layer", "to layer", layerMargin), count = layers.length;
  const blocks = layers.map((layer) => new Set(layer.blocks)), diagonal = "#e6eaf0";
  plot.cells(count, count, (i, j) => (blocks[i].has(j) ? COLOURS[0] : i === j && count <= 32 && diagonal));
  plot.rows(count, names);
  plot.columns(count, names);
  plot.legend(COLOURS[0], "non-zero block");
  plot.hover(count, count, (i, j) => [
    `from ${layerTitle(j)}`, `to ${layerTitle(i)}`, blocks[i].has(j) ? "non-zero" : "zero",
  ]);
}

function showPaths(figure) {
  const plot = new Plot(figure, "weight layers crossed", "layer", layerMargin), count = termCount - 1;
  const DECADES = 6;
  const shade = (share) => {
    const faint = Math.round(4 * Math.min(DECADES, -Math.log10(share))) / (4 * DECADES);
    return `hsl(${225 - 60 * faint} ${65 - 25 * faint}% ${22 + 71 * faint ** 0.8}%)`;
  };
  const peaks = layers.map((layer) => Math.max(...layer.term_norms));
  plot.cells(layers.length, count, (at, k) => {
    const norm = layers[at].term_norms[k];
    return norm > 0 && shade(norm / peaks[at]);
  });
  plot.rows(layers.length, names);
  plot.columns(count);
  for (const [share, text] of [[1, "1"], [0.1, "0.1"], [0.01, "0.01"], [1e-4, "1e-4"], [1e-6, "≤1e-6"]]) {
    plot.legend(shade(share), text);
  }
  plot.hover(layers.length, count, (at, k) => [
    layerTitle(at), `layers crossed: ${k}`, `norm: ${number(layers[at].term_norms[k])}`,
  ]);
}

function showDepth(figure) {
  const plot = new Plot(figure, "layer", "norm");
  plot.columns(layers.length, names);
  const gradients = layers.map((layer) => layer.gradient_norm);
  plot.lines([["‖X*‖", gradients], ["parameters’ gradient", layers.map(parameterNorm)]], layerTitle);
}

function showTruncation(figure) {
  const plot = new Plot(figure, "terms kept, K", "relative error");
  plot.columns(termCount);
  const placeOf = plot.lines([["‖∇ − ∇K‖ / ‖∇‖", audit.truncation_errors]], (k) => `K = ${k}`, 1e-6);
  for (const percent of [10, 1]) {
    const place = placeOf(percent / 100), inert = { "pointer-events": "none" };
    if (place === null) continue;
    plot.rule(place, { ...inert, stroke: COLOURS[1], "stroke-dasharray": "4 3" });
    plot.add("text", { ...inert, x: plot.x(1) - 4, y: plot.y(place) - 4, "text-anchor": "end" }, `${percent}%`);
  }
}

function showTerms(figure) {
  const plot = new Plot(figure, "weight layers crossed, k", "norm");
  plot.columns(termCount);
  plot.lines([["‖BᵏG‖", audit.term_norms], ["at the input", audit.path_norms]], (k) => `k = ${k}`);
}

function showInputs(figure) {
  const column = (key) => audit.inputs.map((input) => input[key]);
  new Plot(figure, "mean magnitude", "input", marginFor(column("name"))).bars(column("name"), [
    ["integrated gradients", column("integrated")], ["gradient × input", column("product")],
  ]);
}

// The colour and the strength for a share from −1 to 1.
const heat = (share) => [...(share > 0 ? [235, 110, 0] : [20, 100, 230]), Math.min(1, Math.abs(share))];

function showImage(figure, example) {
  showPicture(figure, example);
  showPicture(figure, example, (colour, at) => {
    const grey = 64 + (colour[0] + colour[1] + colour[2]) / 6, hot = heat(example.heats[at] / 100);
    return colour.map((_, channel) => grey + hot[3] * (hot[channel] - grey));
  });
}

function showTokens(figure, { tokens, heats }) {
  figure.className = "tokens";
  tokens.forEach((token, at) => {
    const chip = element(figure, "span", token), [red, green, blue, strength] = heat(heats[at] / 100);
    chip.style.background = `rgb(${red} ${green} ${blue} / ${0.8 * strength})`;
    chip.title = `position ${at}: ${heats[at]}% of the row’s largest`;
  });
}

function showExamples(section) {
  section.hidden = !audit.examples.length;
  audit.examples.forEach((example, row) => {
    const figure = element(section.querySelector("div"), "figure");
    element(figure, "figcaption", `row ${row}`);
    if (example.tokens) showTokens(figure, example);
    else showImage(figure, example);
  });
}

function showTable(table) {
  const percent = (share) => (share === null ? "–" : `${Math.round(100 * share)}%`);
  const columns = [
    ["#", (_, at) => at],
    ["Layer", (layer) => layer.name],
    ["‖X*‖", (layer) => number(layer.gradient_norm)],
    ["Parameters’ gradient", (layer) => number(parameterNorm(layer))],
    ["Sensitivity", (layer) => number(layer.sensitivity)],
    ["Rank", (_, at) => audit.critical_layers.indexOf(at) + 1 || "–"],
    ["σ max", (layer) => number(layer.largest_singular_value)],
    ["σ min", (layer) => number(layer.smallest_singular_value)],
    ["From orthogonal", (layer) => number(layer.distance_from_orthogonal)],
    ["F-symmetry defect", (layer) => number(layer.f_symmetry_defect)],
    ["Dead", (layer) => percent(layer.dead_share)],
    ["Saturated", (layer) => percent(layer.saturated_share)],
  ];
  const head = element(element(table, "thead"), "tr"), body = element(table, "tbody");
  for (const [title] of columns) element(head, "th", title);
  layers.forEach((layer, at) => {
    const row = element(body, "tr");
    for (const [, cell] of columns) element(row, "td", cell(layer, at));
  });
}

showFindings();
for (const [id, show] of Object.entries({ blocks: showBlocks, paths: showPaths, depth: showDepth })) {
  if (layers.length) show(byId(id));
  else element(byId(id), "p", "The model has no weight layer.");
}
showTruncation(byId("truncation"));
showTerms(byId("terms"));
if (audit.inputs.length) showInputs(byId("inputs"));
else element(byId("inputs"), "p", "Not measured, since the network’s values are not finite.");
showExamples(byId("examples"));
showTable(document.querySelector("table"));
