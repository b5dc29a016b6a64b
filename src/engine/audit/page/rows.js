// Draws rows that are pictures, and fills the section on suspect rows.

// `tint` may change each pixel's red, green and blue.
function showPicture(figure, { values, size: [height, width] }, tint = (colour) => colour) {
  const canvas = Object.assign(element(figure, "canvas"), { width, height }), context = canvas.getContext("2d");
  const image = context.createImageData(width, height);
  for (let at = 0; at < width * height; at++) {
    image.data.set([...tint([0, 1, 2].map((channel) => values[channel % values.length][at]), at), 255], 4 * at);
  }
  context.putImageData(image, 0, 0);
}

function showSuspects(section, { count, caveats, suspects, pictures }) {
  const short = (value) => (value === null ? "not finite" : String(Number(value.toPrecision(3))));
  section.hidden = false;
  section.querySelector("p").textContent = `The first ${suspects.length} of ${count} rows. ${caveats.join(" ")}`;
  suspects.forEach((suspect, at) => {
    const figure = element(section.querySelector("div"), "figure", undefined, pictures[at] ? "pictured" : "");
    if (pictures[at]) showPicture(figure, pictures[at]);
    const said = [suspect.label && `labelled ${suspect.label}`, suspect.answer && `model says ${suspect.answer}`];
    element(figure, "strong", [`row ${suspect.row}`, ...said.filter(Boolean)].join("\n"));
    element(figure, "span", suspect.text);
    const influence = suspect.influence === null ? "" : `, influence ${short(suspect.influence)}`;
    element(figure, "figcaption", `loss ${short(suspect.loss)}, gradient ${short(suspect.gradient_norm)}${influence}`);
  });
}

if (report.rows) showSuspects(byId("rows"), report.rows);
