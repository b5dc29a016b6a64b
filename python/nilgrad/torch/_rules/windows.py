"""Convolutions, pools and resampling."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._errors import Unsupported
from .._graph import Graph
from .._nodes import Value
from .table import composite, primitive

aten = torch.ops.aten
Windows = list[list[int]]


def _each(rank: int, setting: Any) -> list[int]:
    numbers = [setting] if isinstance(setting, int) else [int(number) for number in setting]
    return numbers * rank if len(numbers) == 1 else numbers


@primitive("convolution")
def _convolution(g: Graph, out: Tensor, x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Value:
    stride, padding, dilation, transposed, output_padding, groups = settings
    rank = x.dim() - 2
    attributes = {
        "strides": _each(rank, stride),
        "pads": _each(rank, padding) * 2,
        "dilations": _each(rank, dilation),
        **({"output_padding": _each(rank, output_padding)} if transposed else {}),
    }
    operands = [x, weight, *([] if bias is None else [bias])]
    return g.op("ConvTranspose" if transposed else "Conv", *operands, group=int(groups), **attributes)


def _pooled(g: Graph, op_type: str, rank: int, x: Tensor, **attributes: Any) -> Value:
    if x.dim() == rank + 2:
        return g.op(op_type, x, **attributes)
    return g.op("Squeeze", g.op(op_type, x[None], **attributes), g.constant([0]))


def _overhang(x: Tensor, out: Tensor, spans: list[int], stride: list[int], padding: list[int]) -> list[int]:
    """How far the last window of each axis reaches past the padding."""
    axes = zip(x.shape[-len(spans) :], out.shape[-len(spans) :], spans, stride, padding, strict=True)
    return [
        max(0, int((count - 1) * step + span - length - 2 * edge)) for length, count, span, step, edge in axes
    ]


def _max_pool(rank: int) -> Callable[..., Value]:
    def rule(
        g: Graph,
        out: Tensor,
        x: Tensor,
        size: Any,
        stride: Any = (),
        padding: Any = 0,
        dilation: Any = 1,
        ceil: Any = False,
    ) -> Value:
        size, stride, padding, dilation = (
            _each(rank, part) for part in (size, stride or size, padding, dilation)
        )
        spans = [(taps - 1) * gap + 1 for taps, gap in zip(size, dilation, strict=True)]
        more = _overhang(x, out, spans, stride, padding) if ceil else [0] * rank
        pads = padding + [edge + extra for edge, extra in zip(padding, more, strict=True)]
        return _pooled(
            g, "MaxPool", rank, x, kernel_shape=size, strides=stride, pads=pads, dilations=dilation
        )

    return rule


def _avg_pool(rank: int) -> Callable[..., Any]:
    def rule(
        g: Graph,
        out: Tensor,
        x: Tensor,
        size: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil: bool = False,
        counts_padding: bool = True,
        divisor: int | None = None,
    ) -> Any:
        size, stride, padding = (_each(rank, part) for part in (size, stride or size, padding))
        if not ceil and divisor is None:
            settings = {"kernel_shape": size, "strides": stride, "pads": padding * 2}
            return _pooled(g, "AveragePool", rank, x, count_include_pad=int(counts_padding), **settings)
        edges = [edge for edge in reversed(padding) for _ in range(2)]
        more = [end for extra in reversed(_overhang(x, out, size, stride, padding)) for end in (0, extra)]
        pool = getattr(aten, f"avg_pool{rank}d")
        means = pool(pad(pad(x, edges), more), size, stride)
        if divisor is not None:
            return means * (math.prod(size) / divisor)
        counted = pad(x.new_ones(1, *x.shape[-rank:]), edges, value=float(counts_padding))
        return means / pool(pad(counted, more), size, stride)

    return rule


def _taps(x: Tensor, dim: int, windows: Windows) -> Any:
    """Gives the elements of each window an axis after `dim`. A short window repeats its last element."""
    width = max(map(len, windows))
    places = torch.tensor([window + window[-1:] * (width - len(window)) for window in windows])
    return aten.index(x, [None] * dim + [places])


def _largest(x: Tensor, axes: list[Windows]) -> tuple[Tensor, Tensor]:
    """The first largest element of each window over the last axes, and its place in the flattened image."""
    image = x.shape[-len(axes) :]
    places = torch.arange(math.prod(image)).view(image).expand(x.shape)
    for dim, windows in reversed(list(enumerate(axes, x.dim() - len(axes)))):
        x, chosen = _taps(x, dim, windows).max(dim + 1)
        places = _taps(places, dim, windows).gather(dim + 1, chosen.unsqueeze(dim + 1)).squeeze(dim + 1)
    return x, places


def _max_pool_with_indices(rank: int) -> Callable[..., Any]:
    def rule(
        g: Graph,
        out: Any,
        x: Tensor,
        size: Any,
        stride: Any = (),
        padding: Any = 0,
        dilation: Any = 1,
        ceil: Any = False,
    ) -> Any:
        settings = [_each(rank, part) for part in (size, stride or size, padding, dilation)]
        axes = []
        for length, count, taps, step, edge, gap in zip(
            x.shape[-rank:], out[0].shape[-rank:], *settings, strict=True
        ):
            windows = [[at * step - edge + tap * gap for tap in range(taps)] for at in range(count)]
            axes.append([[place for place in window if 0 <= place < length] for window in windows])
        if not all(map(all, axes)):
            raise Unsupported("a window holds only padding")
        return _largest(x, axes)

    return rule


def _adaptive(length: int, count: int) -> Windows:
    return [list(range(at * length // count, -(-(at + 1) * length // count))) for at in range(count)]


@composite("adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_max_pool(x: Tensor, size: list[int]) -> tuple[Tensor, ...]:
    if all(count == 1 for count in size):
        return tuple(part[(..., *[None] * len(size))] for part in x.flatten(-len(size)).max(-1))
    return _largest(x, [_adaptive(int(x.shape[dim]), count) for dim, count in enumerate(size, -len(size))])


@composite("adaptive_avg_pool2d", "adaptive_avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_avg_pool(x: Tensor, size: list[int]) -> Tensor:
    if all(count == 1 for count in size):
        return x.mean(list(range(-len(size), 0)), True)
    for dim, count in enumerate(size, x.dim() - len(size)):
        if x.shape[dim] % count == 0:
            x = x.unflatten(dim, (count, -1)).mean(dim + 1)
            continue
        windows = _adaptive(int(x.shape[dim]), count)
        taps = _taps(x, dim, windows)
        counts = torch.tensor(list(map(len, windows))).view(-1, 1, *[1] * (x.dim() - dim - 1))
        is_inside = torch.arange(taps.shape[dim + 1]).view(-1, *counts.shape[2:]) < counts
        x = torch.where(is_inside, taps / counts, 0).sum(dim + 1)
    return x


def _resize(rank: int, **attributes: Any) -> Callable[..., Any]:
    def rule(g: Graph, out: Tensor, x: Tensor, size: Any, *settings: Any) -> Any:
        is_nearest = attributes["mode"] == "nearest"
        aligns = not is_nearest and settings[0]
        scales = [*settings[not is_nearest :], *[None] * rank]
        for old, new, scale in zip(x.shape[2:], size, scales, strict=False):
            # PyTorch would place the samples by the factor, or round their places in its own way.
            if not aligns and scale and old * scale != new or is_nearest and new % old != 0:
                return NotImplemented
        if aligns and "antialias" in attributes:
            return NotImplemented
        places = "asymmetric" if is_nearest else "align_corners" if aligns else "half_pixel"
        return g.op(
            "Resize", x, None, None, g.sizes(out.shape), coordinate_transformation_mode=places, **attributes
        )

    return rule


for _rank, _kind in enumerate(["linear", "bilinear", "trilinear"], 1):
    primitive(f"max_pool{_rank}d")(_max_pool(_rank))
    primitive(f"max_pool{_rank}d_with_indices")(_max_pool_with_indices(_rank))
    primitive(f"upsample_nearest{_rank}d.default")(_resize(_rank, mode="nearest", nearest_mode="floor"))
    primitive(f"upsample_{_kind}{_rank}d.default")(_resize(_rank, mode="linear"))
primitive("avg_pool2d")(_avg_pool(2))
primitive("avg_pool3d")(_avg_pool(3))
primitive("upsample_bicubic2d.default")(_resize(2, mode="cubic"))
primitive("_upsample_bilinear2d_aa.default")(_resize(2, mode="linear", antialias=1, exclude_outside=1))
primitive("_upsample_bicubic2d_aa.default")(
    _resize(2, mode="cubic", antialias=1, exclude_outside=1, cubic_coeff_a=-0.5)
)


@primitive("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def _grid_sampler(
    g: Graph, out: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, aligns: bool
) -> Value:
    modes = {
        "mode": ["linear", "nearest", "cubic"][mode],
        "padding_mode": ["zeros", "border", "reflection"][padding],
    }
    return g.op("GridSample", x, grid, align_corners=int(aligns), **modes)
