// What every page starts with. Names reach it through `textContent` alone.

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const marginFor = (labels) => Math.min(130, 30 + 7 * Math.max(4, ...labels.map((label) => label.length)));

function element(parent, tag, text, className) {
  const node = parent.appendChild(document.createElement(tag));
  if (text !== undefined) node.textContent = text;
  if (className) node.className = className;
  return node;
}

document.title = `${report.kind} of ${report.model}`;
byId("kind").textContent = report.kind;
byId("model").textContent = report.model;
byId("run").textContent = report.run.join(" · ");
for (const [heading, fact] of report.facts) {
  element(byId("facts"), "dt", heading);
  element(byId("facts"), "dd", fact);
}
