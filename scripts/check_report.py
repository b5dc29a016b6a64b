"""Loads the audit's HTML report in headless Chromium, hovers over each chart, and fails on a console message.

    python scripts/check_report.py target/debug/nilgrad

Needs `chromium`, `chromium-browser` or `google-chrome` on the path. Without one, it fails.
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
  seen.tips[frame.closest("figure").id] = document.getElementById("tip").textContent;
}}
seen.rows = document.querySelectorAll("tbody tr").length;
const charts = [...document.querySelectorAll("svg")];
seen.broken = charts.some((svg) => /NaN|Infinity|undefined/.test(svg.outerHTML));
document.title = JSON.stringify(seen);
console.log("{LAST_WORDS}");
</script>"""


def expect(holds: bool, message: str) -> None:
    if not holds:
        sys.exit(f"check_report: {message}")


def load(page: Path) -> dict[str, Any]:
    """What the probe saw."""
    browser = next(filter(None, map(shutil.which, BROWSERS)), None)
    if browser is None:
        sys.exit(f"check_report: none of {', '.join(BROWSERS)} is installed")
    page.write_text(page.read_text("utf-8").replace("</body>", f"{PROBE}</body>"), "utf-8")
    flags = [
        "--headless",
        # The sandbox does not start as root, which CI often is.
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={page.parent / 'profile'}",
        "--enable-logging=stderr",
        "--dump-dom",
    ]
    done = subprocess.run(
        [browser, *flags, page.as_uri()], capture_output=True, encoding="utf-8", timeout=300, check=False
    )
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


def main() -> None:
    nilgrad = sys.argv[1]
    with tempfile.TemporaryDirectory() as scratch:
        check(nilgrad, Path(scratch), "mlp:8,8", 1.0, CHARTS)
        check(nilgrad, Path(scratch), "residual:width=4,depth=198", 1.0, CHARTS)
        # The loss overflows, so most figures are missing.
        check(nilgrad, Path(scratch), "mlp:8", 3e38, CHARTS[:-1])


if __name__ == "__main__":
    main()
