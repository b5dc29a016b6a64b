"""Compares a module's results through nilgrad with autograd's in float64."""

import copy

import torch
from torch.utils import _pytree as pytree


def loss_of(result):
    outputs = [y for y in pytree.tree_leaves(result) if isinstance(y, torch.Tensor) and y.requires_grad]
    seeds = (torch.randn(y.shape, generator=torch.Generator().manual_seed(1)) for y in outputs)
    return sum((y * seed.to(y.dtype)).sum() for y, seed in zip(outputs, seeds, strict=True))


def run(module, args, kwargs, dtype):
    """The outputs, the gradients and the buffers, by name."""

    def convert(x):
        return x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x

    args, kwargs = pytree.tree_map_only(torch.Tensor, convert, (args, kwargs))
    module.zero_grad()
    result = module(*args, **kwargs)
    loss_of(result).backward()
    outputs, inputs = (
        [x for x in pytree.tree_leaves(tree) if torch.is_tensor(x)] for tree in (result, (args, kwargs))
    )
    sources = {**dict(module.named_parameters()), **{f"input {at}": x for at, x in enumerate(inputs)}}
    gradients = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in sources.items()}
    return dict(enumerate(outputs)), gradients, dict(module.named_buffers())


def assert_close(got, want):
    """Each within 1e-4 of its own norm, or of a hundredth of the largest. Returns the worst error."""
    assert got.keys() == want.keys()
    largest, worst = max((float(x.detach().double().norm()) for x in want.values()), default=0), 0.0
    for name, x in want.items():
        assert got[name].shape == x.shape, name
        error, size = (float(own.detach().double().norm()) for own in (got[name].double() - x.double(), x))
        worst = max(worst, error / (size + 0.01 * largest) if error else 0)
        assert error <= 1e-4 * (size + 0.01 * largest), f"{name} is off by {error}, of {size}"
    return worst


def assert_like_autograd(module, fast, *args, **kwargs):
    want = run(copy.deepcopy(module).double(), args, kwargs, torch.float64)
    return max(assert_close(*pair) for pair in zip(run(fast, args, kwargs, torch.float32), want, strict=True))
