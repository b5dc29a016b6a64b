"""Hovers over each chart of `audit` and `train` in headless Chromium, and fails on a console message.

    python scripts/check_report.py target/debug/nilgrad

Needs numpy, and `chromium`, `chromium-browser` or `google-chrome` on the path. Without one, it fails.
"""

import html
import json
import math
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

BROWSERS = ["chromium", "chromium-browser", "google-chrome"]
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


def expect(holds: bool, message: str) -> None:
    if not holds:
        sys.exit(f"check_report: {message}")


def browser(folder: Path) -> list[str]:
    """The command for a headless browser that reaches this machine alone, and keeps its files in `folder`."""
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None:
        sys.exit(f"none of {', '.join(BROWSERS)} is installed")
    return [
        program,
        "--headless",
        # The sandbox does not start as root, which CI often is.
        "--no-sandbox",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        f"--user-data-dir={folder / 'profile'}",
    ]


def load(page: Path) -> dict[str, Any]:
    """What the probe saw."""
    page.write_text(page.read_text("utf-8").replace("</body>", f"{PROBE}</body>"), "utf-8")
    command = [*browser(page.parent), "--disable-gpu", "--enable-logging=stderr", "--dump-dom", page.as_uri()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, check=False)
    console = [line for line in done.stderr.splitlines() if ":CONSOLE" in line]
    expect(len(console) == 1 and LAST_WORDS in console[0], f"the console has {console or done.stderr}")
    seen: dict[str, Any] = json.loads(html.unescape(re.findall("<title>(.*?)</title>", done.stdout)[0]))
    return seen


def check(nilgrad: str, folder: Path, model: str, scale: float, charts: list[str]) -> None:
    table, page = folder / "table.csv", folder / "report.html"
    rows = (f"{scale * math.sin(row)},{math.cos(3 * row)},{row % 3}\n" for row in range(16))
    table.write_text(f"{MARKUP},b,y\n{''.join(rows)}")
    flags = ["--target-column", "y", "--loss", "mse", "--device", "cpu", "--json"]
    command = [nilgrad, "audit", model, "--input", str(table), "--html", str(page), *flags]
    audit = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    seen = load(page)
    expect(sorted(seen["tips"]) == sorted(charts), f"{model}: the charts are {list(seen['tips'])}")
    expect(all(seen["tips"].values()) and not seen["broken"], f"{model}: a chart is broken")
    expect(seen["rows"] == len(audit["layers"]), f"{model}: the table has {seen['rows']} rows")
    for finding in audit["findings"]:
        expect(finding["message"] in seen["text"], f"{model}: {finding['message']} is missing")
    if "inputs" in charts:
        expect(MARKUP in seen["text"] and seen["images"] == 0, f"{model}: a column's name became markup")
        shown = float(re.findall(r"‖X\*‖: (\S+)", seen["tips"]["depth"])[0])
        measured = audit["layers"][0]["gradient_norm"]
        expect(math.isclose(shown, measured, rel_tol=0.01), f"{model}: {measured} is shown as {shown}")
    print(f"{model}: {len(charts)} charts, {seen['rows']} layers, no console message")


def check_training(nilgrad: str, folder: Path) -> None:
    table, page = folder / "table.csv", folder / "report.html"
    table.write_text("a,y\n" + "".join(f"{row % 2},{[MARKUP, 'b'][row % 2]}\n" for row in range(16)))
    flags = "--target-column y --loss cross-entropy --validation 0.25 --epochs 5 --out m.onnx --device cpu"
    command = [nilgrad, "train", "mlp:4", "--input", str(table), "--html", str(page), *flags.split()]
    subprocess.run(command, cwd=folder, capture_output=True, check=True)
    seen = load(page)
    expect(list(seen["tips"]) == ["loss", "accuracy", "rate", "confusion"], f"train has {list(seen['tips'])}")
    expect(all(seen["tips"].values()) and not seen["broken"], "train: a chart is broken")
    expect(MARKUP in seen["text"] and seen["images"] == 0, "train: a class's name became markup")
    print("train: 4 charts, no console message")


def check_examples(nilgrad: str, folder: Path, model: str, data: list[str], key: str, count: int) -> None:
    page = folder / "report.html"
    command = [nilgrad, "audit", model, *data, "--html", str(page), "--device", "cpu"]
    subprocess.run(command, cwd=folder, capture_output=True, check=True)
    seen = load(page)
    expect(seen[key] == count, f"the page has {seen[key]} {key}, not {count}")
    print(f"attributions: {count} {key}")


def main() -> None:
    nilgrad = str(Path(sys.argv[1]).resolve())
    with tempfile.TemporaryDirectory() as scratch:
        check(nilgrad, Path(scratch), "mlp:8,8", 1.0, CHARTS)
        check(nilgrad, Path(scratch), "residual:width=4,depth=198", 1.0, CHARTS)
        # The loss overflows, so most figures are missing.
        check(nilgrad, Path(scratch), "mlp:8", 3e38, CHARTS[:-1])
        check_training(nilgrad, Path(scratch))
        random = np.random.default_rng(0)
        np.save(Path(scratch, "x.npy"), random.normal(size=(3, 6, 6)))
        np.save(Path(scratch, "y.npy"), np.arange(3))
        data = ["--input", "x.npy", "--target", "y.npy", "--loss", "cross-entropy"]
        check_examples(nilgrad, Path(scratch), "cnn:4", data, "canvases", 6)
        bert = Path(__file__).resolve().parent.parent / "tests/fixtures/models/bert"
        data = ["--input", f"{bert}/inputs.safetensors", "--output-grad", f"{bert}/output-grads.safetensors"]
        check_examples(nilgrad, Path(scratch), f"{bert}/model.onnx", data, "tokens", 5 * 11)


if __name__ == "__main__":
    main()
