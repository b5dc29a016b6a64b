// Fills the page from a run's history and its model's scores.

const { history: epochs } = report;
const percent = (share) => (share === null ? "–" : `${(100 * share).toFixed(1)}%`);

function showCurves(figure, title, keys, text) {
  const all = Object.entries(keys).map(([name, key]) => [name, epochs.map((epoch) => epoch[key] ?? null)]);
  const series = all.filter(([, values]) => values.some((value) => value !== null));
  if (series.length) new Plot(figure, "epoch", title).curves(series, (at) => `epoch ${at + 1}`, text);
  else figure.remove();
}

function showConfusion({ set, classes, confusion }) {
  const figure = element(document.querySelector("main"), "figure", undefined, "confusion");
  element(figure, "h2", `Confusion matrix, ${set} data`);
  element(figure, "figcaption", "The shade is the share of the row’s labels.");
  const names = classes.map((own) => own.name), count = names.length;
  const plot = new Plot(figure, "predicted class", "true class", marginFor(names));
  const share = (row, column) => confusion[row][column] / (classes[row].support || 1);
  plot.cells(count, count, (row, column) => confusion[row][column] && `hsl(212 60% ${Math.round(95 - 35 * share(row, column))}%)`);
  if (count <= 12) {
    confusion.forEach((cells, row) => cells.forEach((cell, column) => {
      const [x, y] = [plot.x((column + 0.5) / count), plot.y((row + 0.5) / count) + 4];
      plot.add("text", { x, y, class: "title", "text-anchor": "middle" }, cell);
    }));
  }
  plot.rows(count, names);
  plot.columns(count, names);
  plot.hover(count, count, (row, column) => [`true: ${names[row]}`, `predicted: ${names[column]}`, `${confusion[row][column]}`]);
}

function showClasses({ set, classes }) {
  const section = element(document.body, "section", undefined, "panel");
  element(section, "h2", `Classes, ${set} data`);
  const table = element(element(section, "div"), "table"), head = element(element(table, "thead"), "tr");
  for (const title of ["#", "Class", "Precision", "Recall", "Labels"]) element(head, "th", title);
  for (const own of classes) {
    const row = element(table, "tr");
    for (const cell of [own.class, own.name, percent(own.precision), percent(own.recall), own.support]) element(row, "td", cell);
  }
}

showCurves(byId("loss"), "loss", { training: "loss", validation: "validation_loss", test: "test_loss" }, number);
showCurves(byId("accuracy"), "accuracy", { validation: "validation_accuracy", test: "test_accuracy" }, percent);
showCurves(byId("rate"), "rate", { rate: "learning_rate" }, number);
for (const scores of report.scores.filter(({ classes }) => classes.length)) {
  if (scores.confusion) showConfusion(scores);
  showClasses(scores);
}
