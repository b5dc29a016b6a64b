"""ONNX Runtime runs the files that `nilgrad train` saves as `nilgrad predict` does."""

import csv
import gzip
import json
import shutil

import numpy as np
import onnxruntime
import pytest

from command import ROOT

NAMES = "zero one two three four five six seven eight nine".split()
HASH_GRIDS = sorted(ROOT.glob("tests/fixtures/formats/hash-grid-*.onnx"))
assert HASH_GRIDS
pytestmark = pytest.mark.parametrize("where", ["gpu", "cpu"])


def assert_same_outputs(theirs, ours):
    assert theirs.shape == ours.shape
    assert np.linalg.norm(theirs - ours) <= 1e-5 * np.linalg.norm(ours)


def write_table(path, columns, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(rows)


@pytest.mark.parametrize("recipe", ["mlp:32", "residual:width=16,depth=4", "orthogonal:width=16,depth=4"])
def test_a_trained_recipe(command, recipe, where):
    folder = command.folder
    with gzip.open(ROOT / "data/digits.csv.gz", "rt") as file:
        rows = [row | {"digit": NAMES[int(row["digit"])]} for row in csv.DictReader(file)]
    train = [row for at, row in enumerate(rows) if at % 5]
    test = rows[::5]
    write_table(folder / "train.csv", list(rows[0]), train)
    write_table(folder / "test.csv", list(reversed(rows[0])), test)

    data = "--input train.csv --target-column digit --test-input test.csv --loss cross-entropy"
    trained = command.run(f"train {recipe} {data} --out m.onnx --epochs 4 --lr 0.01", where)
    predicted = command.run("predict m.onnx --input test.csv --out y.npy", where)

    session = onnxruntime.InferenceSession(folder / "m.onnx", providers=["CPUExecutionProvider"])
    names = json.loads(session.get_modelmeta().custom_metadata_map["nilgrad.data"])
    inputs = np.array([[float(row[name]) for name in names["columns"]] for row in test], np.float32)
    (logits,) = session.run(None, {"input": inputs})
    classes = [names["classes"][number] for number in logits.argmax(axis=1)]
    accuracy = sum(name == row["digit"] for name, row in zip(classes, test, strict=True)) / len(test)

    assert_same_outputs(logits, np.load(folder / "y.npy"))
    assert classes == predicted["predictions"]
    assert accuracy == trained["test_accuracy"]
    assert accuracy > 0.5


@pytest.mark.parametrize("sample", HASH_GRIDS, ids=lambda path: path.name)
def test_hash_grids(command, sample, where):
    # Some of the points lie outside the unit square and cube.
    points = np.random.default_rng(0).uniform(-0.1, 1.1, (2000, 5)).astype(np.float32)
    np.save(command.folder / "points.npy", points)
    shutil.copy(sample, command.folder / "grids.onnx")
    command.run("predict grids.onnx --input points.npy --out y.npy", where)

    session = onnxruntime.InferenceSession(sample, providers=["CPUExecutionProvider"])
    (encoded,) = session.run(None, {"input": points})
    assert_same_outputs(encoded, np.load(command.folder / "y.npy"))
