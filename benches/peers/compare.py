"""Times nilgrad in turns with Burn and PyTorch, and prints how many times faster it is.

The first run builds Burn, which takes up to 25 minutes on two cores, and lets it tune its kernels.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORKLOADS = ["tiny", "mnist", "wide", "deep", "conv", "attention"]
# With PyTorch at hand, nilgrad reads these as it exports them, at these batch sizes.
EXPORTED = {"conv": 16, "attention": 4}


def step_ms(command: list[str]) -> float:
    # Started inside a Cargo project, Burn would keep its tuning there.
    done = subprocess.run(command, cwd=tempfile.gettempdir(), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-1000:]}")
    report = json.loads(done.stdout)
    return float(report.get("results", [report])[0]["step_ms"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nilgrad", type=Path, help="a release build of the command")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument(
        "--torch", metavar="PYTHON", help="a Python with PyTorch, as the exporter and a CPU peer"
    )
    parser.add_argument("--rounds", type=int, default=3, help="turns for each; the median counts")
    parser.add_argument("--burn", type=Path, help="a build of burn/, in place of making one")
    args = parser.parse_args()
    burn = args.burn or HERE / "burn/target/release/burn-peer"
    if not args.burn:
        build = ["cargo", "build", "--release", "--locked", "--target-dir", "target"]
        subprocess.run(build, cwd=HERE / "burn", check=True)

    ratios, folder = [], tempfile.TemporaryDirectory()
    for workload in WORKLOADS:
        model = [workload]
        if args.torch and workload in EXPORTED:
            model = [f"{folder.name}/{workload}.onnx", "--batch", str(EXPORTED[workload])]
            export = [args.torch, HERE / "torch_step.py", workload, "cpu", "--export", model[0]]
            subprocess.run(export, check=True, capture_output=True)
        bench = ["bench", *model, "--device", args.device, "--check", "--json"]
        commands = {
            "nilgrad": [str(args.nilgrad.resolve()), *bench],
            "Burn": [str(burn.resolve()), workload, args.device],
        }
        if args.torch and args.device == "cpu":
            commands["PyTorch"] = [args.torch, str(HERE / "torch_step.py"), workload, "cpu"]
        rounds = [{name: step_ms(command) for name, command in commands.items()} for _ in range(args.rounds)]
        times = {name: statistics.median(turn[name] for turn in rounds) for name in commands}
        ratios.append(min(time for name, time in times.items() if name != "nilgrad") / times["nilgrad"])
        columns = "  ".join(f"{name} {time:.2f} ms" for name, time in times.items())
        print(f"{workload:9} {columns}  {ratios[-1]:.2f}x", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
