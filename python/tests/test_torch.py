"""`wrap`, `torch.compile`, `export` and a module's Trainer, against autograd."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nilgrad
from compare import assert_close, assert_like_autograd, run
from nilgrad.torch import Unsupported, to_model, wrap


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Of(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.fc, self.function = nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(self.fc(x))


class Edges(nn.Module):
    """All that ONNX alone would differentiate otherwise. The first rows of `x` are zeros and sixes."""

    def __init__(self):
        super().__init__()
        self.fc, self.frozen, self.table = nn.Linear(4, 4), nn.Linear(4, 4), nn.Embedding(5, 4, padding_idx=2)
        self.frozen.requires_grad_(False)
        self.scale, self.ones = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.ones(4))

    def forward(self, x, ids):
        h, exact = self.frozen(self.fc(x)) * self.scale, x * self.ones
        with torch.no_grad():
            peak = h.abs().amax(1, keepdim=True)
        flat = [
            exact.std(1),
            exact.norm(dim=1),
            exact.norm(3, 1),
            exact.max(1).values,
            torch.std_mean(exact, 1)[0],
        ]
        return {
            "through": h + (h.round() - h).detach() + h.data * h / peak,
            "bounds": torch.cat([F.relu6(exact), F.hardtanh(exact * 1, 0.0, 6.0, inplace=True)], 1),
            "clamps": torch.cat(
                [exact.clamp(min=0), exact.clamp(0, 6), exact.clamp_max(6), exact.clamp(exact.flip(1))], 1
            ),
            "pool": F.adaptive_max_pool1d(exact[:, None], 1),
            "zeros": torch.stack(flat, 1),
            "padding": self.table(ids),
        }


def edges():
    x = torch.cat([torch.zeros(1, 4), torch.full((1, 4), 6.0), torch.randn(3, 4)])
    return Edges(), (x, torch.tensor([2, 2, 1, 0, 4]))


def convolutional():
    stage = [nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU6(inplace=True)]
    return nn.Sequential(*stage, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))


def test_autograds_meaning_holds_in_wrap(device):
    module, example = edges()
    assert_like_autograd(module, wrap(module, example, device), *example)
    assert module.frozen.weight.grad is None


def test_autograds_meaning_holds_in_an_export(device, tmp_path):
    module, example = edges()
    nilgrad.torch.export(module, example, tmp_path / "m.onnx")
    outputs, want, _ = run(copy.deepcopy(module).double(), example, {}, torch.float64)
    seeds = [torch.randn(y.shape, generator=torch.Generator().manual_seed(1)) for y in outputs.values()]
    solver = nilgrad.Solver(nilgrad.Model.load(tmp_path / "m.onnx"), None, device=device)
    got = solver.gradients(
        dict(zip(["input_0", "input_1"], example, strict=True)),
        dict(zip(module(*example), seeds, strict=True)),
    )
    trained = {name: want[name] for name, x in module.named_parameters() if x.requires_grad}
    assert_close({name: torch.from_numpy(x) for name, x in got.items()}, trained)


def test_onnx_runtime_runs_an_export(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    module, x = Of(lambda h: h + (h.round() - h).detach()), torch.randn(5, 4)
    nilgrad.torch.export(module, (x[:1],), tmp_path / "m.onnx")
    (got,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"input": x.numpy()})
    assert torch.allclose(torch.from_numpy(got), module(x))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return -g


def hooked():
    module = Of(torch.tanh)
    module.fc.register_full_backward_hook(lambda _, inputs, __: (3 * inputs[0],))
    return module


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Of(Reversed.apply), "Reversed is a torch.autograd.Function"),
        (lambda: Of(lambda h: (h.register_hook(torch.neg), h * h)[1]), "register_hook"),
        (lambda: Of(lambda h: (h.data.clamp_(0, 1), h)[1]), "in place"),
        (lambda: Of(lambda h: h.mode(1).values), "(?s)mode.*test_torch.py.*h.mode"),
    ],
)
def test_what_a_file_cannot_hold_is_named_and_wrap_follows_or_names_it(make, cause):
    module = make()
    with pytest.raises(Unsupported, match=cause):
        to_model(module, (torch.randn(3, 4),))
    torch.compiler.reset()
    try:
        assert_like_autograd(module, wrap(module, device="cpu"), torch.randn(3, 4))
    except Unsupported as refusal:
        assert re.search(cause, str(refusal))


def test_a_modules_backward_hook_runs_and_no_file_can_hold_it():
    module = hooked()
    with pytest.raises(Unsupported, match="fc has a backward hook"):
        to_model(module, (torch.randn(3, 4),))
    assert_like_autograd(module, wrap(module, device="cpu"), torch.randn(3, 4))


def test_it_follows_modes_sizes_and_weights(device):
    module = convolutional()
    fast, optimizer = wrap(module, device=device), torch.optim.SGD(module.parameters(), 0.1)
    assert list(fast.state_dict()) == list(module.state_dict())
    assert_like_autograd(module, fast.eval(), torch.zeros(2, 3, 5, 5))
    for mode, rows, side in [(True, 4, 5), (False, 3, 5), (True, 6, 5), (True, 4, 7), (True, 3, 6)]:
        assert_like_autograd(module, fast.train(mode), torch.randn(rows, 3, side, side))
        optimizer.step()
        module[0].weight.data.mul_(1.1)
    assert module[1].num_batches_tracked == 4


def test_two_calls_before_one_backward_add_up(device):
    module = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))
    exact, (a, b) = copy.deepcopy(module).double(), torch.randn(2, 5, 4)
    for net, dtype in [(wrap(module, device=device), torch.float32), (exact, torch.float64)]:
        for _ in range(2):
            first, second = net(a.to(dtype)), net(b.to(dtype))
            with torch.no_grad():
                assert not net(b.to(dtype)).requires_grad
            (first * second).square().sum().backward()
    assert_close(*({name: x.grad for name, x in net.named_parameters()} for net in (module, exact)))
    assert_close(module.state_dict(), exact.state_dict())


def test_dropout_keeps_each_calls_mask_for_its_gradient(device):
    fast = wrap(nn.Sequential(nn.Dropout(0.5), nn.Dropout1d(0.25)), device=device)
    x = torch.ones(4, 30, 20, requires_grad=True)
    first, second = fast(x), fast(x)
    assert not torch.equal(first, second) and 0.25 < (first > 0).float().mean() < 0.5
    assert all(torch.equal(torch.autograd.grad(y.sum(), x)[0], y) for y in (first, second))
    assert torch.equal(fast.eval()(x), x)


def test_a_changed_attribute_is_followed():
    module = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1))
    fast = wrap(module, (torch.randn(3, 4),), "cpu")
    module[1].negative_slope = 0.7
    assert_like_autograd(module, fast, torch.randn(3, 4))


def test_pytorch_forms_no_product():
    from torch.utils.flop_counter import FlopCounterMode

    x = torch.randn(4, 3, 5, 5)
    fast = wrap(convolutional(), (x,), "cpu")
    with FlopCounterMode(display=False) as counter:
        fast(x).sum().backward()
    assert counter.get_total_flops() == 0 and fast.get_parameter("0.weight").grad.norm() > 0


def test_the_back_end_of_torch_compile(device):
    torch.compiler.reset()
    module = convolutional()
    fast = torch.compile(
        module, backend="nilgrad", options={"device": device.info.backend.replace("vulkan", "gpu")}
    )
    for rows in (4, 6):
        x = torch.randn(rows, 3, 5, 5)
        want = run(copy.deepcopy(module).double(), (x,), {}, torch.float64)
        for got, own in zip(run(fast, (x,), {}, torch.float32), want, strict=True):
            assert_close(
                {str(name).removeprefix("_orig_mod."): y for name, y in got.items()},
                {str(name): y for name, y in own.items()},
            )
    assert "Sweeps" in type(fast(x).grad_fn).__name__


def test_a_trainer_takes_a_module_and_gives_its_state_dict(device):
    module, x, y = convolutional(), torch.randn(8, 3, 5, 5), torch.arange(8) % 3
    module[5].bias.requires_grad_(False)
    trainer = nilgrad.Trainer(module, "cross-entropy", 8, device, optimizer="sgd", lr=0.1, example=(x,))
    exact = copy.deepcopy(module).double()
    optimizer = torch.optim.SGD(exact.parameters(), 0.1, momentum=0.9)
    for _ in range(5):
        trainer.step(x, y)
        optimizer.zero_grad()
        F.cross_entropy(exact(x.double()), y).backward()
        optimizer.step()
    module.load_state_dict(trainer.state_dict())
    assert_close(
        *(
            {name: x for name, x in net.state_dict().items() if x.is_floating_point()}
            for net in (module, exact)
        )
    )
