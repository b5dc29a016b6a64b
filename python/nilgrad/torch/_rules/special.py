"""Functions whose plain formula loses digits, overflows, or has NaN for a gradient.

Where a function has two formulas, each gets a harmless argument outside its own range, since the gradient of
the one that is not chosen is 0 times its slope.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .table import composite

aten = torch.ops.aten
Formula = Callable[[Tensor], Tensor]
# Bernoulli's numbers B₂, B₄, B₆ and B₈, for Stirling's series. From `_FAR` on, that is exact in float32.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30)
_FAR = 4


def _real(x: Any) -> Tensor:
    tensor = x if isinstance(x, Tensor) else torch.scalar_tensor(x)
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())


def _either(x: Tensor, chosen: Tensor, first: Formula, second: Formula, harmless: float) -> Tensor:
    return torch.where(
        chosen, first(torch.where(chosen, x, harmless)), second(torch.where(chosen, harmless, x))
    )


@composite("expm1")
def _expm1(x: Tensor) -> Tensor:
    return _either(
        _real(x), x.abs() < 1, lambda x: 2 * (x / 2).sinh() * (x / 2).exp(), lambda x: x.exp() - 1, 0
    )


@composite("log1p")
def _log1p(x: Tensor) -> Tensor:
    return _either(_real(x), x.abs() < 0.5, lambda x: 2 * (x / (2 + x)).atanh(), lambda x: (1 + x).log(), 0)


composite("log2")(lambda x: x.log() / math.log(2))
composite("log10")(lambda x: x.log() / math.log(10))
composite("exp2")(lambda x: 2.0**x)
composite("logaddexp2")(lambda x, y: torch.logaddexp(x * math.log(2), y * math.log(2)) / math.log(2))


@composite("hypot")
def _hypot(x: Tensor, y: Tensor) -> Any:
    sides = torch.stack(torch.broadcast_tensors(x, y), -1)
    unit = sides.detach().abs().amax(-1).clamp(1e-30, 1e30)
    length = unit * torch.linalg.vector_norm(sides / unit[..., None], dim=-1)
    return torch.where(x.isinf() | y.isinf(), torch.inf, length)


@composite("logaddexp")
def _logaddexp(x: Tensor, y: Tensor) -> Tensor:
    larger = torch.where(x < y, y, x)
    gap = torch.where(x < y, x, y) - larger
    return larger + torch.nn.functional.softplus(torch.where((x == y) & x.isinf(), 0, gap))


@composite("sinc")
def _sinc(x: Tensor) -> Tensor:
    def series(angle: Tensor) -> Tensor:
        return 1 - angle**2 / 6 * (1 - angle**2 / 20 * (1 - angle**2 / 42))

    return _either(math.pi * x, x.abs() < 0.1, series, lambda angle: angle.sin() / angle, 1)


@composite("atan2")
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    are_infinite = x.isinf() & y.isinf()
    x, y = (torch.where(are_infinite, side.sign(), side) for side in (x, y))
    is_steep = y.abs() > x.abs()
    larger = torch.where(is_steep, y, x)
    angle = (torch.where(is_steep, x, y) / torch.where(larger == 0, torch.inf, larger)).atan()
    half_turn = torch.where(y.signbit(), -math.pi, math.pi)
    return torch.where(is_steep, half_turn / 2 - angle, torch.where(x.signbit(), half_turn + angle, angle))


def _times_log(x: Any, y: Any, log: Formula, pole: float) -> Tensor:
    x = _real(x)
    y = _real(y)
    is_void = (x == 0) & (y <= pole)
    product = x * log(torch.where(is_void | ((x == 0) & y.isinf()), pole + 1, y))
    return torch.where(is_void, 0, product)


composite("xlogy")(lambda x, y: _times_log(x, y, torch.log, 0))
composite("special_xlog1py")(lambda x, y: _times_log(x, y, torch.log1p, -1))


@composite("logit")
def _logit(x: Tensor, eps: Any = None) -> Tensor:
    if eps is not None:
        x = torch.where(x < eps, eps, torch.where(x > 1 - eps, 1 - eps, x))
    return (x / (1 - x)).log()


def _far_erfcx(x: Tensor) -> Tensor:
    """Laplace's continued fraction, for x from 1.5 on."""
    below = x
    for term in range(24, 0, -1):
        below = x + term / 2 / below
    return 1 / math.sqrt(math.pi) / below


@composite("erfc")
def _erfc(x: Tensor) -> Tensor:
    return _either(_real(x), x < 1.5, lambda x: 1 - x.erf(), lambda x: (-x * x).exp() * _far_erfcx(x), 2)


@composite("special_erfcx")
def _erfcx(x: Tensor) -> Tensor:
    return _either(_real(x), x < 1.5, lambda x: (x * x).exp() * (1 - x.erf()), _far_erfcx, 2)


@composite("special_log_ndtr")
def _log_ndtr(x: Tensor) -> Tensor:
    def tail(t: Tensor) -> Tensor:
        return (_erfcx(t) / 2).log() - t * t

    return _either(x * -math.sqrt(0.5), x < -1, tail, lambda t: (_erfc(-t) / -2).log1p(), 0)


@composite("lgamma")
def _lgamma(x: Tensor) -> Tensor:
    def positive(x: Tensor) -> Tensor:
        far = x + _FAR
        series = sum(b / (2 * n * (2 * n - 1)) * far ** (1 - 2 * n) for n, b in enumerate(_BERNOULLI, 1))
        steps = sum((x + step).log() for step in range(_FAR))
        return (far - 0.5) * far.log() - far + math.log(2 * math.pi) / 2 + series - steps

    def reflected(x: Tensor) -> Tensor:
        return math.log(math.pi) - (math.pi * (x - x.round())).sin().abs().log() - positive(1 - x)

    return torch.where(x.isinf(), torch.inf, _either(_real(x), x >= 0, positive, reflected, 0.5))


@composite("digamma")
def _digamma(x: Tensor) -> Tensor:
    def positive(x: Tensor) -> Tensor:
        far = x + _FAR
        series = sum(b / (2 * n) * far ** (-2 * n) for n, b in enumerate(_BERNOULLI, 1))
        return far.log() - 0.5 / far - series - 1 / x - sum(1 / (x + step) for step in range(1, _FAR))

    def reflected(x: Tensor) -> Tensor:
        pole = torch.where(x == x.round(), torch.nan, 0)
        return positive(1 - x) - math.pi / (math.pi * (x - x.round())).tan() + pole

    return _either(_real(x), x >= 0, positive, reflected, 0.5)


@composite("polygamma")
def _polygamma(order: int, x: Tensor) -> Any:
    """The sum of 1 / (x + k)^(order + 1) over all k, whose tail follows from Euler and Maclaurin's
    formula."""
    if order == 0:
        return _digamma(x)
    power = order + 1

    def positive(x: Tensor) -> Tensor:
        far = x + 2 * _FAR
        terms = [
            b * math.perm(order + 2 * n - 1, 2 * n - 1) / math.factorial(2 * n)
            for n, b in enumerate(_BERNOULLI, 1)
        ]
        tail = (
            far**-order / order
            + far**-power / 2
            + sum(t * far ** (-order - 2 * n) for n, t in enumerate(terms, 1))
        )
        return tail + sum((x + step) ** -power for step in range(2 * _FAR))

    def negative(x: Tensor) -> Any:
        # The terms from x up to 0 are those of one sum, less those of another.
        part = x - x.floor()
        return positive(part) + (-1) ** power * (positive(1 - part) - positive(1 - x))

    return (-1) ** power * math.factorial(order) * _either(_real(x), x >= 0, positive, negative, 0.5)


def _inverse_erfc(tail: Tensor) -> Tensor:
    """For a tail from 0 to 1, by Newton's steps on its logarithm. The last ones make the derivatives right
    too."""
    wanted = torch.where(tail == 0, 1, tail).log()
    x = (-wanted).sqrt().detach()
    for _ in range(5):
        scaled = _erfcx(x)
        x = x + (scaled.log() - x * x - wanted) * scaled * (math.sqrt(math.pi) / 2)
    return torch.where(tail == 0, torch.inf, x)


@composite("erfinv")
def _erfinv(y: Tensor) -> Tensor:
    def central(y: Tensor) -> Tensor:
        x = y.detach()
        for _ in range(4):
            x = x + (y - x.erf()) * (x * x).exp() * (math.sqrt(math.pi) / 2)
        return x

    return _either(_real(y), y.abs() < 0.6, central, lambda y: y.sign() * _inverse_erfc(1 - y.abs()), 0.5)


composite("special_ndtri")(
    lambda p: torch.where(p < 0.5, -1, 1) * math.sqrt(2) * _inverse_erfc(2 * torch.where(p < 0.5, p, 1 - p))
)
composite("angle")(lambda x: torch.where(x.isnan(), x, (x < 0) * math.pi))


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses.mean() if reduction == 1 else losses.sum() if reduction == 2 else losses


@composite("binary_cross_entropy")
def _binary_cross_entropy(p: Tensor, target: Tensor, weight: Any = None, reduction: int = 1) -> Tensor:
    """PyTorch stops the logarithms at −100, and the denominator of the slope at 10⁻¹²."""
    is_sure = p * (1 - p) < 1e-12
    fixed = p.detach()
    safe = torch.where(is_sure, 0.5, p)
    usual = (target - 1) * (-safe).log1p() - target * safe.log()
    limit = (target - 1) * (-fixed).log1p().clamp(min=-100) - target * fixed.log().clamp(min=-100)
    losses = torch.where(is_sure, limit + (p - fixed) * (fixed - target.detach()) * 1e12, usual)
    return _reduced(losses if weight is None else losses * weight, reduction)
