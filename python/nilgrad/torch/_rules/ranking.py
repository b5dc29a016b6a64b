"""Operators that pick elements by their order. As in PyTorch, NaN counts as the largest."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._graph import Graph
from .._nodes import Value
from .reductions import running
from .table import along, composite, primitive

# Up to so many, taking the largest again and again is cheaper than sorting.
_FEW = 16
Picked = tuple[Tensor, Tensor]


def _argument(op_type: str) -> Callable[..., Value]:
    def rule(g: Graph, out: Tensor, x: Tensor, dim: Any = None, keepdim: bool = False) -> Value:
        x = x.long() if x.dtype == torch.bool else x
        if dim is None or not x.dim():
            return g.op("Reshape", g.op(op_type, x.flatten(), axis=0), g.sizes(out.shape))
        return g.op(op_type, x, axis=dim, keepdims=int(keepdim))

    return rule


primitive("argmax")(_argument("ArgMax"))
primitive("argmin")(_argument("ArgMin"))


def _picked(x: Tensor, dim: int, index: Tensor, keepdim: bool) -> Picked:
    """Of equal elements, the one that is picked gets the whole gradient."""
    value = x.gather(dim, index)
    return (value, index) if keepdim else (value.squeeze(dim), index.squeeze(dim))


composite("max.dim")(lambda x, dim, keepdim=False: _picked(x, dim, x.argmax(dim, True), keepdim))
composite("min.dim")(lambda x, dim, keepdim=False: _picked(x, dim, x.argmin(dim, True), keepdim))


def _order(x: Tensor, dim: int, descending: bool) -> Tensor:
    """The indices that sort, by Batcher's network. Equal elements keep their order."""
    if not x.dim():
        return torch.zeros((), dtype=torch.int64)
    length = int(x.shape[dim])
    width = 1 << (length - 1).bit_length()
    keys = x.detach().float().movedim(dim, -1)
    # Among equal keys the rank decides, which puts NaN past infinity and the filling past all.
    ranks = torch.arange(length) + torch.where(keys.isnan(), -width if descending else width, 0)
    keys = torch.where(keys.isnan(), torch.inf, keys) * (-1 if descending else 1)
    keys = torch.nn.functional.pad(keys, (0, width - length), value=torch.inf)
    ranks = torch.nn.functional.pad(ranks, (0, width - length), value=2 * width)
    for level in range(1, width.bit_length()):
        for flip in [(1 << level) - 1, *(1 << bit for bit in reversed(range(level - 1)))]:
            partners = torch.tensor([at ^ flip for at in range(width)])
            their_keys = keys[..., partners]
            their_ranks = ranks[..., partners]
            is_after = (keys > their_keys) | ((keys == their_keys) & (ranks > their_ranks))
            swaps = is_after == (torch.arange(width) < partners)
            keys = torch.where(swaps, their_keys, keys)
            ranks = torch.where(swaps, their_ranks, ranks)
    return (ranks[..., :length] % width).movedim(-1, dim)


@composite("sort")
def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> Picked:
    return _picked(x, dim, _order(x, dim, descending), True)


@primitive("topk")
def _topk(
    g: Graph, out: Any, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    if x.dim() and k <= _FEW:
        return g.ops("TopK", 2, x, g.sizes([k]), axis=dim, largest=int(largest))
    order = _order(x, dim, largest)
    return _picked(x, dim, order.narrow(dim, 0, k) if x.dim() else order, True)


@composite("kthvalue")
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Picked:
    order = _order(x, dim, False)
    return _picked(x, dim, order.narrow(dim, k - 1, 1) if x.dim() else order, keepdim)


def _middle(skips_nan: bool) -> Callable[..., Picked]:
    def rule(x: Tensor, dim: int, keepdim: bool = False) -> Picked:
        numbers = (~x.isnan()).sum(dim, True)
        place = (numbers - 1).clamp(min=0) // 2
        if not skips_nan:
            place = torch.where(x.isnan().any(dim, True), numbers, place)
        return _picked(x, dim, _order(x, dim, False).gather(dim, place), keepdim)

    return rule


for _name, _rule in [("median", _middle(False)), ("nanmedian", _middle(True))]:
    composite(f"{_name}.dim")(_rule)
    composite(f"{_name}.default")(lambda x, rule=_rule: rule(x.flatten(), 0)[0])


def _running_extreme(wins: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Picked]:
    def join(earlier: Tensor, earlier_at: Tensor, later: Tensor, later_at: Tensor) -> Picked:
        is_later = wins(later, earlier) | later.isnan()
        return torch.where(is_later, later, earlier), torch.where(is_later, later_at, earlier_at)

    def rule(x: Tensor, dim: int) -> Picked:
        places = along(torch.arange(x.shape[dim]), x, dim) if x.dim() else torch.tensor(0)
        return _picked(x, dim, running(join, dim, x.detach(), places.expand(x.shape))[1], True)

    return rule


composite("cummax")(_running_extreme(torch.ge))
composite("cummin")(_running_extreme(torch.le))
