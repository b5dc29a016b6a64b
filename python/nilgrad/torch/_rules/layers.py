"""Products, norms and attention, in the forms that nilgrad has fast kernels for."""

import math
from typing import Any

import torch
from torch import Tensor

from .._graph import Graph
from .table import along, composite, primitive

aten = torch.ops.aten

primitive("matmul", "mm", "bmm", "mv", "dot", "vdot")(lambda g, out, x, y: g.op("MatMul", x, y))


@primitive("linear")
def _linear(g: Graph, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if x.dim() == weight.dim() == 2:
        return g.op("Gemm", x, weight, *([] if bias is None else [bias]), transB=1)
    return x @ weight.t() if bias is None else x @ weight.t() + bias


def _plus(x: Tensor, product: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (x if beta == 1 else x * beta)


composite("addmm", "addmv", "baddbmm")(lambda x, a, b, **factors: _plus(x, a @ b, **factors))
composite("addbmm")(lambda x, a, b, **factors: _plus(x, (a @ b).sum(0), **factors))


@composite("bilinear")
def _bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    found = ((y @ weight.flatten(0, 1).t()).unflatten(-1, weight.shape[:2]) * x[..., None, :]).sum(-1)
    return found if bias is None else found + bias


@primitive("layer_norm")
def _layer_norm(
    g: Graph,
    out: Tensor,
    x: Tensor,
    shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    _: bool = True,
) -> Any:
    # ONNX's node takes none that is negative.
    if eps < 0:
        return NotImplemented
    operands = [x, x.new_ones(shape) if weight is None else weight, *([] if bias is None else [bias])]
    cast = [g.cast(operand, out.dtype) for operand in operands]
    return g.op("LayerNormalization", *cast, axis=-len(shape), epsilon=float(eps))


@composite("rms_norm")
def _rms_norm(x: Tensor, shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    squares = x.square().mean(list(range(-len(shape), 0)), True)
    scaled = x * (squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return scaled if weight is None else scaled * weight


def _by_channel(x: Tensor, weight: Any, bias: Any) -> Tensor:
    x = x if weight is None else x * along(weight, x, 1)
    return x if bias is None else x + along(bias, x, 1)


@composite("group_norm")
def _group_norm(
    x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: Any = 1e-5, _: bool = True
) -> Tensor:
    grouped = x.reshape(x.shape[0], groups, -1)
    return _by_channel(torch.layer_norm(grouped, grouped.shape[-1:], eps=eps).view(x.shape), weight, bias)


def _normalised(
    x: Tensor, axes: list[int] | None, weight: Any, bias: Any, stored: Any, momentum: Any, eps: Any
) -> Tensor:
    """By its own mean and variance over `axes`, which move the `stored` ones, or with no axes by those."""
    if axes is None:
        centred = x - along(stored[0], x, 1)
        variance = along(stored[1], x, 1)
    else:
        mean = x.mean(axes, True)
        centred = x - mean
        variance = (centred * centred).mean(axes, True)
        count = math.prod(x.shape[axis] for axis in axes)
        for old, seen in zip(stored, [mean, variance * count / (count - 1)], strict=True):
            if old is not None:
                old.copy_((1 - momentum) * old + momentum * seen.detach().mean(0).flatten())
    scale = (variance + eps).rsqrt()
    return _by_channel(centred * (scale if weight is None else scale * along(weight, x, 1)), None, bias)


@primitive("batch_norm")
def _batch_norm(
    g: Graph, out: Tensor, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any
) -> Any:
    training, momentum, eps, _ = settings
    if training or not g.is_file:
        axes = [0, *range(2, x.dim())] if training else None
        return _normalised(x, axes, weight, bias, (mean, variance), momentum, eps)
    # A file has one node for both modes.
    weight = torch.ones_like(mean) if weight is None else weight
    bias = torch.zeros_like(mean) if bias is None else bias
    return g.op("BatchNormalization", x, weight, bias, mean, variance, epsilon=eps, momentum=1 - momentum)


@composite("instance_norm")
def _instance_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Tensor:
    uses_input, momentum, eps, _ = settings
    axes = list(range(2, x.dim())) if uses_input else None
    return _normalised(x, axes, weight, bias, (mean, variance), momentum, eps)


@composite("scaled_dot_product_attention")
def _attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        keys, values = (x.repeat_interleave(queries.shape[-3] // x.shape[-3], -3) for x in (keys, values))
    scores = queries @ keys.mT * (1 / math.sqrt(int(queries.shape[-1])) if scale is None else scale)
    if is_causal:
        is_visible = torch.arange(scores.shape[-2])[:, None] >= torch.arange(scores.shape[-1])
        scores = torch.where(is_visible, scores, -torch.inf)
    if mask is None:
        return torch.dropout(scores.softmax(-1), dropout_p, True) @ values
    # A query that may attend to nothing gives zeros.
    mask = torch.atleast_2d(mask)
    is_shut = ~mask if mask.dtype == torch.bool else mask == -torch.inf
    is_blind = is_shut.all(-1, True)
    # Its softmax needs an open key. The query's own keeps a causal or sliding mask what it is.
    rows, columns = mask.shape[-2:]
    own_key = (torch.arange(rows)[:, None] + (columns - rows)).clamp(min=0)
    is_opened = is_blind & (own_key == torch.arange(columns))
    if mask.dtype == torch.bool:
        scores = torch.where(mask | is_opened, scores, -torch.inf)
    else:
        scores = scores + torch.where(is_opened, 0, mask).to(scores.dtype)
    return torch.where(is_blind, 0, torch.dropout(scores.softmax(-1), dropout_p, True) @ values)
