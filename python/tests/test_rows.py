"""The audit of rows, against autograd in float64."""

import csv

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import decoders
import nilgrad
from nilgrad.torch import to_model


def by_autograd(module, losses, test_loss):
    def gradient(loss):
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(module.parameters()))])

    rows = torch.stack([gradient(loss) for loss in losses])
    return {
        "loss": torch.stack(losses).detach(),
        "gradient_norm": rows.norm(dim=1),
        "influence": rows @ gradient(test_loss),
    }


def assert_columns_agree(got, want):
    for name, column in want.items():
        assert np.linalg.norm(np.array(got[name], float) - column.numpy()) <= 1e-4 * column.norm(), name


NETWORKS = {
    "dense": ((20,), lambda: [nn.Linear(20, 32), nn.Tanh()], 32),
    "convolutional": (
        (3, 8, 8),
        lambda: [nn.Conv2d(3, 24, 3), nn.BatchNorm2d(24), nn.ReLU(), nn.Conv2d(24, 32, 3, 2), nn.Flatten()],
        128,
    ),
    "transformer": (
        (6, 32),
        lambda: [nn.TransformerEncoderLayer(32, 4, 64, 0, batch_first=True), nn.Flatten()],
        192,
    ),
}


@pytest.mark.parametrize("kind", NETWORKS)
def test_norms_and_influences(kind, device):
    torch.manual_seed(0)
    shape, layers, width = NETWORKS[kind]
    module = nn.Sequential(*layers(), nn.Linear(width, 5)).eval()
    x, y = torch.randn(12, *shape), torch.randint(5, (12,))
    data, test = (x[:7].numpy(), y[:7].numpy()), (x[7:].numpy(), y[7:].numpy())
    got = nilgrad.audit_rows(to_model(module, x), *data, "cross-entropy", test=test, device=device)

    module, x = module.double(), x.double()
    losses = [cross_entropy(module(x[row : row + 1]), y[row : row + 1]) for row in range(7)]
    assert_columns_agree(vars(got), by_autograd(module, losses, cross_entropy(module(x[7:]), y[7:])))
    assert sorted(got.ranking) == list(range(7))


def test_a_model_that_mixes_its_rows_is_refused():
    module, x = nn.Sequential(nn.Linear(3, 3), nn.Softmax(dim=0)), torch.randn(4, 3)
    with pytest.raises(ValueError, match="mixes its rows"):
        nilgrad.audit_rows(to_model(module, x), x.numpy(), x.numpy(), "mse", device="cpu")


def test_each_conversation_is_a_row(command):
    folder = command.folder
    chats, tests = decoders.chats(6, 0), decoders.chats(3, 1)
    decoders.write_chats(folder / "chats.jsonl", chats)
    decoders.write_chats(folder / "test.jsonl", tests)
    model, tokenizer = decoders.make("llama", folder / "model")
    report = command.run("audit model --input chats.jsonl --test-input test.jsonl --rows rows.csv", "cpu")

    losses = [decoders.loss_of(model, tokenizer, [chat])[0] for chat in chats]
    want = by_autograd(model, losses, decoders.loss_of(model, tokenizer, tests)[0])
    rows = list(csv.DictReader((folder / "rows.csv").read_text().splitlines()))
    assert_columns_agree({name: [row[name] for row in rows] for name in want}, want)
    first = report["suspects"][0]
    assert chats[first["row"]][-1]["content"] in first["text"]

    alone = nilgrad.audit_chats(folder / "model", folder / "chats.jsonl", device="cpu")
    assert alone.influence is None
    assert_columns_agree(vars(alone), {"gradient_norm": want["gradient_norm"]})
