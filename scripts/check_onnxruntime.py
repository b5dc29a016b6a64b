"""Checks that ONNX Runtime runs the files that `nilgrad train` saves as `nilgrad predict` does.

    python scripts/check_onnxruntime.py target/debug/nilgrad

Trains each recipe briefly on the table data/digits.csv.gz, and runs the sample models with hash grids.
Needs numpy and onnxruntime.
"""

import csv
import gzip
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

DIGITS = Path(__file__).parent.parent / "data" / "digits.csv.gz"
FORMATS = Path(__file__).parent.parent / "tests" / "fixtures" / "formats"
NAMES = "zero one two three four five six seven eight nine".split()
RECIPES = ["mlp:32", "residual:width=16,depth=4", "orthogonal:width=16,depth=4"]
# Of ‖ONNX Runtime − nilgrad‖ / ‖nilgrad‖.
TOLERANCE = 1e-5


def require(condition: bool, failure: str) -> None:
    if not condition:
        sys.exit(f"error: {failure}")


def run(nilgrad: Path, folder: Path, words: str) -> Any:
    command = [str(nilgrad), *words.split(), "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8")
    require(done.returncode == 0, f"nilgrad {words}\n{done.stderr}")
    return json.loads(done.stdout)


def write_table(path: Path, columns: list[str], rows: list[dict[str, str]]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(rows)


def check(nilgrad: Path, folder: Path, recipe: str, device: str, test: list[dict[str, str]]) -> None:
    data = "--input train.csv --target-column digit --test-input test.csv --loss cross-entropy"
    trained = run(
        nilgrad, folder, f"train {recipe} {data} --out m.onnx --epochs 4 --lr 0.01 --device {device}"
    )
    predicted = run(nilgrad, folder, f"predict m.onnx --input test.csv --out y.npy --device {device}")

    session = onnxruntime.InferenceSession(folder / "m.onnx", providers=["CPUExecutionProvider"])
    names = json.loads(session.get_modelmeta().custom_metadata_map["nilgrad.data"])
    inputs = np.array([[float(row[name]) for name in names["columns"]] for row in test], np.float32)
    (logits,) = session.run(None, {"input": inputs})
    classes = [names["classes"][number] for number in logits.argmax(axis=1)]
    accuracy = sum(name == row["digit"] for name, row in zip(classes, test, strict=True)) / len(test)
    own = np.load(folder / "y.npy")
    error = float(np.linalg.norm(logits - own) / np.linalg.norm(own))

    print(f"{recipe} on {device}: relative error {error:.1e}, accuracy {accuracy:.1%}")
    require(logits.shape == own.shape and error <= TOLERANCE, "the outputs differ")
    require(classes == predicted["predictions"], "the classes differ")
    require(accuracy == trained["test_accuracy"], f"train reported {trained['test_accuracy']:.1%}")
    require(accuracy > 0.5, "the model has not learnt the digits")


def check_hash_grids(nilgrad: Path, folder: Path, sample: Path, device: str) -> None:
    # Some of the points lie outside the unit square and cube.
    points = np.random.default_rng(0).uniform(-0.1, 1.1, (2000, 5)).astype(np.float32)
    np.save(folder / "points.npy", points)
    shutil.copy(sample, folder / "grids.onnx")
    run(nilgrad, folder, f"predict grids.onnx --input points.npy --out y.npy --device {device}")

    session = onnxruntime.InferenceSession(sample, providers=["CPUExecutionProvider"])
    (encoded,) = session.run(None, {"input": points})
    own = np.load(folder / "y.npy")
    error = float(np.linalg.norm(encoded - own) / np.linalg.norm(own))
    print(f"{sample.name} on {device}: relative error {error:.1e}")
    require(encoded.shape == own.shape and error <= TOLERANCE, "the outputs differ")


def main() -> None:
    require(len(sys.argv) == 2, "give the path of the nilgrad command")
    with gzip.open(DIGITS, "rt") as file:
        rows = [row | {"digit": NAMES[int(row["digit"])]} for row in csv.DictReader(file)]
    train, test = [row for at, row in enumerate(rows) if at % 5], rows[::5]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_table(folder / "train.csv", list(rows[0]), train)
        write_table(folder / "test.csv", list(reversed(rows[0])), test)
        for recipe in RECIPES:
            for device in ["gpu", "cpu"]:
                check(Path(sys.argv[1]).resolve(), folder, recipe, device, test)
        for sample in sorted(FORMATS.glob("hash-grid-*.onnx")):
            for device in ["gpu", "cpu"]:
                check_hash_grids(Path(sys.argv[1]).resolve(), folder, sample, device)


if __name__ == "__main__":
    main()
