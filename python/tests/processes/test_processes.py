"""`nilgrad train` under Open MPI, on this machine alone. `scripts/check-processes` runs these."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

TOLERANCE = 1e-4
MPIRUN = (
    "mpirun --allow-run-as-root --oversubscribe -H localhost:4 --mca pml ob1 "
    "--mca btl self,vader,tcp --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo"
).split()
DATA = "--input x.npy --target y.npy --loss cross-entropy"
# The last batch has two rows, so one share is empty.
PLAIN = f"mlp:32,16 {DATA} --batch 50 --epochs 3 --clip 0.5 --lr 0.01"
JUDGED = f"mlp:64 {DATA} --batch 31 --validation 0.2 --patience 2 --lr 0.1 --ema 0.8 --optimizer sgd"


@pytest.fixture(autouse=True)
def data(command, monkeypatch):
    monkeypatch.chdir(command.folder)
    random = np.random.default_rng(0)
    x = random.normal(size=(402, 12)).astype(np.float32)
    np.save("x.npy", x)
    np.save("y.npy", (x[:, :4] + random.normal(size=(402, 4))).argmax(axis=1))


def start(command, *each):
    """A process for each string of arguments."""
    processes = [[command.binary, "train", *words.split(), "--json"] for words in each]
    apps = [word for process in processes for word in [":", "-n", "1", *process]][1:]
    # Two get a core each, as they do by default. More would be refused that on a small machine.
    binding = ["--bind-to", "core" if len(each) == 2 else "none"]
    launch = processes[0] if len(each) == 1 else MPIRUN + binding + apps
    return subprocess.Popen(launch, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8")


def train(command, count, words, name):
    run = start(command, *[f"{words} --out {name}.onnx"] * count)
    out, err = run.communicate(timeout=600)
    assert run.returncode == 0, err
    report = json.loads(out)
    assert report["processes"] == count and err.count("Training") == 1, err
    return report


def weights(name):
    return {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(f"{name}.onnx").graph.initializer}


def assert_same_model(name, reference):
    got = weights(name)
    for key, want in weights(reference).items():
        assert np.linalg.norm(got[key] - want) <= TOLERANCE * np.linalg.norm(want), key


@pytest.mark.parametrize(
    "words", [f"{PLAIN} --device cpu", f"{PLAIN} --device gpu", f"{JUDGED} --class-weights balanced"]
)
def test_three_processes_train_as_one(command, words):
    one = train(command, 1, words, "one")
    three = train(command, 3, words, "three")
    assert_same_model("three", "one")
    for key in ["steps", "epochs", "loss", "validation_loss"]:
        assert np.isclose(three.get(key, 0), one.get(key, 0), TOLERANCE), key


@pytest.mark.parametrize(
    ("usual", "other", "cause"),
    [
        ("--lr 0.001", "--lr 0.5", "--lr (0.001 against 0.5)"),
        ("--lr", "--optimizer adamw --lr", "--optimizer (adam against adamw)"),
        ("x.npy", "other.npy", "the training data"),
        ("mlp:16", "mlp:17", "the model"),
        ("x.npy", "missing.npy", "process 2: "),
    ],
)
def test_a_process_that_differs_is_refused(command, usual, other, cause):
    words = f"mlp:16 {DATA} --lr 0.001 --out m.onnx"
    np.save("other.npy", np.load("x.npy") + 1)
    run = start(command, words, words, words.replace(usual, other))
    out, _ = run.communicate(timeout=60)
    assert run.returncode != 0 and cause in json.loads(out)["error"]
    assert not Path("m.onnx").exists()


def is_running(process):
    try:
        return "State:\tZ" not in Path(f"/proc/{process}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_process_ends_the_run_which_resumes_on_fewer(command, victim):
    words = f"mlp:256,256 {DATA} --batch 16 --epochs 40 --optimizer sgd --device cpu"
    train(command, 1, words, "unbroken")
    run = start(command, *[f"{words} --out broken.onnx"] * 3)
    while not Path("broken.onnx.checkpoint").exists():
        assert run.poll() is None, "the run ended with no checkpoint"
        time.sleep(0.01)
    processes = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
    os.kill(int(processes[victim]), signal.SIGKILL)
    _, err = run.communicate(timeout=30)
    assert run.returncode != 0 and "signal 9" in err, err
    assert not any(map(is_running, processes))
    assert train(command, 2, f"{words} --resume", "broken")["first_step"] > 0
    assert_same_model("broken", "unbroken")
