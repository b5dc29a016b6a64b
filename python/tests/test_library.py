"""The package's own types, with NumPy alone."""

import json
import os
import pickle
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import nilgrad

FIXTURES = Path(__file__).parents[2] / "tests/fixtures"
SAMPLE = FIXTURES / "formats/operators-1.onnx"


@pytest.fixture
def task():
    model = nilgrad.Model.load(SAMPLE)
    summary = model.summary()
    x = np.random.default_rng(0).normal(size=(40, *summary.input.shape))
    return model, x, x[:, : summary.output.shape[0]].argmax(1)


def test_gradients_by_name_are_pytorchs(device):
    case = FIXTURES / "models/bert"
    inputs, seeds, want = (
        load_file(case / f"{name}.safetensors") for name in ("inputs", "output-grads", "gradients")
    )
    got = nilgrad.Solver(nilgrad.Model.load(case / "model.onnx"), None, device=device).gradients(
        inputs, seeds
    )
    assert got.loss == pytest.approx(json.loads((case / "case.json").read_text())["loss_value"], rel=1e-4)
    largest = max(map(np.linalg.norm, want.values()))
    for name, values in want.items():
        assert np.linalg.norm(got[name] - values) <= 1e-4 * (np.linalg.norm(values) + 0.01 * largest), name


def test_any_memory_order_and_type_gives_the_same(task):
    model, x, y = task
    x = x.astype(np.float32)
    solver = nilgrad.Solver(model, "cross-entropy", device="cpu")
    want = solver.gradients(x, y)
    for other in (
        np.asfortranarray(x),
        x[::-1].copy()[::-1],
        x.astype(">f8"),
        x.tolist(),
        np.repeat(x, 2, 1)[:, ::2],
    ):
        got = solver.gradients(other, y)
        assert got.loss == want.loss and all(np.array_equal(got[name], want[name]) for name in want)
    assert solver.check(x, y).passed


def test_only_changed_parameters_are_sent(task):
    model, x, y = task
    solver, state = nilgrad.Solver(model, "cross-entropy", device="cpu"), model.state_dict()
    before = solver.gradients(x, y).loss
    assert solver.set_parameters(state) == 0
    next(iter(state.values()))[0] += 1
    assert solver.set_parameters(state) == 1 and solver.gradients(x, y).loss != before


def test_a_trainer_learns_and_its_model_predicts_alike(task, device, tmp_path):
    model, x, y = task
    trainer = nilgrad.Trainer(model, "cross-entropy", 16, device, lr=0.02, weight_decay=1e-4)
    history = trainer.fit(x, y, epochs=30)
    assert history[-1].steps == 90 and history[-1].loss < history[0].loss / 3
    trainer.model().save(tmp_path / "m.onnx")
    saved = pickle.loads(pickle.dumps(nilgrad.Model.load(tmp_path / "m.onnx")))
    answers = nilgrad.Predictor(saved, device=device).predict(x).argmax(1)
    assert (answers == y).mean() == trainer.evaluate(x, y).accuracy > 0.9


def test_an_audit_has_its_figures_and_shows_in_a_notebook(task):
    audit = nilgrad.audit(*task, "cross-entropy", "cpu")
    assert audit.nilpotency_index == len(audit.layers) == 4 and audit.term_norms[-1] == 0
    assert audit._repr_html_().startswith("<iframe") and "<script" not in audit._repr_html_()


def test_errors_are_exceptions_with_the_librarys_messages(task):
    model, x, y = task
    with pytest.raises(FileNotFoundError, match="absent"):
        nilgrad.Model.load("absent.onnx")
    with pytest.raises(ValueError, match="unknown field `term`"):
        nilgrad.Solver(model, "mse", device="cpu", term=2)
    with pytest.raises(RuntimeError, match="no adapter matches"):
        nilgrad.Device("no such thing")
    solver = nilgrad.Solver(model, "cross-entropy", device="cpu")
    with pytest.raises(ValueError, match="holds NaN"):
        solver.gradients(x * np.nan, y)
    with pytest.raises(TypeError, match="complex"):
        solver.gradients(x * 1j, y)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="it needs a named pipe")
def test_work_releases_the_gil_and_answers_ctrl_c(tmp_path):
    # A shell's background job starts with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.mkfifo(pipe := tmp_path / "pipe")
    done = threading.Event()

    def interrupt():
        # This opens once the library reads, and that read ends only when this closes.
        with open(pipe, "wb"):
            signal.raise_signal(signal.SIGINT)
            done.wait()

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        nilgrad.Model.load(pipe)
    done.set()
