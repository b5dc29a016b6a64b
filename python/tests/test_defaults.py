"""What an export and a Trainer do with no option set."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import nilgrad
from nilgrad.torch import to_model

SAMPLE = Path(__file__).parents[2] / "tests/fixtures/formats/operators-1.onnx"
X, LABELS = torch.randn(8, 4, generator=torch.Generator().manual_seed(0)), torch.arange(8) % 3


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


def test_an_export_keeps_dropout_and_takes_the_loss_from_before_its_softmax():
    module = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.5), nn.Linear(6, 3), nn.Softmax(-1)).eval()
    model = to_model(module, (X,))
    assert vars(model.summary().operations)["Dropout"] == 1
    assert not module.training
    got = nilgrad.Solver(model, "cross-entropy", device="cpu").gradients(X, LABELS)
    nn.functional.cross_entropy(module[:3](X), LABELS).backward()
    np.testing.assert_allclose(got["0.weight"], module[0].weight.grad, atol=1e-6)


def test_a_training_mode_that_no_file_can_hold_still_leaves_its_dropout_layers():
    module = nn.Sequential(nn.Linear(4, 3), Noisy(), nn.Dropout(0.5))
    with pytest.warns(UserWarning, match="only its dropout layers"):
        assert b"Dropout" in to_model(module, (X,)).to_onnx()


def test_a_trainer_moves_the_statistics_of_the_norms_that_learn_and_no_others():
    module = nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(3)), nn.Linear(4, 3))
    module[0].requires_grad_(False)
    module[1].eval()
    trainer = nilgrad.Trainer(module, "cross-entropy", device="cpu", example=(X,))
    trainer.step(X, LABELS)
    module[0].eval()
    loss = nn.functional.cross_entropy(module(X), LABELS)
    assert trainer.progress().loss == pytest.approx(loss.item(), rel=1e-5)
    state = trainer.state_dict()
    for name in (f"{layer}.running_mean" for layer in range(3)):
        np.testing.assert_allclose(state[name], module.state_dict()[name], atol=1e-6)


def test_options_that_would_have_no_effect_are_refused():
    model = nilgrad.Model.load(SAMPLE)
    with pytest.raises(ValueError, match="takes no mode"):
        nilgrad.Predictor(model, device="cpu", mode="train")
    with pytest.raises(ValueError, match="momentum goes with sgd"):
        nilgrad.Trainer(model, "mse", device="cpu", momentum=0.5)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on the address space")
def test_data_too_large_for_the_host_raises_memory_error():
    code = f"""
import resource, numpy as np, nilgrad
model = nilgrad.Model.load({str(SAMPLE)!r})
trainer = nilgrad.Trainer(model, "cross-entropy", device="cpu")
x = np.zeros((2**28 // model.summary().input.shape[0], *model.summary().input.shape), np.float32)
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29,) * 2)
for call in (lambda: trainer.predict(x), lambda: trainer.fit(x, x[:, 0])):
    try:
        call()
    except MemoryError as error:
        print(error)
print(trainer.predict(x[:2]).shape[0])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.count("the host is out of memory") == 2
    assert done.stdout.endswith("2\n")
