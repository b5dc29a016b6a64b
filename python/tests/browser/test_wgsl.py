"""Has Chromium compile nilgrad's WGSL. Its compiler holds to the specification, where naga is lenient."""

import http.server
import json
import os
import queue
import subprocess
import threading

from chromium import browser

from command import ROOT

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


def kernels_of_models(command):
    """Each distinct kernel of the workloads and the test cases, for each class of adapter, by its code."""
    names = {}
    for number, model in enumerate(WORKLOADS + sorted(ROOT.glob("tests/fixtures/*/*/model.onnx"))):
        for kind in ["discrete", "integrated", "software"]:
            folder = command.folder / f"{number}-{kind}"
            command.call("inspect", model, "--kernels-for", kind, "--dump-wgsl", folder)
            for path in sorted(folder.iterdir()):
                names.setdefault(path.read_text("utf-8"), f"{model}, {kind}, {path.name}")
    return names


def kernels_of_the_librarys_tests(folder):
    # With the packages of `scripts/test`, which has built this.
    cargo = "cargo test --locked --quiet -p nilgrad -p nilgrad-python --tests tests::translation".split()
    subprocess.run(cargo, check=True, cwd=ROOT, env=os.environ | {"NILGRAD_KEEP_KERNELS": str(folder)})
    names = {path.read_text("utf-8"): f"the tests' {path.name}" for path in folder.glob("*.wgsl")}
    assert any(code.startswith("enable subgroups;") for code in names)
    # Chromium's software adapter has no f16.
    return {code: name for code, name in names.items() if "enable f16;" not in code}


def exported_function(command):
    flags = "--steps 1 --device cpu --wgsl exported.wgsl --out out.png".split()
    command.call("fit-image", ROOT / "docs/images/distance-field.png", *flags)
    return (command.folder / "exported.wgsl").read_text("utf-8")


def faults_of(sources, folder):
    answers = queue.Queue()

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
        launch = [*browser(folder), *flags, f"http://127.0.0.1:{server.server_port}/"]
        with subprocess.Popen(launch, stderr=subprocess.DEVNULL) as chromium:
            try:
                return json.loads(answers.get(timeout=600))
            finally:
                chromium.terminate()


def test_chromium_accepts_every_shader(command):
    kernels = kernels_of_the_librarys_tests(command.folder) | kernels_of_models(command)
    sources = {name: code for code, name in kernels.items()}
    sources["the exported function"] = exported_function(command)
    sources["math.wgsl"] = (ROOT / "shaders/math.wgsl").read_text("utf-8")
    faults = faults_of(sources | {"wrong": WRONG}, command.folder)
    assert list(faults) == ["wrong"], faults
