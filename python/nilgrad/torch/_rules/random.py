"""Dropout in a graph draws its masks on the device. All other random numbers are PyTorch's, which the host
draws."""

from typing import Any

import torch
from torch import Tensor

from .._errors import Unsupported
from .._graph import Graph
from .table import composite, direct, primitive

aten = torch.ops.aten
# A tensor among their arguments gives only the shape.
_DRAWS = "rand randn randint randperm rand_like randn_like randint_like uniform normal_functional exponential"
_DRAWS += " cauchy geometric log_normal random"


def _drawn(g: Graph, op: Any, *args: Any, **kwargs: Any) -> Any:
    if g.is_file:
        raise Unsupported("a file can hold no random numbers but dropout's")
    if op._schema.is_mutable or any(isinstance(x, Tensor) for x in args[1:]):
        return NotImplemented
    example = g.unseen(op, *args, **kwargs)
    like = [(x.shape, x.stride(), x.dtype) for x in args[:1] if isinstance(x, Tensor)]
    numbers = [float(x) if isinstance(x, torch.SymFloat) else x for x in args[len(like) :]]

    def draw(_: Any) -> Any:
        return op(
            *(torch.empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in like),
            *numbers,
            **kwargs,
        )

    return g.bind(example, g.host(example, draw))


direct(*_DRAWS.split())(_drawn)


@direct("normal")
def _normal(g: Graph, op: Any, mean: Any, std: Any = 1, size: Any = None, **kwargs: Any) -> Any:
    shapes = [x.shape for x in (mean, std) if isinstance(x, Tensor)]
    found = torch.randn(torch.broadcast_shapes(*shapes) if size is None else size, **kwargs) * std + mean
    # PyTorch gives the mean and the deviation a gradient of 0.
    return found.detach()


@direct("dropout", "feature_dropout")
def _dropout(g: Graph, op: Any, x: Tensor, p: Any, train: bool) -> Any:
    if not train or p == 0:
        return x
    if p == 1:
        return x * 0
    if op is aten.feature_dropout.default:
        return x * torch.dropout(x.new_ones([*x.shape[:2], *[1] * (x.dim() - 2)]), p, True)
    if g.is_lone:
        return x * aten.bernoulli.p(x, 1 - p) / (1 - p)
    return aten.native_dropout(x, p, True)[0]


@primitive("native_dropout")
def _native_dropout(g: Graph, out: Any, x: Tensor, p: Any, train: Any) -> Any:
    if train is False or not 0 < p < 1:
        return NotImplemented
    kept = g.op("Dropout", x, g.constant(float(p), torch.float32))
    return [kept, g.op("Cast", kept, to=g.type_of(torch.bool))]


@direct("bernoulli")
def _bernoulli(g: Graph, op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Stochastic depth draws this, so a file has it as dropout."""
    if op is not aten.bernoulli.p:
        return NotImplemented
    if g.is_file:
        return torch.dropout(torch.ones_like(x), 1 - args[0], True) * args[0]
    return _drawn(g, op, x, *args, **kwargs)


@composite("bernoulli.default", "bernoulli.Tensor")
def _bernoulli_of(x: Tensor, p: Tensor | None = None, generator: Any = None) -> Tensor:
    return torch.rand(x.shape, generator=generator) < (x if p is None else p)


@composite("multinomial")
def _multinomial(weights: Tensor, count: int, replacement: bool = False, generator: Any = None) -> Tensor:
    """Each class waits an exponential time, at the rate of its weight, and the first win."""
    if not replacement or count == 1:
        return (weights / torch.empty_like(weights).exponential_(generator=generator)).topk(count).indices
    totals = weights.cumsum(-1)
    drawn = torch.rand(*weights.shape[:-1], count, 1, generator=generator) * totals[..., None, -1:]
    return (totals[..., None, :-1] <= drawn).sum(-1)
