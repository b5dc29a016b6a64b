"""Sums, extremes, moments, norms and running totals."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._graph import Graph
from .._nodes import Value
from .table import axes_of, composite, direct, primitive

aten = torch.ops.aten


def _reduction(op_type: str) -> Callable[..., Value]:
    def rule(
        g: Graph, out: Tensor, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
    ) -> Value:
        values = g.cast(x, torch.int64 if out.dtype == torch.bool else out.dtype)
        if x.dim():
            values = g.op(op_type, values, g.constant(axes_of(x, dim)), keepdims=int(keepdim))
        return g.op("Cast", values, to=g.type_of(out.dtype)) if out.dtype == torch.bool else values

    return rule


primitive("sum")(_reduction("ReduceSum"))
primitive("mean")(_reduction("ReduceMean"))
primitive("prod")(_reduction("ReduceProd"))
primitive("amax", "max.default")(_reduction("ReduceMax"))
primitive("amin", "min.default")(_reduction("ReduceMin"))
composite("aminmax")(
    lambda x, dim=None, keepdim=False: [pick(x, axes_of(x, dim), keepdim) for pick in (aten.amin, aten.amax)]
)
primitive("logsumexp")(_reduction("ReduceLogSumExp"))
composite("any")(
    lambda x, dim=None, keepdim=False: x != 0 if dim == [] else (x != 0).amax(axes_of(x, dim), keepdim)
)
composite("all")(
    lambda x, dim=None, keepdim=False: x != 0 if dim == [] else (x != 0).amin(axes_of(x, dim), keepdim)
)


def _softmax(op_type: str) -> Callable[..., Value]:
    def rule(g: Graph, out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> Value:
        found = g.op(op_type, g.cast(torch.atleast_1d(x), out.dtype), axis=dim)
        return found if out.dim() else g.op("Squeeze", found)

    return rule


primitive("_softmax")(_softmax("Softmax"))
primitive("_log_softmax")(_softmax("LogSoftmax"))


def _root(x: Tensor, order: Any) -> Tensor:
    """As in PyTorch's norms, its slope at 0 is 0."""
    safe = torch.where(x == 0, 1, x)
    return torch.where(
        x == 0, 0 if order > 0 else torch.inf, safe.sqrt() if order == 2 else safe ** (1 / order)
    )


@direct("linalg_vector_norm")
def _with_positive_axes(
    g: Graph, op: Any, x: Tensor, order: Any = 2, dim: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """PyTorch 2.10 gives a fake result the wrong shape if a negative axis has the length 1."""
    return op(x, order, axes_of(x, dim), *args, **kwargs) if dim and min(dim) < 0 else NotImplemented


@primitive("linalg_vector_norm")
def _vector_norm(
    g: Graph,
    out: Tensor,
    x: Tensor,
    order: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Any:
    x = x.to(out.dtype)
    axes = axes_of(x, dim)
    if order == 2 and x.dim():
        return _reduction("ReduceL2")(g, out, x, dim, keepdim)
    if order in (math.inf, -math.inf):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), axes, keepdim)
    if order == 0:
        return torch.where(x == 0, 0, x.sign().abs()).sum(axes, keepdim)
    powers = torch.where(x == 0, 0 if order > 0 else torch.inf, torch.where(x == 0, 1, x).abs() ** order)
    return _root(powers.sum(axes, keepdim), order)


@composite("var_mean.correction")
def _var_mean(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    axes = axes_of(x, dim)
    count = math.prod(x.shape[axis] for axis in axes)
    freedom = torch.sym_max(count - (1 if correction is None else correction), 0)
    centred = x - x.mean(axes, True)
    return (centred * centred).sum(axes, keepdim) / freedom, x.mean(axes, keepdim)


@composite("std_mean.correction")
def _std_mean(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _var_mean(*args, **kwargs)
    return _root(variance, 2), mean


composite("var.correction")(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])
composite("std.correction")(lambda *args, **kwargs: _std_mean(*args, **kwargs)[0])


@composite("cosine_similarity")
def _cosine_similarity(x: Tensor, y: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    """A norm below `eps` counts as that, and keeps its own slope."""

    def unit(vectors: Tensor) -> Any:
        norm = torch.linalg.vector_norm(vectors, dim=dim, keepdim=True)
        return vectors / (norm + (norm.clamp(min=eps) - norm).detach())

    x, y = map(unit, torch.broadcast_tensors(x, y))
    return (x * y).sum(dim)


@composite("_cdist_forward")
def _cdist(x: Tensor, y: Tensor, order: float, mode: Any = None) -> Any:
    return torch.linalg.vector_norm(x[..., :, None, :] - y[..., None, :, :], order, -1)


@composite("_euclidean_dist")
def _euclidean_dist(x: Tensor, y: Tensor) -> Tensor:
    return _root((x.square().sum(-1, True) + y.square().sum(-1)[..., None, :] - 2 * x @ y.mT).relu(), 2)


@composite("_pdist_forward")
def _pdist(x: Tensor, order: float = 2) -> Any:
    pairs = torch.tensor([(a, b) for a in range(x.shape[0]) for b in range(a + 1, x.shape[0])])
    return torch.linalg.vector_norm(x[pairs[:, 0]] - x[pairs[:, 1]], order, -1)


@primitive("cumsum")
def _cumsum(g: Graph, out: Tensor, x: Tensor, dim: int, dtype: Any = None) -> Value:
    values = g.cast(x, out.dtype)
    return g.op("CumSum", values, g.constant(dim)) if x.dim() else values


def running(join: Callable[..., Any], dim: int, *parts: Tensor) -> tuple[Tensor, ...]:
    """Each round joins every element with the one twice as far back as in the last round."""
    length = int(parts[0].shape[dim]) if parts[0].dim() else 1
    for step in (1 << power for power in range((length - 1).bit_length())):
        joined = join(*(x.narrow(dim, start, length - step) for start in (0, step) for x in parts))
        parts = tuple(torch.cat([x.narrow(dim, 0, step), y], dim) for x, y in zip(parts, joined, strict=True))
    return parts


@primitive("cumprod")
def _cumprod(g: Graph, out: Tensor, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return running(lambda earlier, later: [earlier * later], dim, x.to(out.dtype))[0]


composite("logcumsumexp")(
    lambda x, dim: running(lambda earlier, later: [earlier.logaddexp(later)], dim, x)[0]
)
