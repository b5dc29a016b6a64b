"""Has Chromium compile nilgrad's WGSL. Its compiler holds to the specification, where naga is lenient.

    python scripts/check_wgsl.py target/debug/nilgrad [MODEL.onnx …]

It takes each kernel of the workloads, the test cases and any further models, for each class of adapter,
those that the library's tests translate, and an exported function. Needs what check_report.py needs.
"""

import http.server
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from check_report import browser

ROOT = Path(__file__).parent.parent
WORKLOADS = ["tiny", "mnist", "wide", "deep", "conv", "attention"]
# A barrier under a lane's own condition. It shows that the compiler is being heard.
WRONG = "@compute @workgroup_size(2) fn main(@builtin(local_invocation_index) i: u32) {"
WRONG += " if i > 0 { workgroupBarrier(); } }"
PAGE = b"""<script type="module">
const faults = {};
try {
  const adapter = await navigator.gpu.requestAdapter();
  const device = await adapter.requestDevice({ requiredFeatures: ["subgroups"] });
  for (const [name, code] of Object.entries(await (await fetch("/shaders")).json())) {
    const { messages } = await device.createShaderModule({ code }).getCompilationInfo();
    if (messages.length) faults[name] = messages.map((m) => `line ${m.lineNum}: ${m.message}`).join("; ");
  }
} catch (error) {
  faults.WebGPU = String(error);
}
await fetch("/", { method: "POST", body: JSON.stringify(faults) });
</script>"""


def shaders(nilgrad: str, models: list[str], folder: Path) -> dict[str, str]:
    """Each distinct one, under the name of its first use."""
    names: dict[str, str] = {}
    for number, model in enumerate(models):
        for kind in ["discrete", "integrated", "software"]:
            own = folder / f"{number}-{kind}"
            command = [nilgrad, "inspect", model, "--kernels-for", kind, "--dump-wgsl", str(own)]
            subprocess.run(command, check=True, capture_output=True)
            for path in sorted(own.iterdir()):
                names.setdefault(path.read_text("utf-8"), f"{model}, {kind}, {path.name}")
    command = ["cargo", "test", "--locked", "--quiet", "--lib", "tests::translation"]
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | {"NILGRAD_KEEP_KERNELS": str(folder)})
    tested = {path.read_text("utf-8"): f"the tests' {path.name}" for path in folder.glob("*.wgsl")}
    if not any(code.startswith("enable subgroups;") for code in tested):
        sys.exit("check_wgsl: the tests gave no kernel with subgroups")
    # Chromium's software adapter has no f16.
    names = {code: name for code, name in tested.items() if "enable f16;" not in code} | names
    picture, exported = ROOT / "docs/images/distance-field.png", folder / "exported.wgsl"
    command = [nilgrad, "fit-image", str(picture), "--steps", "1", "--device", "cpu", "--wgsl", str(exported)]
    subprocess.run([*command, "--out", str(folder / "out.png")], check=True, capture_output=True)
    mathematics = (ROOT / "shaders/math.wgsl").read_text("utf-8")
    others = {"the exported function": exported.read_text("utf-8"), "math.wgsl": mathematics}
    return {name: code for code, name in names.items()} | others


def faults_of(sources: dict[str, str], folder: Path) -> dict[str, str]:
    answers: queue.Queue[bytes] = queue.Queue()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(json.dumps(sources).encode() if self.path == "/shaders" else PAGE)

        def do_POST(self) -> None:
            answers.put(self.rfile.read(int(self.headers["Content-Length"])))

        def log_message(self, *_: object) -> None:
            pass

    # WebGPU needs a secure origin, which a file is not.
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = ["--enable-unsafe-webgpu", "--remote-debugging-port=0"]
        command = [*browser(folder), *flags, f"http://127.0.0.1:{server.server_port}/"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as chromium:
            try:
                found: dict[str, str] = json.loads(answers.get(timeout=600))
            finally:
                chromium.terminate()
    return found


def main() -> None:
    cases = sorted(str(path) for path in ROOT.glob("tests/fixtures/*/*/model.onnx"))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        sources = shaders(sys.argv[1], WORKLOADS + cases + sys.argv[2:], Path(name))
        faults = faults_of(sources | {"wrong": WRONG}, Path(name))
    if faults.pop("wrong", None) is None:
        sys.exit(f"check_wgsl: a wrong shader got no message: {faults}")
    for name, message in faults.items():
        print(f"{name}: {message}")
    print(f"Chromium accepts {len(sources) - len(faults)} of {len(sources)} shaders with no message.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
