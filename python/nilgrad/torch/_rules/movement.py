"""Views, copies, joins, and tensors that are made from nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._errors import NeedsValues, Unsupported
from .._graph import Graph
from .._nodes import HALVES, TYPES, Value
from .table import composite, direct, primitive

aten = torch.ops.aten
_TO_THE_END = 2**63 - 1

primitive("alias", "detach", "clone")(lambda g, out, x, memory_format=None: g.read(x))
primitive("view.default", "_unsafe_view")(lambda g, out, x, _: g.op("Reshape", x, g.sizes(out.shape)))
primitive("expand")(lambda g, out, x, _, implicit=False: g.op("Expand", x, g.sizes(out.shape)))
primitive("unsqueeze")(lambda g, out, x, dim: g.op("Unsqueeze", x, g.constant([dim % out.dim()])))
primitive("select.int")(lambda g, out, x, dim, at: g.op("Gather", x, g.cast(at, torch.int64), axis=dim))
primitive("tril")(lambda g, out, x, diagonal=0: g.op("Trilu", x, g.cast(diagonal, torch.int64), upper=0))
primitive("triu")(lambda g, out, x, diagonal=0: g.op("Trilu", x, g.cast(diagonal, torch.int64), upper=1))
direct("lift_fresh", "lift_fresh_copy")(lambda g, op, x: x.clone())
direct("_local_scalar_dense", "item")(lambda g, op, x: g.known_numbers(x).item())
direct("equal")(lambda g, op, x, y: x.shape == y.shape and bool((x == y).all()))
direct("unbind")(lambda g, op, x, dim=0: [x.select(dim, at) for at in range(x.shape[dim])])


@direct("_assert_async")
def _assert(g: Graph, op: Any, condition: Tensor, message: str = "an assertion has failed") -> None:
    """The host checks it after each call. A file leaves it out."""
    g.assertions[g.read(condition.reshape(()) != 0)] = message


@direct("set_", "shallow_copy_data_")
def _set(g: Graph, op: Any, *_: Any) -> None:
    raise NeedsValues("it gives a tensor other memory")


@primitive("squeeze")
def _squeeze(g: Graph, out: Tensor, x: Tensor, dims: Any = None) -> Value:
    chosen = range(x.dim()) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = [dim % x.dim() for dim in chosen if x.dim() and x.shape[dim] == 1]
    return g.op("Squeeze", x, g.constant(axes)) if axes else g.read(x)


@primitive("permute")
def _permute(g: Graph, out: Tensor, x: Tensor, dims: list[int]) -> Value:
    return g.op("Transpose", x, perm=[dim % x.dim() for dim in dims]) if x.dim() > 1 else g.read(x)


@primitive("transpose.int")
def _transpose(g: Graph, out: Tensor, x: Tensor, first: int, second: int) -> Value:
    order = list(range(max(x.dim(), 1)))
    order[first], order[second] = order[second], order[first]
    return _permute(g, out, x, order)


primitive("t")(lambda g, out, x: _transpose(g, out, x, 0, -1))


@primitive("slice.Tensor")
def _slice(
    g: Graph, out: Tensor, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Value:
    if start in (None, 0) and step == 1 and (end is None or isinstance(end, int) and end == _TO_THE_END):
        return g.read(x)
    limits = [0 if start is None else start, _TO_THE_END if end is None else end, dim, step]
    return g.op("Slice", x, *(g.sizes([limit]) for limit in limits))


@primitive("flip")
def _flip(g: Graph, out: Tensor, x: Tensor, dims: list[int]) -> Value:
    if not dims or not x.dim():
        return g.read(x)
    limits = [[-1] * len(dims), [-_TO_THE_END] * len(dims), dims, [-1] * len(dims)]
    return g.op("Slice", x, *map(g.constant, limits))


@direct("split_with_sizes", "unsafe_split_with_sizes")
def _split_with_sizes(g: Graph, op: Any, x: Tensor, sizes: list[int], dim: int = 0) -> list[Tensor]:
    if sum(sizes) != x.shape[dim]:
        raise RuntimeError(f"split_with_sizes expects sizes that sum to {x.shape[dim]}, but got {sizes}")
    return [x.narrow(dim, sum(sizes[:at]), size) for at, size in enumerate(sizes)]


@direct("split", "unsafe_split")
def _split(g: Graph, op: Any, x: Tensor, size: Any, dim: int = 0) -> list[Tensor]:
    if isinstance(size, list):
        return _split_with_sizes(g, op, x, size, dim)
    count = max(1, int((x.shape[dim] + size - 1) // size))
    return [aten.slice(x, dim, at * size, (at + 1) * size) for at in range(count)]


@direct("tensor_split")
def _tensor_split(g: Graph, op: Any, x: Tensor, cuts: Any, dim: int = 0) -> Any:
    return x.tensor_split(g.known_numbers(cuts).tolist(), dim) if isinstance(cuts, Tensor) else NotImplemented


def _places(shape: Any, strides: Any, offset: Any) -> Tensor:
    places = torch.full((), offset, dtype=torch.int64)
    for length, stride in zip(shape, strides, strict=True):
        places = places[..., None] + torch.arange(length) * stride
    return places


@primitive("as_strided")
def _as_strided(g: Graph, out: Tensor, x: Tensor, shape: Any, strides: Any, offset: Any = None) -> Tensor:
    if not x.is_contiguous() or g.slot(x).parent or offset is not None and g.read(x).node is None:
        raise Unsupported("as_strided reads the memory around a view")
    return x.flatten()[_places(shape, strides, offset or 0)]


@composite("diagonal.default")
def _diagonal(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    matrices = x.movedim((first, second), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    rows, columns = matrices.shape[-2:]
    return matrices.flatten(-2)[..., :: columns + 1][..., : min(rows, columns)]


@primitive("unfold")
def _unfold(g: Graph, out: Tensor, x: Tensor, dim: int, size: int, step: int) -> Any:
    if not x.dim():
        return x.expand(out.shape)
    dim %= x.dim()
    return aten.index(x, [None] * dim + [_places((out.shape[dim], size), (step, 1), 0)]).movedim(dim + 1, -1)


def _scattered(view: Any) -> Callable[..., Tensor]:
    def rule(x: Tensor, part: Tensor, *settings: Any) -> Tensor:
        copy = x.clone()
        view(copy, *settings).copy_(part)
        return copy

    return rule


composite("diagonal_scatter")(_scattered(aten.diagonal))


@composite("slice_scatter")
def _slice_scatter(
    x: Tensor, part: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Tensor:
    start = start or 0
    first = torch.sym_max(start + x.shape[dim], 0) if start < 0 else start
    if step != 1:
        return x.index_copy(dim, first + step * torch.arange(part.shape[dim]), part.to(x.dtype))
    return torch.cat([aten.slice(x, dim, 0, first), part, aten.slice(x, dim, first + part.shape[dim])], dim)


@composite("select_scatter")
def _select_scatter(x: Tensor, part: Tensor, dim: int, at: Any) -> Tensor:
    return _slice_scatter(x, part.unsqueeze(dim % x.dim()), dim, at)


@primitive("cat.default")
def _cat(g: Graph, out: Tensor, parts: list[Tensor], dim: int = 0) -> Value:
    filled = [g.cast(part, out.dtype) for part in parts if part.numel() != 0]
    return filled[0] if len(filled) == 1 else g.op("Concat", *filled, axis=dim)


@primitive("repeat")
def _repeat(g: Graph, out: Tensor, x: Tensor, repeats: list[int]) -> Value:
    return g.op("Tile", x[(None,) * (out.dim() - x.dim())], g.sizes(repeats)) if repeats else g.read(x)


def _padded(g: Graph, x: Tensor, pad: list[Any], filling: Value | None, mode: str) -> Any:
    """PyTorch lists the two ends of each axis from the last on. A negative width cuts."""
    for at in range(0, len(pad), 2):
        if pad[at] < 0 or pad[at + 1] < 0:
            if mode != "constant":
                return NotImplemented
            x = aten.slice(x, -1 - at // 2, max(-pad[at], 0), pad[at + 1] if pad[at + 1] < 0 else None)
    widths = [torch.sym_max(width, 0) for width in pad] + [0] * (2 * x.dim() - len(pad))
    if x.numel() == 0:
        return NotImplemented
    return g.op("Pad", x, g.sizes(widths[-2::-2] + widths[::-2]), filling, mode=mode) if pad else g.read(x)


primitive("constant_pad_nd")(
    lambda g, out, x, pad, value=0: _padded(g, x, pad, g.cast(value, x.dtype), "constant")
)
for _rank in (1, 2, 3):
    primitive(f"reflection_pad{_rank}d")(lambda g, out, x, pad: _padded(g, x, pad, None, "reflect"))
    primitive(f"replication_pad{_rank}d")(lambda g, out, x, pad: _padded(g, x, pad, None, "edge"))


@primitive("_to_copy", "prims.convert_element_type")
def _to_copy(g: Graph, out: Tensor, x: Tensor, *_: Any, **__: Any) -> Value:
    """The device holds floats of 16 bits as float32, but a cast to them rounds."""
    if out.dtype in HALVES and x.dtype != out.dtype and not g.is_file:
        return g.op("Cast", g.op("Cast", x, to=TYPES[out.dtype]), to=TYPES[torch.float32])
    return g.cast(x, out.dtype)


composite("copy")(lambda x, source, non_blocking=False: source.to(x.dtype).expand(x.shape))
# As in autograd, what is overwritten gets a gradient of zeros.
composite("fill", "zero")(lambda x, value=0: torch.where(x.new_ones((), dtype=torch.bool), value, x))


def _filled(g: Graph, out: Tensor, number: Any) -> Value:
    value = g.cast(number, out.dtype)
    return g.op("Expand", value, g.sizes(out.shape)) if out.dim() else value


# The result shows what all the other arguments have decided.
_ZEROS = (
    "zeros zeros_like new_zeros empty empty_like new_empty empty_strided new_empty_strided empty_permuted"
)
primitive(*_ZEROS.split(), "_efficientzerotensor")(lambda g, out, *_, **__: _filled(g, out, 0))
primitive("ones", "ones_like", "new_ones")(lambda g, out, *_, **__: _filled(g, out, 1))
primitive("full", "full_like", "new_full", "scalar_tensor")(
    lambda g, out, *args, **_: _filled(g, out, args[-1])
)


@primitive("arange")
def _arange(g: Graph, out: Tensor, *limits: Any, **_: Any) -> Value:
    start, _end, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    counting = g.op("Range", g.constant(0), g.cast(out.shape[0], torch.int64), g.constant(1))
    exact = torch.float64 if out.is_floating_point() else torch.int64
    if step != 1 or start != 0:
        steps = g.op("Mul", g.op("Cast", counting, to=TYPES[exact]), g.cast(step, exact))
        counting = g.op("Add", steps, g.cast(start, exact))
    return g.op("Cast", counting, to=g.type_of(out.dtype))


@composite("block_diag")
def _block_diag(blocks: list[Tensor]) -> Tensor:
    blocks = list(torch.atleast_2d(blocks))
    widths = [block.shape[1] for block in blocks]
    pad = torch.nn.functional.pad
    return torch.cat(
        [pad(block, (sum(widths[:at]), sum(widths[at + 1 :]))) for at, block in enumerate(blocks)]
    )
