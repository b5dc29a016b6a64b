"""Hovers over each chart of `audit` and `train` in headless Chromium, and fails on a console message."""

import html
import json
import math
import re
import subprocess

import numpy as np
import pytest
from chromium import browser

from command import ROOT

CHARTS = ["blocks", "paths", "depth", "truncation", "terms", "inputs"]
MARKUP = "</script><img src=x onerror=console.error(1)><!--"
LAST_WORDS = "the probe has finished"

# Runs after the page's own script. Its one message shows that the console is being heard.
PROBE = f"""<script>
const seen = {{ tips: {{}}, text: document.body.innerText, images: document.images.length }};
for (const frame of document.querySelectorAll(".frame")) {{
  const {{ left, top }} = frame.getBoundingClientRect();
  frame.dispatchEvent(new PointerEvent("pointermove", {{ clientX: left + 1, clientY: top + 1 }}));
  seen.tips[frame.closest("figure").id || "confusion"] = document.getElementById("tip").textContent;
}}
seen.rows = document.querySelectorAll("tbody tr").length;
seen.canvases = document.querySelectorAll("canvas").length;
seen.tokens = document.querySelectorAll(".tokens span").length;
const charts = [...document.querySelectorAll("svg")];
seen.broken = charts.some((svg) => /NaN|Infinity|undefined/.test(svg.outerHTML));
document.title = JSON.stringify(seen);
console.log("{LAST_WORDS}");
</script>"""


def load(folder):
    """What the probe saw in report.html."""
    page = folder / "report.html"
    page.write_text(page.read_text("utf-8").replace("</body>", f"{PROBE}</body>"), "utf-8")
    launch = [*browser(folder), "--disable-gpu", "--enable-logging=stderr", "--dump-dom", page.as_uri()]
    done = subprocess.run(launch, capture_output=True, encoding="utf-8", timeout=300, check=False)
    console = [line for line in done.stderr.splitlines() if ":CONSOLE" in line]
    assert len(console) == 1 and LAST_WORDS in console[0], console or done.stderr
    return json.loads(html.unescape(re.findall("<title>(.*?)</title>", done.stdout)[0]))


@pytest.mark.parametrize(
    ("model", "scale", "charts"),
    [
        ("mlp:8,8", 1.0, CHARTS),
        ("residual:width=4,depth=198", 1.0, CHARTS),
        # The loss overflows, so most figures are missing.
        ("mlp:8", 3e38, CHARTS[:-1]),
    ],
)
def test_an_audit(command, model, scale, charts):
    rows = (f"{scale * math.sin(row)},{math.cos(3 * row)},{row % 3}\n" for row in range(16))
    (command.folder / "table.csv").write_text(f"{MARKUP},b,y\n{''.join(rows)}")
    data = "--input table.csv --target-column y --loss mse"
    audit = command.run(f"audit {model} {data} --html report.html", "cpu")
    seen = load(command.folder)
    assert sorted(seen["tips"]) == sorted(charts)
    assert all(seen["tips"].values()) and not seen["broken"]
    assert seen["rows"] == len(audit["layers"])
    for finding in audit["findings"]:
        assert finding["message"] in seen["text"]
    if "inputs" in charts:
        assert MARKUP in seen["text"] and seen["images"] == 0
        shown = float(re.findall(r"‖X\*‖: (\S+)", seen["tips"]["depth"])[0])
        assert shown == pytest.approx(audit["layers"][0]["gradient_norm"], rel=0.01)


def test_a_training_run(command):
    rows = (f"{row % 2},{[MARKUP, 'b'][row % 2]}\n" for row in range(16))
    (command.folder / "table.csv").write_text("a,y\n" + "".join(rows))
    data = "--input table.csv --target-column y --loss cross-entropy"
    command.run(f"train mlp:4 {data} --validation 0.25 --epochs 5 --out m.onnx --html report.html", "cpu")
    seen = load(command.folder)
    assert list(seen["tips"]) == ["loss", "accuracy", "rate", "confusion"]
    assert all(seen["tips"].values()) and not seen["broken"]
    assert MARKUP in seen["text"] and seen["images"] == 0


def test_the_attributions_of_images(command):
    np.save(command.folder / "x.npy", np.random.default_rng(0).normal(size=(3, 6, 6)))
    np.save(command.folder / "y.npy", np.arange(3))
    command.run("audit cnn:4 --input x.npy --target y.npy --loss cross-entropy --html report.html", "cpu")
    assert load(command.folder)["canvases"] == 6


def test_the_attributions_of_tokens(command):
    bert = ROOT / "tests/fixtures/models/bert"
    data = ["--input", bert / "inputs.safetensors", "--output-grad", bert / "output-grads.safetensors"]
    command.call("audit", bert / "model.onnx", *data, "--html", "report.html", "--device", "cpu")
    assert load(command.folder)["tokens"] == 5 * 11
