"""Reading and writing at indices. An index that PyTorch refuses is an error here too."""

from typing import Any

import torch
from torch import Tensor

from .._errors import Unsupported
from .._graph import Graph
from .._nodes import Value
from .table import along, composite, direct, primitive

aten = torch.ops.aten
_REDUCTIONS = {"sum": "add", "add": "add", "amax": "max", "amin": "min", None: "none"}


@direct("nonzero")
def _nonzero(g: Graph, op: Any, mask: Tensor) -> Tensor:
    places = g.known_numbers(mask if mask.dtype == torch.bool else mask != 0).nonzero()
    return torch.tensor([part.tolist() for part in places], dtype=torch.int64).t()


def _without_masks(indices: list[Any]) -> list[Any]:
    found: list[Any] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        found += index.nonzero().unbind(1) if is_mask else [index]
    return found


def _has_mask(indices: list[Any]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


@direct("index")
def _masked_index(g: Graph, op: Any, x: Tensor, indices: list[Any]) -> Any:
    return op(x, _without_masks(indices)) if _has_mask(indices) else NotImplemented


@direct("masked_select")
def _masked_select(g: Graph, op: Any, x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


def _in_front(x: Tensor, indices: list[Any]) -> tuple[list[int], Tensor, int]:
    """The order of axes that puts the indexed ones first, the tuples of indices, and where PyTorch puts their
    axes."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    tuples = torch.stack(torch.broadcast_tensors(*(indices[axis].long() for axis in axes)), -1)
    are_neighbours = axes[-1] - axes[0] == len(axes) - 1
    return (
        axes + [axis for axis in range(x.dim()) if axis not in axes],
        tuples,
        axes[0] if are_neighbours else 0,
    )


@primitive("index.Tensor", "_unsafe_index")
def _index(g: Graph, out: Tensor, x: Tensor, indices: list[Any]) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1:
        return g.op("Gather", x, g.cast(given[0][1], torch.int64), axis=given[0][0])
    order, tuples, place = _in_front(x, indices)
    found = g.op("GatherND", x.permute(order), tuples)
    rank = tuples.dim() - 1
    moved = [*range(rank, rank + place), *range(rank), *range(rank + place, out.dim())]
    return g.op("Transpose", found, perm=moved) if place and rank else found


@primitive("index_put", "_unsafe_index_put")
def _index_put(
    g: Graph, out: Tensor, x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False
) -> Any:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if _has_mask(indices) and len(given) == 1 and values.numel() == 1:
        axis, mask = given[0]
        mask = mask[(..., *[None] * (x.dim() - axis - mask.dim()))]
        return torch.where(mask.bool(), values.reshape(()).to(x.dtype) + (x if accumulate else 0), x)
    order, tuples, place = _in_front(x, _without_masks(indices))
    if tuples.numel() == 0:
        return torch.where(x.new_zeros((), dtype=torch.bool), values.sum(), x)
    rest = [x.shape[axis] for axis in order[tuples.shape[-1] :]]
    rank = tuples.dim() - 1
    shape = [*rest[:place], *tuples.shape[:-1], *rest[place:]]
    values = values.reshape(values.shape[max(values.dim() - len(shape), 0) :]).to(x.dtype).expand(shape)
    values = values.movedim(list(range(place, place + rank)), list(range(rank)))
    written = g.op("ScatterND", x.permute(order), tuples, values, reduction="add" if accumulate else "none")
    return g.op("Transpose", written, perm=[order.index(axis) for axis in range(x.dim())])


@primitive("index_select")
def _index_select(g: Graph, out: Tensor, x: Tensor, dim: int, index: Tensor) -> Value:
    if not x.dim():
        return g.read(x)
    return g.op("Gather", x, g.cast(index.reshape(-1), torch.int64), axis=dim, from_start=True)


@primitive("gather")
def _gather(g: Graph, out: Tensor, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Value:
    found = g.op("GatherElements", torch.atleast_1d(x), torch.atleast_1d(index), axis=dim, from_start=True)
    return found if out.dim() else g.op("Squeeze", found)


@primitive("scatter")
def _scatter(
    g: Graph, out: Tensor, x: Tensor, dim: int, index: Tensor, source: Any, reduce: Any = None
) -> Value:
    if reduce not in _REDUCTIONS:
        raise Unsupported("the device has no scatter that multiplies")
    index = torch.atleast_1d(index)
    source = torch.atleast_1d(source) if isinstance(source, Tensor) else x.new_full(index.shape, source)
    if source.shape != index.shape:
        source = source[tuple(slice(length) for length in index.shape)]
    settings = {"axis": dim, "reduction": _REDUCTIONS[reduce], "from_start": True}
    written = g.op("ScatterElements", torch.atleast_1d(x), index, source, **settings)
    return written if out.dim() else g.op("Squeeze", written)


primitive("scatter_add")(lambda g, out, x, dim, index, source: _scatter(g, out, x, dim, index, source, "add"))


@primitive("scatter_reduce")
def _scatter_reduce(
    g: Graph,
    out: Tensor,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    include_self: bool = True,
) -> Any:
    if reduce == "mean":
        sums = x.scatter_reduce(dim, index, source, "sum", include_self=include_self)
        counts = torch.ones_like(x).scatter_reduce(
            dim, index, x.new_ones(index.shape), "sum", include_self=include_self
        )
        return sums.div(counts, rounding_mode=None if x.is_floating_point() else "floor")
    if not include_self:
        far = torch.inf if x.is_floating_point() else 2**24 - 1
        x = x.scatter(dim, index, {"amax": -far, "amin": far}.get(reduce, 0))
    return _scatter(g, out, x, dim, index, source, reduce)


def _spread(index: Tensor, source: Tensor, dim: int) -> Tensor:
    return along(index.long(), source, dim).expand(source.shape) if source.dim() else index.reshape(())


@composite("index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Tensor:
    return x.scatter_add(dim, _spread(index, source, dim), source if alpha == 1 else source * alpha)


composite("index_copy")(lambda x, dim, index, source: x.scatter(dim, _spread(index, source, dim), source))


@composite("index_reduce")
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    return x.scatter_reduce(dim, _spread(index, source, dim), source, reduce, include_self=include_self)


@composite("index_fill")
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    if not x.dim():
        return x * 0 + value
    is_chosen = torch.zeros(x.shape[dim]).index_put((index.reshape(-1),), torch.ones(())) > 0
    return torch.where(along(is_chosen, x, dim), value, x)


@composite("put")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).view(x.shape)


composite("take")(lambda x, index: x.flatten()[index.flatten()].view(index.shape))


@composite("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten()[places].view(x.shape), x)


@direct("repeat_interleave")
def _repeat_interleave(g: Graph, op: Any, counts: Tensor, *_: Any, output_size: Any = None) -> Any:
    if op is not aten.repeat_interleave.Tensor:
        return NotImplemented
    return torch.tensor([at for at, count in enumerate(g.known_numbers(counts)) for _ in range(count)])


@primitive("embedding")
def _embedding(
    g: Graph,
    out: Tensor,
    table: Tensor,
    tokens: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    if scale_grad_by_freq or sparse and table.requires_grad and not g.is_file:
        raise Unsupported(f"an embedding has {'sparse' if sparse else 'scale_grad_by_freq'}=True")
    rows = g.op("Gather", table, g.cast(tokens, torch.int64), axis=0, from_start=True)
    if padding_idx < 0 or not rows.learns:
        return rows
    return g.op("Where", (tokens == padding_idx)[..., None], g.op("Detach", rows), rows)


@direct("embedding_bag")
def _embedding_bag(
    g: Graph,
    op: Any,
    table: Tensor,
    tokens: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """Of the results, PyTorch's callers read only the first. What counts for no bag goes into a spare one."""
    count = offsets.shape[0] - include_last_offset
    marks = torch.zeros(tokens.shape[0] + 1, dtype=torch.int64).index_add(
        0, offsets, torch.ones_like(offsets).long()
    )
    bags = marks[:-1].cumsum(0) - 1
    if padding_idx is not None:
        bags = torch.where(tokens == padding_idx % table.shape[0], count, bags)
    rows = torch.embedding(table, tokens, -1, scale_grad_by_freq, sparse)
    rows = rows if weights is None else rows * weights[:, None]
    reduce = ["sum", "mean", "amax"][mode]
    found = rows.new_zeros(count + 1, table.shape[1]).scatter_reduce(
        0, _spread(bags, rows, 0), rows, reduce, include_self=False
    )
    return found[:count].clone(), bags, offsets, offsets


@direct("one_hot")
def _one_hot(g: Graph, op: Any, labels: Tensor, classes: int = -1) -> Tensor:
    classes = int(g.known_numbers(labels).max()) + 1 if classes < 0 else classes
    return labels.new_zeros(*labels.shape, classes).scatter(-1, labels[..., None], 1)
