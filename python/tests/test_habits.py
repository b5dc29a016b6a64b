"""What PyTorch's users do around a module, with `wrap` in its place."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from compare import assert_like_autograd
from nilgrad.torch import Unsupported, to_model, wrap


class Does(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.fc, self.function, self.factor = nn.Linear(4, 4), function, (2.0,)
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x):
        return self.function(self, x)


def test_a_first_call_in_inference_mode_does_not_stop_training():
    module = nn.Linear(4, 4)
    fast, x = wrap(module, device="cpu"), torch.ones(3, 4)
    with torch.inference_mode():
        fast(x * 1)
    fast(x).sum().backward()
    assert torch.equal(module.weight.grad, torch.full((4, 4), 3.0))


def test_an_input_that_is_changed_in_place_is_changed_for_the_caller():
    fast, x = wrap(Does(lambda _, h: h.mul_(2) + 1), device="cpu"), torch.ones(3, 4, requires_grad=True)
    h = x * 1
    (fast(h) + h).sum().backward()
    assert torch.equal(x.grad, torch.full((3, 4), 4.0))
    assert len(to_model(nn.ReLU(inplace=True), (x,)).summary().outputs) == 1


def test_the_compiler_may_cut_the_graph():
    def cut(own, x):
        h = own.fc(x)
        if h.sum() > -1e9:
            h.relu_()
        if own.fc.bias.sum() > -1e9:
            h = h * 2
        return h

    module, x = Does(cut), torch.randn(5, 4)
    fast = torch.compile(module, backend="nilgrad", options={"device": "cpu"})
    got, want = (torch.autograd.grad(net(x).square().sum(), module.fc.weight)[0] for net in (fast, module))
    assert torch.allclose(got, want, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gets_the_same_mask_again(reentrant, device):
    fast, x = wrap(nn.Dropout(0.5), device=device), torch.ones(4, 30, requires_grad=True)
    for _ in range(2):
        x.grad = None
        y = checkpoint(lambda own: fast(own) ** 2, x, use_reentrant=reentrant)
        y.sum().backward()
        assert y.any() and torch.equal(x.grad, 2 * y)


def test_two_calls_with_one_seed_keep_their_own_gradients():
    fast = wrap(nn.Sequential(nn.Dropout(0.5), nn.Tanh()), device="cpu")
    x, outputs = torch.ones(4, 30, requires_grad=True), []
    for factor in (1, 0.1):
        torch.manual_seed(0)
        outputs.append(fast(x * factor))
    y = outputs[0]
    assert torch.equal(y == 0, outputs[1] == 0)
    assert torch.allclose(torch.autograd.grad(y.sum(), x)[0], 2 * (1 - y * y) * (y != 0), atol=1e-5)


def test_a_buffer_may_get_a_new_tensor():
    def centred(own, x):
        own.mean = 0.9 * own.mean + 0.1 * x.mean(0).detach()
        return own.fc(x - own.mean)

    module = Does(centred)
    fast = wrap(module, device="cpu")
    for _ in range(2):
        assert_like_autograd(module, fast, torch.randn(3, 4))


def test_changes_to_the_module_are_followed_from_either_side():
    module = Does(lambda own, x: own.fc(x) * own.factor[0])
    fast, x = wrap(module, device="cpu"), torch.randn(3, 4)
    assert torch.allclose(fast(x), module.fc(x) * 2, atol=1e-5)
    fast.factor = (5.0,)
    assert torch.allclose(fast(x), module.fc(x) * 5, atol=1e-5)
    module.function = lambda own, x: own.fc(x).sin()
    assert torch.allclose(fast(x), module.fc(x).sin(), atol=1e-5)
    assert not module.eval().training and not fast.training


def test_untied_weights_are_followed():
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    module[1].weight = module[0].weight
    fast = wrap(module, (torch.randn(3, 4, requires_grad=True),), "cpu")
    fast[1].weight = nn.Parameter(torch.randn(4, 4))
    assert_like_autograd(module, fast, torch.randn(3, 4))


def test_a_copy_has_weights_of_its_own():
    fast, x = wrap(nn.Linear(4, 4), device="cpu"), torch.randn(3, 4)
    want, copies = fast(x), [copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))]
    nn.init.zeros_(fast.weight)
    assert all(torch.equal(own(x), want) for own in copies)


def test_recurrent_layers_and_masked_transformers():
    module = nn.GRU(2, 3)
    fast = wrap(module, device="cpu")
    for _ in range(2):
        assert_like_autograd(module, fast, torch.randn(3, 2, 2))
    module = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 1)
    mask = torch.ones(3, 3, dtype=torch.bool).triu(1)
    assert_like_autograd(module, wrap(module, device="cpu"), torch.randn(2, 3, 4), mask)


def test_a_dropout_that_is_switched_off_stays_off_in_training():
    module = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5).eval())
    assert b"Dropout" not in to_model(module, (torch.ones(2, 4),), training=True).to_onnx()
    assert b"Dropout" in to_model(module.train(), (torch.ones(2, 4),), training=True).to_onnx()


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (Does(lambda own, x: x * own.count.add_(1)), "changes count in place"),
        (Does(lambda _, x: x if x.sum() > 0 else -x), "depends on a tensor's values"),
        (nn.BatchNorm1d(4, momentum=None), "momentum=None"),
    ],
)
def test_what_would_go_stale_is_followed_by_wrap_and_named_by_an_export(module, cause):
    fast = wrap(module, (torch.ones(3, 4),), "cpu")
    for sign in (1, -1, 1):
        assert_like_autograd(module, fast, sign * torch.rand(3, 4))
    with pytest.raises(Unsupported, match=cause):
        to_model(module, (torch.ones(3, 4),), training=True)


def test_log_sigmoid_and_logaddexp_do_not_overflow():
    module = Does(lambda _, x: nn.functional.logsigmoid(x) + torch.logaddexp(x, -x[:, :1]))
    x = torch.tensor([[-100.0, 100.0, 0.0, 1.5], [100.0, -100.0, 30.0, -0.5]])
    assert_like_autograd(module, wrap(module, device="cpu"), x)
