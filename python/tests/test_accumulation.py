"""Batches whose gradients are added up give the step of one large batch, or a refusal."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import nilgrad
from nilgrad.torch import to_model

RANDOM = torch.Generator().manual_seed(0)
X = torch.randn(8, 4, generator=RANDOM)
LABELS = torch.arange(8) % 3


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(4, 3)
        self.b = nn.Linear(4, 3)

    def forward(self, x):
        return {"a": self.a(x), "b": self.b(x)}


def trainer(model, device="cpu", **settings):
    return nilgrad.Trainer(model, "cross-entropy", 8, device, optimizer="sgd", lr=0.1, **settings)


def assert_same_state(got, want):
    for name, values in want.state_dict().items():
        np.testing.assert_allclose(got.state_dict()[name], values, atol=1e-6, err_msg=name)


def test_sequences_of_different_lengths_count_by_their_labels(device):
    x = torch.randn(8, 10, 4, generator=RANDOM)
    labels = torch.randint(3, (8, 10), generator=RANDOM)
    labels[:4, 2:] = -100
    model = to_model(nn.Linear(4, 3), x, lengths={"length": 1})
    whole = trainer(model)
    whole.step(x, labels)
    parts = trainer(model, device, accumulate=True)
    parts.accumulate(x[:4, :2], labels[:4, :2])
    parts.step(x[4:], labels[4:])
    assert_same_state(parts, whole)


def test_weighted_classes_leave_the_count_of_rows_alone(device):
    model = to_model(nn.Linear(4, 3), X)
    weights = [0.001, 0.002, 0.004]
    whole = trainer(model, class_weights=weights)
    whole.step(X, LABELS)
    parts = trainer(model, device, class_weights=weights, accumulate=True)
    parts.accumulate(X[:5], LABELS[:5])
    parts.step(X[5:], LABELS[5:])
    assert_same_state(parts, whole)
    progress = parts.progress()
    assert (progress.rows, progress.loss) == (8, pytest.approx(whole.progress().loss))


def test_each_batch_moves_the_statistics_of_batch_norm(device):
    module = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
    parts = trainer(copy.deepcopy(module), device, example=X, accumulate=True)
    parts.accumulate(X[:5] + 9, LABELS[:5])
    parts.step(X[5:], LABELS[5:])
    module(X[:5] + 9)
    module(X[5:])
    for name in ("0.running_mean", "0.running_var"):
        np.testing.assert_allclose(parts.state_dict()[name], module.state_dict()[name], rtol=1e-5)


def test_sums_that_no_weight_can_make_right_are_refused():
    parts = trainer(to_model(TwoHeads(), X), accumulate=True)
    with pytest.raises(ValueError, match="several terms, and labels are ignored"):
        parts.accumulate(X, {"a": LABELS, "b": LABELS.masked_fill(LABELS == 1, -100)})
    parts.accumulate(X, {"a": LABELS})
    with pytest.raises(ValueError, match="targets for different outputs"):
        parts.step(X, {"b": LABELS})


def test_a_checkpoint_goes_on_with_the_same_masks_and_no_earlier_sums(device, tmp_path):
    def step(run):
        run.accumulate(X[:5], LABELS[:5])
        run.step(X[5:], LABELS[5:])

    model = to_model(nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 3)), X)
    unbroken = trainer(model, device, accumulate=True)
    step(unbroken)
    unbroken.save_checkpoint(tmp_path / "c")
    step(unbroken)

    resumed = trainer(model, device, accumulate=True)
    resumed.accumulate(9 * X, LABELS)
    with pytest.raises(ValueError, match="take their step first"):
        resumed.save_checkpoint(tmp_path / "other")
    resumed.load_checkpoint(tmp_path / "c")
    step(resumed)
    assert_same_state(resumed, unbroken)
