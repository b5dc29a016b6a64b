"""The three ways to write a rule. A name is an operator's, or `operator.overload`.

A rule that returns NotImplemented leaves the call to PyTorch's decomposition.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch._ops import OpOverload

Rule = TypeVar("Rule", bound=Callable[..., Any])
_RULES: dict[str, Callable[..., Any]] = {}
DIRECT: dict[str, Callable[..., Any]] = {}


def primitive(*names: str) -> Callable[[Rule], Rule]:
    """For `rule(graph, out, *arguments)`, which writes nodes. `out` has the shape and the type of the
    result."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def composite(*names: str) -> Callable[[Rule], Rule]:
    """For `rule(*arguments)`, which calls other operators."""

    def register(rule: Rule) -> Rule:
        primitive(*names)(lambda _, __, *args, **kwargs: rule(*args, **kwargs))
        return rule

    return register


def direct(*names: str) -> Callable[[Rule], Rule]:
    """For `rule(graph, op, *arguments)`, whose result is taken as it is: a view, or of a shape that values
    decide."""

    def register(rule: Rule) -> Rule:
        DIRECT.update(dict.fromkeys(names, rule))
        return rule

    return register


def rule_for(op: OpOverload) -> Callable[..., Any] | None:
    name = (
        op.overloadpacket.__name__
        if op.namespace == "aten"
        else f"{op.namespace}.{op.overloadpacket.__name__}"
    )
    return _RULES.get(f"{name}.{op._overloadname}") or _RULES.get(name)


def axes_of(x: Tensor, dims: int | Sequence[int] | None) -> list[int]:
    """With none given, all."""
    if isinstance(dims, int):
        dims = [dims]
    return sorted(dim % x.dim() for dim in dims) if dims and x.dim() else list(range(x.dim()))


def along(values: Tensor, like: Tensor, dim: int) -> Tensor:
    """A vector, turned to lie along one axis of another tensor."""
    return values.view(-1, *[1] * (like.dim() - 1 - dim % like.dim()))
