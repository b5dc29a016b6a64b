"""Autograd's meaning, where ONNX would lose it.

`Replay` runs a graph of `torch.export` again, with some operations in forms that keep their derivatives.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._onnx import DOMAIN, VERSION

# Each has the slope 0 where it is 0, and a root's would be infinite.
_NORMS = {
    "std",
    "norm",
    "linalg_norm",
    "linalg_vector_norm",
    "linalg_matrix_norm",
    "frobenius_norm",
    "pairwise_distance",
    "cdist",
    "dist",
}


class Unsupported(ValueError):
    """The module does something whose gradient nilgrad cannot give."""


class NothingToDo(Unsupported):
    """A call takes no tensor, or gives none."""


def _slope_at_bound(bound: Any) -> float:
    x = torch.zeros((), requires_grad=True, device="cpu")
    return float(torch.autograd.grad(x.clamp(min=bound), x)[0])


# Versions of PyTorch differ on these, so the one at hand is asked: for a number as the bound, and a tensor.
with torch.inference_mode(False), torch.enable_grad():
    _SLOPES = _slope_at_bound(0.0), _slope_at_bound(torch.zeros((), device="cpu"))


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    sides = [(min, torch.le, torch.lt, torch.maximum), (max, torch.ge, torch.gt, torch.minimum)]
    for bound, reaches, passes, halving in sides:
        slope = _SLOPES[isinstance(bound, Tensor)]
        if bound is not None and slope == 0.5:
            x = halving(x, torch.zeros_like(x) + bound)
        elif bound is not None:
            x = torch.where((passes if slope else reaches)(x, bound), bound, x)
    return x


def _hardtanh(x: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    return torch.where(x <= min_val, min_val, torch.where(x >= max_val, max_val, x))


def _picked(choose: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    """Of equal extremes along an axis, the first gets the whole gradient."""

    def extreme(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
        index = choose(x, dim, True)
        value = x.gather(dim, index)
        return (value, index) if keepdim else (value.squeeze(dim), index.squeeze(dim))

    return extreme


def _adaptive_max_pool(x: Tensor, size: list[int]) -> tuple[Tensor, ...]:
    if any(length != 1 for length in size):
        raise Unsupported(f"an adaptive max pool has the output size {size}; only 1 is supported")
    pair = _picked(torch.argmax)(x.flatten(-len(size)), -1)
    return tuple(y[(..., *[None] * len(size))] for y in pair)


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return torch.dropout(x, p, True) if train and p > 0 else x


def _feature_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    mask = _dropout(x.new_ones([*x.shape[:2], *[1] * (x.dim() - 2)]), p, train)
    return x * mask if train else x


_RULES: dict[str, Callable[..., Any]] = {
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "hardtanh": _hardtanh,
    "relu6": lambda x: _hardtanh(x, 0.0, 6.0),
    "max.dim": _picked(torch.argmax),
    "min.dim": _picked(torch.argmin),
    **{f"adaptive_max_pool{rank}d": _adaptive_max_pool for rank in (1, 2, 3)},
    # The exporter's forms of these two overflow.
    "log_sigmoid": lambda x: -torch.nn.functional.softplus(-x),
    "logaddexp": lambda x, y: torch.stack(torch.broadcast_tensors(x, y), -1).logsumexp(-1),
    "dropout": _dropout,
    "feature_dropout": _feature_dropout,
    # As stochastic depth draws it.
    "bernoulli.float": lambda x, p=0.5: _dropout(torch.ones_like(x), 1 - p, True) * p,
}


class Replay(torch.fx.Interpreter):
    """`buffers` get no gradient, and may be changed in place. With `open_norms`, batch norm is written
    out, so that its statistics are tensors like any other."""

    def __init__(self, graph: torch.fx.GraphModule, buffers: list[Tensor], open_norms: bool) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self.buffers, self.open_norms = buffers, open_norms
        # Copies that stand for aliases, so that a change in place would be lost.
        self.copies: list[Tensor] = []
        # What is added to whole scalars, such as num_batches_tracked.
        self.counts: list[tuple[Tensor, int]] = []

    def detach(self, x: Any) -> Any:
        if not isinstance(x, Tensor) or not x.is_floating_point() or any(x is own for own in self.buffers):
            return x
        self.copies.append(
            torch.onnx.ops.symbolic(f"{DOMAIN}::Detach", (x,), dtype=x.dtype, shape=x.shape, version=VERSION)
        )
        return self.copies[-1]

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(target, torch._ops.HigherOrderOperator):
            return self._region(target.__name__, args)
        if not isinstance(target, torch._ops.OpOverload) or not args or not isinstance(args[0], Tensor):
            return target(*args, **kwargs)
        x, own, overload = args[0], target.overloadpacket.__name__, target._overloadname
        name = own.rstrip("_")
        if (
            own == "add_"
            and x.dim() == 0
            and isinstance(args[1], int)
            and any(x is b for b in self.buffers)
            and not x.is_floating_point()
        ):
            self.counts.append((x, args[1]))
            return x
        if name == "detach":
            return self.detach(x)
        rule = _RULES.get(f"{name}.{overload}") or _RULES.get(name)
        if rule and x.is_floating_point():
            result = rule(*args, **kwargs)
            return result if own == name else x.copy_(result)
        if name == "batch_norm" and self.open_norms:
            return self._batch_norm(*args[:8])
        if name == "instance_norm" and args[3] is not None and args[5]:
            raise Unsupported("instance norm with track_running_stats=True has no training mode here")
        result = target(*args, **kwargs)
        if name == "embedding":
            return self._embedding(result, *args[1:], **kwargs)
        if name == "std_mean":
            return torch.where(result[0] == 0, 0.0, result[0]), result[1]
        return torch.where(result == 0, 0.0, result) if name in _NORMS else result

    def _region(self, name: str, args: tuple[Any, ...]) -> Any:
        if name == "wrap_with_set_grad_enabled":
            enabled, body, operands = args[0], args[1], args[2:]
        elif name == "wrap_with_autocast" and not args[2]:
            enabled, body, operands = True, args[4], args[5:]
        else:
            raise Unsupported(f"the module uses {name}, which nilgrad cannot follow")
        inner = Replay(body, self.buffers, self.open_norms)
        inner.copies, inner.counts = self.copies, self.counts
        return inner.run(*(operand if enabled else self.detach(operand) for operand in operands))

    def _embedding(
        self,
        rows: Tensor,
        indices: Tensor,
        padding_idx: int = -1,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Tensor:
        if scale_grad_by_freq:
            raise Unsupported("an embedding has scale_grad_by_freq=True")
        return (
            rows
            if padding_idx < 0
            else torch.where((indices == padding_idx)[..., None], self.detach(rows), rows)
        )

    def _batch_norm(
        self,
        x: Tensor,
        weight: Any,
        bias: Any,
        running_mean: Any,
        running_var: Any,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        axes, shape = [0, *range(2, x.dim())], [-1, *[1] * (x.dim() - 2)]
        mean = x.mean(axes) if training else running_mean
        centred = x - mean.view(shape)
        variance = (centred * centred).mean(axes) if training else running_var
        if training and running_mean is not None:
            count = torch.ones_like(x[:, :1]).sum()
            for stored, seen in [(running_mean, mean), (running_var, variance * count / (count - 1))]:
                stored.copy_((1 - momentum) * stored + momentum * self.detach(seen))
        scale = (variance + eps).rsqrt()
        y: Tensor = centred * (scale if weight is None else scale * weight).view(shape)
        return y if bias is None else y + bias.view(shape)
