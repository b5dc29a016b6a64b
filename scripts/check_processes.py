"""Checks `nilgrad train` under Open MPI, on this machine alone. `scripts/check-processes` runs it."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx

TOLERANCE = 1e-4
MPIRUN = (
    "mpirun --allow-run-as-root --oversubscribe -H localhost:4 --mca pml ob1 "
    "--mca btl self,vader,tcp --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo"
).split()
DATA = "--input x.npy --target y.npy --loss cross-entropy"
NILGRAD = str(Path(sys.argv[1]).resolve())


def require(condition: bool, failure: str) -> None:
    if not condition:
        sys.exit(f"error: {failure}")


def start(*each: str) -> "subprocess.Popen[str]":
    """A process for each list of arguments."""
    commands = [[NILGRAD, "train", *words.split(), "--json"] for words in each]
    launch = [word for command in commands for word in [":", "-n", "1", *command]][1:]
    # Two get a core each, as they do by default. More would be refused that on a small machine.
    binding = ["--bind-to", "core" if len(each) == 2 else "none"]
    command = commands[0] if len(each) == 1 else MPIRUN + binding + launch
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8")


def train(count: int, words: str, name: str) -> Any:
    run = start(*[f"{words} --out {name}.onnx"] * count)
    out, err = run.communicate(timeout=600)
    require(run.returncode == 0, f"{count} × train {words}\n{err}")
    report = json.loads(out)
    require(report["processes"] == count and err.count("Training") == 1, f"not one report:\n{err}")
    return report


def compare(what: str, got: str, want: str) -> None:
    graphs = (onnx.load(f"{name}.onnx").graph for name in (got, want))
    own, right = ({x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer} for graph in graphs)
    error = max(float(np.linalg.norm(own[name] - x) / np.linalg.norm(x)) for name, x in right.items())
    print(f"{what}: relative error {error:.1e}")
    require(error <= TOLERANCE, "the models differ")


def check_results() -> None:
    # The last batch has two rows, so one share is empty.
    plain = f"mlp:32,16 {DATA} --batch 50 --epochs 3 --clip 0.5 --lr 0.01"
    judged = f"mlp:64 {DATA} --batch 31 --validation 0.2 --patience 2 --lr 0.1 --ema 0.8 --optimizer sgd"
    for words in [f"{plain} --device cpu", f"{plain} --device gpu", f"{judged} --class-weights balanced"]:
        one, three = train(1, words, "one"), train(3, words, "three")
        compare(f"3 processes, {words}", "three", "one")
        for key in ["steps", "epochs", "loss", "validation_loss"]:
            require(np.isclose(three.get(key, 0), one.get(key, 0), TOLERANCE), f"{key} differs")


def check_failures() -> None:
    words = f"mlp:16 {DATA} --out m.onnx"
    np.save("other.npy", np.load("x.npy") + 1)
    for other, cause in [
        (f"{words} --lr 0.5", "--lr (0.001 against 0.5)"),
        (words.replace("x.npy", "other.npy"), "the training data"),
        (words.replace("mlp:16", "mlp:17"), "the model"),
        (words.replace("x.npy", "missing.npy"), "process 2: "),
    ]:
        run = start(words, words, other)
        out, _ = run.communicate(timeout=60)
        message = json.loads(out)["error"]
        print(f"refused: {message}")
        require(run.returncode != 0 and cause in message and not Path("m.onnx").exists(), f"not: {cause}")


def is_running(process: str) -> bool:
    try:
        return "State:\tZ" not in Path(f"/proc/{process}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def check_kill() -> None:
    words = f"mlp:256,256 {DATA} --batch 16 --epochs 40 --optimizer sgd --device cpu"
    train(1, words, "unbroken")
    for victim in [0, 2]:
        run = start(*[f"{words} --out broken.onnx"] * 3)
        while not Path("broken.onnx.checkpoint").exists():
            require(run.poll() is None, "the run ended with no checkpoint")
            time.sleep(0.01)
        processes = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
        os.kill(int(processes[victim]), signal.SIGKILL)
        killed = time.monotonic()
        _, err = run.communicate(timeout=30)
        print(f"after kill -9 of process {victim}, all had ended within {time.monotonic() - killed:.1f} s")
        require(run.returncode != 0 and "signal 9" in err, f"no failure was told:\n{err}")
        require(not any(map(is_running, processes)), "a process is left")
        require(train(2, f"{words} --resume", "broken")["first_step"] > 0, "it started afresh")
        compare("resumed on 2 processes", "broken", "unbroken")


def check_time() -> None:
    random = np.random.default_rng(0)
    np.save("x.npy", random.normal(size=(512 * 20, 1024)).astype(np.float32))
    np.save("y.npy", random.integers(10, size=512 * 20))
    words, turns = f"mlp:1024,1024,1024 {DATA} --batch 512 --epochs 3 --device cpu", []
    for _ in range(5):
        reports = []
        for count in [1, 2]:
            os.environ["RAYON_NUM_THREADS"] = str(2 // count)
            reports.append(train(count, words, "timed"))
        one, two = (report["seconds"] for report in reports)
        turns.append((one, two, two / one, reports[1]["waiting_share"]))
    one, two, ratio, waiting = (statistics.median(column) for column in zip(*turns, strict=True))
    print(f"1 × 2 threads {one:.2f} s, 2 × 1 thread {two:.2f} s: {ratio:.2f} times, {waiting:.0%} waiting")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        random = np.random.default_rng(0)
        x = random.normal(size=(402, 12)).astype(np.float32)
        np.save("x.npy", x)
        np.save("y.npy", (x[:, :4] + random.normal(size=(402, 4))).argmax(axis=1))
        for check in [check_results, check_failures, check_kill] + [check_time] * ("--time" in sys.argv):
            check()


if __name__ == "__main__":
    main()
