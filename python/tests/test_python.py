"""The module's own Python keeps its meaning under `wrap`, and no operator is left to PyTorch."""

import copy
import dataclasses
import functools
import inspect
import json
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from compare import assert_like_autograd
from nilgrad.torch import Unsupported, wrap

SCALE = 1.0


class Does(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.a = nn.Linear(4, 4)
        self.b = nn.Linear(4, 4)
        self.function = function

    def forward(self, x, *more):
        return self.function(self, x, *more)


@pytest.fixture
def x():
    return torch.randn(5, 4, generator=torch.Generator().manual_seed(0))


def fast_form(function):
    module = Does(function)
    return module, wrap(module, device="cpu")


def traces_of(fast):
    return sum(map(len, fast._nilgrad.engine.traces.values()))


def products_in_pytorch(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return [
        event.name
        for event in profile.events()
        if event.name in ("aten::mm", "aten::bmm", "aten::tanh_backward")
    ]


def test_globals_settings_and_new_hooks_are_followed(x, monkeypatch):
    module, fast = fast_form(lambda self, x: self.a(x) * SCALE / self.settings.heat)
    module.settings = types.SimpleNamespace(heat=1.0)
    fast(x)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    torch.testing.assert_close(fast(x), module(x))
    module.settings.heat = 0.1
    torch.testing.assert_close(fast(x), module(x))
    module.a.register_forward_hook(lambda _, __, y: y + 1)
    torch.testing.assert_close(fast(x), module(x))


def test_what_the_module_keeps_advances_and_has_a_gradient(x):
    def remember(self, x):
        self.h = torch.tanh(self.a(x) + self.h.detach())
        self.penalty = self.h.square().mean()
        self.heat *= 0.999
        return self.b(self.h) * self.heat

    module, fast = fast_form(remember)
    module.h = torch.zeros(5, 4)
    module.heat = 1.0
    plain = copy.deepcopy(module)
    for net in (fast, plain):
        for _ in range(4):
            (net(x).mean() + net.penalty).backward()
    torch.testing.assert_close((module.h, module.a.weight.grad), (plain.h, plain.a.weight.grad))
    assert module.heat == pytest.approx(plain.heat, rel=1e-14)


def test_any_object_can_come_in_and_go_out(x):
    pair = dataclasses.make_dataclass("Pair", ["first", "second"])
    module, fast = fast_form(lambda self, given: pair(self.a(given.first), given.second))
    got = fast(pair(x, "text"))
    torch.testing.assert_close(got.first, module.a(x))
    assert got.second == "text"


def test_layers_that_are_dropped_at_random_are_pytorchs_and_run_on_the_device(x):
    def drop_layers(self, x):
        for layer in (self.a, self.b):
            if torch.rand([]) < 0.5 or random.random() < 0.3:
                continue
            x = torch.tanh(layer(x))
        return x * 2

    module, fast = fast_form(drop_layers)
    runs = []
    for net in (fast, module):
        torch.manual_seed(1)
        random.seed(1)
        runs.append([net(x) for _ in range(12)])
    torch.testing.assert_close(*runs)
    assert len({y.sum().item() for y in runs[0]}) == 4
    for outputs, runs_in_pytorch in zip(runs, (False, True), strict=True):
        assert bool(products_in_pytorch(sum(y.sum() for y in outputs).backward)) == runs_in_pytorch


def test_an_annealed_float_is_not_traced_again(x):
    module, fast = fast_form(lambda self, x, heat: (self.a(x) / heat).clamp(max=1 - heat) * (1 - heat) ** 2)
    for heat in (0.1, 0.2, 0.3):
        fast(x, heat)
    before = traces_of(fast)
    for heat in (0.4, 0.99999):
        torch.testing.assert_close(fast(x, heat), module(x, heat), rtol=1e-5, atol=0)
    assert traces_of(fast) == before


def test_numpys_scalars_keep_their_digits(x):
    module, fast = fast_form(lambda self, x: self.a(x) / np.sqrt(x.shape[1]) * (1 - self.decay))
    for decay in (0.5, 0.99999):
        module.decay = np.float64(decay)
        torch.testing.assert_close(fast(x), module(x), rtol=1e-5, atol=0)


def test_threads_may_compile_at_once():
    module, fast = fast_form(lambda self, x: self.b(self.a(x).tanh()))
    inputs = [torch.randn(3, length, 4) for length in (2, 3, 4)]
    found = {}
    threads = [threading.Thread(target=lambda at=at: found.update({at: fast(inputs[at])})) for at in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close([found[at] for at in range(3)], [module(x) for x in inputs])


def test_it_passes_for_the_module(x):
    module = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    fast = wrap(module, device="cpu")
    assert isinstance(fast, nn.Sequential) and fast.__class__ is nn.Sequential and repr(fast) == repr(module)
    assert inspect.signature(fast.forward) == inspect.signature(module.forward)
    torch.testing.assert_close(fast[:2](x), module[:2](x))
    inner = fast.forward
    fast.forward = lambda x: 2 * inner(x)
    torch.testing.assert_close(fast(x), 2 * module[2](module[:2](x)))
    assert "Sweeps" in fast(x).grad_fn.name()


def test_an_unused_head_gets_no_gradient_and_a_logged_output_does_no_harm(x):
    def heads(self, x):
        h = self.a(x)
        return h.square().sum(), self.b(x), (h * (h > 0)).log().mean()

    module, fast = fast_form(heads)
    fast(x)[0].backward()
    assert module.b.weight.grad is None
    torch.testing.assert_close(module.a.weight.grad, torch.autograd.grad(module(x)[0], module.a.weight)[0])


@pytest.mark.parametrize(
    "returned", [lambda h: [h], lambda h: h.chunk(2, 1), lambda h: [h.t(), h], lambda h: [h.view(10, 2)]]
)
def test_returned_features_get_the_gradient_through_the_head(x, returned):
    def with_features(self, x):
        features = returned(self.a(x))
        return sum(part.sin().sum() for part in features) * self.b.bias, features

    gradients = []
    for net in fast_form(with_features):
        y, features = net(x)
        gradients.append(torch.autograd.grad(y.sum() + features[0].sum(), [*features, net.a.weight]))
    torch.testing.assert_close(*gradients)


def test_views_share_their_memory_across_a_break(x):
    def in_two_parts(self, x):
        h = self.a(x).t() * 2
        row = h[1]
        torch._dynamo.graph_break()
        row.mul_(3)
        h[0] += h[1]
        return h.t().contiguous().view(-1)

    assert_like_autograd(*fast_form(in_two_parts), x)


def test_shapes_may_depend_on_values(x):
    module, fast = fast_form(lambda self, x: self.b(self.a(x)[x[:, 0] > 0]).sum(0) * int((x > 0).sum()))
    for given in (x, -x, -x.abs()):
        assert_like_autograd(module, fast, given)


def test_infinities_pass_and_an_empty_batch_is_no_error(x):
    module, fast = fast_form(lambda self, x, mask: (self.a(x) + mask).softmax(1))
    mask = torch.tensor([0, -torch.inf, 0, 0])
    torch.testing.assert_close(fast(x, mask), module(x, mask))
    fast(x, mask).backward(torch.full((5, 4), torch.inf))
    assert not module.a.weight.grad.isfinite().all()
    module.zero_grad()
    fast(x[:0], mask).sum().backward()
    assert torch.equal(module.a.weight.grad, torch.zeros(4, 4))


def test_frozen_weights_are_followed_however_they_change(x):
    module, fast = fast_form(lambda self, x: self.b(self.a(x)) * (4 * self.b.bias).to(torch.int8))
    module.b.requires_grad_(False)
    changes = [
        lambda w: w.data.mul_(3),
        lambda w: setattr(w, "data", w.data + 1),
        lambda w: w.requires_grad_(),
    ]
    for change in changes:
        fast(x)
        change(module.b.weight)
        change(module.b.bias)
        assert_like_autograd(module, fast, x)
    module.b.requires_grad_(False)
    y = fast(x)
    module.b.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_weights_may_be_changed_where_autograd_does_not_look(x):
    def pruning(self, x):
        self.a.weight.data.clamp_(-0.2, 0.2)
        with torch.no_grad():
            self.b.weight[0] = 0
        return self.b(self.a(x))

    module, fast = fast_form(pruning)
    assert_like_autograd(module, fast, x)
    assert module.a.weight.max() == 0.2 and not module.b.weight[0].any()


def test_assertions_hold_and_large_integers_stay_exact(x):
    def hashing(self, x, ids):
        assert x.max() < 9, "too large"
        return self.a(x) * (ids * 31337 * 101 % 97)

    module, fast = fast_form(hashing)
    assert_like_autograd(module, fast, x, torch.arange(1000, 1004))
    module, fast = fast_form(hashing)
    with pytest.raises((AssertionError, RuntimeError), match="too large"):
        fast(x + 20, torch.arange(4))


def test_the_host_does_what_the_device_lacks_for_integers_and_for_new_memory(x):
    def odd_ones(self, x, ids):
        self.a.weight.data = self.a.weight.data * 0.5
        return self.a(x) * (ids & 1)

    assert_like_autograd(*fast_form(odd_ones), x, torch.arange(4))
    assert_like_autograd(*fast_form(lambda self, x, ids: self.a(x) * (ids & 1)), x, torch.arange(4))


def test_a_parametrization_may_be_added_afterwards(x):
    module = nn.Linear(4, 4)
    fast = nn.utils.parametrizations.weight_norm(wrap(module, device="cpu"))
    assert_like_autograd(module, fast, x)


def test_writes_at_an_edge_and_empty_parts_leave_one_graph(x):
    def edges(self, x):
        h = self.a(x)
        h[0] = h[-1] * 2
        return torch.cat([h, h[:, 4:]], 1)

    module, fast = fast_form(edges)
    assert_like_autograd(module, fast, x)
    assert traces_of(fast) == 1


def test_autocast_holds_only_while_it_is_on(x):
    module, fast = fast_form(lambda self, x: self.a(x))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(fast(x), module(x))
    torch.testing.assert_close(fast(x), module(x))


def test_a_checkpoint_inside_is_followed(x):
    assert_like_autograd(*fast_form(lambda self, x: self.b(checkpoint(self.a, x, use_reentrant=False))), x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_moves_batch_norms_statistics_again_in_the_backward_pass(reentrant, x):
    module = Does(lambda self, x: checkpoint(self.norm, self.a(x), use_reentrant=reentrant).tanh())
    module.norm = nn.BatchNorm1d(module.a.out_features)
    assert_like_autograd(module, wrap(module, device="cpu"), x)
    assert module.norm.num_batches_tracked == 2


def test_a_dispatch_mode_sees_no_product(x):
    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            heard.add(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    heard = set()
    module, fast = fast_form(lambda self, x: self.b(self.a(x).tanh()))
    with Listener():
        y = fast(x)
    torch.testing.assert_close(y, module(x))
    assert heard and not heard & {"addmm", "tanh"}
    lone = traces_of(fast)
    fast(x)
    assert traces_of(fast) == lone + 1, "afterwards it is one graph"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda fast, x: fast.double()(x.double()), "float64"),
        (lambda fast, x: torch.autograd.functional.jacobian(fast, x, vectorize=True), "vectorize"),
        (lambda fast, x: torch.func.vmap(fast)(x), "vmap"),
        (lambda fast, x: torch.func.grad(lambda x: fast(x).sum())(x), "grad"),
    ],
)
def test_what_would_differ_is_refused(x, call, cause):
    with pytest.raises(Unsupported, match=cause):
        call(wrap(nn.Linear(4, 4), device="cpu"), x)


def device_bytes(fast):
    solvers = fast._nilgrad.engine.solvers._compiled.values()
    return max(json.loads(compiled.solver.statistics())["device_bytes"] for compiled in solvers)


def test_a_modules_own_checkpointing_lowers_the_memory():
    def blocks(self, x, call):
        for _ in range(16):
            x = call(lambda x: x + self.b(self.a(x).tanh().sin()).tanh(), x)
        return x

    x, sizes = torch.randn(20, 500, 4), []
    for call in [lambda block, x: block(x), functools.partial(checkpoint, use_reentrant=False)]:
        module, fast = fast_form(functools.partial(blocks, call=call))
        assert_like_autograd(module, fast, x)
        sizes.append(device_bytes(fast))
    assert sizes[1] < 0.6 * sizes[0]


def test_frozen_weights_in_bf16_stay_so():
    module = nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 512).requires_grad_(False)).bfloat16()
    exact, fast, x = copy.deepcopy(module).float(), wrap(module, device="cpu"), torch.randn(2, 8).bfloat16()
    fast(x).float().sum().backward()
    exact(x.float()).sum().backward()
    torch.testing.assert_close(module[0].weight.grad, exact[0].weight.grad.bfloat16())
    assert device_bytes(fast) < 3 * 512 * 512
