"""Arithmetic, comparisons and activations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._errors import Unsupported
from .._graph import Graph
from .._nodes import Value
from .table import composite, primitive

aten = torch.ops.aten
_SAME_NAME = "Abs Neg Exp Log Sqrt Reciprocal Erf Sigmoid Relu Mish HardSwish"
_SAME_NAME += " Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}


def _unary(op_type: str, **attributes: float) -> Callable[..., Value]:
    return lambda g, out, x: g.op(op_type, g.cast(x, out.dtype), **attributes)


def _binary(op_type: str, for_truths: str | None = None) -> Callable[..., Value]:
    def rule(g: Graph, out: Tensor, x: Any, y: Any) -> Value:
        kind = for_truths if out.dtype == torch.bool and for_truths else op_type
        return g.op(kind, g.cast(x, out.dtype), g.cast(y, out.dtype))

    return rule


def _comparison(op_type: str) -> Callable[..., Value]:
    def rule(g: Graph, out: Tensor, x: Tensor, y: Any) -> Value:
        sample = 1.0 if isinstance(y, torch.SymFloat) else 1 if isinstance(y, torch.SymInt) else y
        dtype = torch.result_type(x, sample)
        dtype = torch.int64 if dtype == torch.bool else dtype
        return g.op(op_type, g.cast(x, dtype), g.cast(y, dtype))

    return rule


def _logical(op_type: str, is_bitwise: bool) -> Callable[..., Value]:
    def rule(g: Graph, out: Tensor, *operands: Any) -> Value:
        if is_bitwise and out.dtype != torch.bool:
            raise Unsupported("the device has no bitwise operations on integers")
        return g.op(op_type, *(g.cast(x, torch.bool) for x in operands))

    return rule


def _rounding(op_type: str) -> Callable[..., Value]:
    return lambda g, out, x: g.op(op_type if x.is_floating_point() else "Identity", x)


for _name in _SAME_NAME.split():
    primitive(_name.lower())(_unary(_name))
for _name, _op_type in _COMPARISONS.items():
    primitive(_name)(_comparison(_op_type))
for _name in ("And", "Or", "Xor", "Not"):
    primitive(f"logical_{_name.lower()}")(_logical(_name, False))
    primitive(f"bitwise_{_name.lower()}")(_logical(_name, True))
for _name in ("Floor", "Ceil", "Round"):
    primitive(f"{_name.lower()}.default")(_rounding(_name))
primitive("hardsigmoid")(_unary("HardSigmoid", alpha=1 / 6, beta=0.5))
primitive("mul")(_binary("Mul", "And"))
primitive("maximum")(_binary("Max", "Or"))
primitive("minimum")(_binary("Min", "And"))
primitive("_prelu_kernel")(_binary("PRelu"))
composite("celu")(lambda x, alpha=1.0: aten.elu(x, alpha, 1, 1 / alpha))
composite("ne")(lambda x, y: ~(x == y))
composite("rsqrt")(lambda x: x.sqrt().reciprocal())
# Swish keeps less for its gradient, but is newer than the opset of a file.
primitive("silu")(lambda g, out, x: x * x.sigmoid() if g.is_file else g.op("Swish", x))
composite("round.decimals")(lambda x, decimals: (x * 10.0**decimals).round() / 10.0**decimals)
composite("trunc")(lambda x: torch.where(x < 0, x.ceil(), x.floor()))
composite("frac")(lambda x: x - x.trunc())
composite("floor_divide")(lambda x, y: torch.div(x, y, rounding_mode="floor"))
composite("masked_fill")(lambda x, mask, value: torch.where(mask, value, x))
composite("threshold")(lambda x, threshold, value: torch.where(x <= threshold, value, x))
composite("log_sigmoid")(lambda x: -torch.nn.functional.softplus(-x))
composite("fmax")(lambda x, y: torch.where((x >= y) | y.isnan(), x, y))
composite("fmin")(lambda x, y: torch.where((x <= y) | y.isnan(), x, y))
composite("signbit")(
    lambda x: (x < 0) | ((x == 0) & (1 / x < 0) & x.new_full((), x.is_floating_point()).bool())
)
composite("copysign")(lambda x, y: torch.where(torch.as_tensor(y).signbit(), -x.abs(), x.abs()))


def _is(number: Any, wanted: float) -> bool:
    """An open float stays open."""
    return isinstance(number, int | float) and number == wanted


def _sum(op_type: str) -> Callable[..., Value]:
    def rule(g: Graph, out: Tensor, x: Any, y: Any, alpha: Any = 1) -> Value:
        right = g.cast(y, out.dtype)
        if not _is(alpha, 1):
            right = g.op("Mul", right, g.cast(alpha, out.dtype))
        return g.op("Or" if out.dtype == torch.bool else op_type, g.cast(x, out.dtype), right)

    return rule


primitive("add")(_sum("Add"))
primitive("sub")(_sum("Sub"))
primitive("rsub")(lambda g, out, x, y, alpha=1: _sum("Sub")(g, out, y, x, alpha))


@primitive("sign", "sgn")
def _sign(g: Graph, out: Tensor, x: Tensor) -> Value:
    return g.op("Sign", torch.where(x.isnan(), 0, x) if x.is_floating_point() else g.cast(x, out.dtype))


@primitive("div")
def _div(g: Graph, out: Tensor, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    top = g.cast(x, out.dtype)
    bottom = g.cast(y, out.dtype)
    if rounding_mode is None:
        return g.op("Div", top, bottom)
    if not out.is_floating_point():
        rest = _remainder(g, out, x, y) if rounding_mode == "floor" else _fmod(g, out, x, y)
        return g.op("Div", g.op("Sub", top, rest), bottom)
    zero = g.cast(0, out.dtype)
    plain = g.op("Div", top, bottom)
    if rounding_mode == "trunc":
        return g.op("Where", g.op("Less", plain, zero), g.op("Ceil", plain), g.op("Floor", plain))
    rest = _fmod(g, out, x, y)
    whole = g.op("Round", g.op("Div", g.op("Sub", top, rest), bottom))
    whole = g.op(
        "Where", _differ_in_sign(g, out, rest, bottom), g.op("Sub", whole, g.cast(1, out.dtype)), whole
    )
    return g.op("Where", g.op("Equal", bottom, zero), g.op("Floor", plain), whole)


@primitive("fmod")
def _fmod(g: Graph, out: Tensor, x: Any, y: Any) -> Value:
    top = g.cast(x, out.dtype)
    bottom = g.cast(y, out.dtype)
    rest = g.op("Mod", top, bottom, fmod=1)
    if not out.is_floating_point():
        return rest
    # So also for an infinite divisor.
    return g.op("Where", g.op("Less", g.op("Abs", top), g.op("Abs", bottom)), top, rest)


def _differ_in_sign(g: Graph, out: Tensor, rest: Value, divisor: Value) -> Value:
    return g.op("Less", g.op("Mul", rest, g.op("Sign", divisor)), g.cast(0, out.dtype))


@primitive("remainder")
def _remainder(g: Graph, out: Tensor, x: Any, y: Any) -> Value:
    divisor = g.cast(y, out.dtype)
    if not out.is_floating_point():
        return g.op("Mod", g.cast(x, out.dtype), divisor)
    rest = _fmod(g, out, x, y)
    return g.op("Where", _differ_in_sign(g, out, rest, divisor), g.op("Add", rest, divisor), rest)


@primitive("pow")
def _pow(g: Graph, out: Tensor, x: Any, y: Any) -> Value:
    base = g.cast(x, out.dtype)
    if _is(y, 0.5):
        return g.op("Sqrt", base)
    return g.op("Mul", base, base) if _is(y, 2) else g.op("Pow", base, g.cast(y, out.dtype))


@primitive("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def _where(g: Graph, out: Tensor, condition: Tensor, x: Any, y: Any) -> Any:
    # ONNX Runtime has no Where for truth values.
    if out.dtype == torch.bool:
        return condition & x | ~condition & y
    return g.op("Where", g.cast(condition, torch.bool), g.cast(x, out.dtype), g.cast(y, out.dtype))


primitive("isnan")(lambda g, out, x: g.op("IsNaN", g.cast(x, torch.float32)))
primitive("isinf")(lambda g, out, x: g.op("IsInf", g.cast(x, torch.float32)))
primitive("gelu")(lambda g, out, x, approximate="none": g.op("Gelu", x, approximate=approximate))


@primitive("leaky_relu")
def _leaky_relu(g: Graph, out: Tensor, x: Tensor, slope: Any = 0.01) -> Any:
    if isinstance(slope, torch.SymFloat):
        return torch.where(x > 0, x, x * slope)
    return g.op("LeakyRelu", x, alpha=float(slope))


@primitive("elu")
def _elu(g: Graph, out: Tensor, x: Tensor, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Any:
    if input_scale != 1:
        return scale * torch.where(x > 0, x, alpha * (torch.where(x > 0, 0, x) * input_scale).expm1())
    if scale == 1:
        return g.op("Elu", x, alpha=float(alpha))
    return g.op("Selu", x, alpha=float(alpha), gamma=float(scale))


@primitive("softplus")
def _softplus(g: Graph, out: Tensor, x: Tensor, beta: Any = 1, threshold: Any = 20) -> Any:
    if not _is(beta, 1):
        return torch.nn.functional.softplus(x * beta, 1, threshold) / beta
    soft = g.op("Softplus", x)
    # From 20 on, the two are the same in float32.
    return soft if threshold >= 20 else g.op("Where", x > threshold, x, soft)


def _slope_at_bound(bound: Any) -> float:
    x = torch.zeros((), requires_grad=True, device="cpu")
    return float(torch.autograd.grad(x.clamp(min=bound), x)[0])


# Versions of PyTorch differ on these, so the one at hand is asked: for a number as the bound, and a tensor.
with torch.inference_mode(False), torch.enable_grad():
    _SLOPES = _slope_at_bound(0.0), _slope_at_bound(torch.zeros((), device="cpu"))


@composite("clamp", "clamp_min")
def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    sides = [(min, torch.le, torch.lt, torch.maximum), (max, torch.ge, torch.gt, torch.minimum)]
    for bound, reaches, passes, halving in sides:
        slope = _SLOPES[isinstance(bound, Tensor)]
        if bound is not None and slope == 0.5:
            x = halving(x, torch.zeros_like(x) + bound)
        elif bound is not None:
            x = torch.where((passes if slope else reaches)(x, bound), bound, x)
    return x


composite("clamp_max")(lambda x, max: _clamp(x, None, max))


@composite("hardtanh")
def _hardtanh(x: Tensor, min_val: Any = -1, max_val: Any = 1) -> Tensor:
    return torch.where(x <= min_val, min_val, torch.where(x >= max_val, max_val, x))


@composite("nan_to_num")
def _nan_to_num(x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    if not x.is_floating_point():
        return x
    largest = torch.finfo(x.dtype).max
    y = torch.where(x == torch.inf, largest if posinf is None else posinf, x)
    y = torch.where(x == -torch.inf, -largest if neginf is None else neginf, y)
    return torch.where(x.isnan(), nan or 0.0, y)
