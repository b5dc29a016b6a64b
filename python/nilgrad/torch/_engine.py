"""Runs functions of tensors on one device. It keeps their traces."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._model import Device
from ._errors import Unsupported
from ._solvers import Solvers
from ._trace import Trace, is_weight

_MOST_TRACES = 512
# The traces that may differ in nothing but floats and fixed values.
_MOST_ALIKE = 8
_PLAIN = (type(None), bool, int, str, type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)


def _outline(tree: Any, tensors: dict[int, Tensor], floats: list[float]) -> Any:
    """What a trace takes as fixed in nested arguments. Their tensors and floats are collected."""
    if isinstance(tree, Tensor):
        if id(tree) in tensors:
            return list(tensors).index(id(tree))
        tensors[id(tree)] = tree
        return tree.shape, tree.stride(), tree.dtype, tree.device, tree.requires_grad, is_weight(tree)
    if isinstance(tree, float):
        floats.append(tree)
        return float
    if isinstance(tree, slice):
        return slice, _outline([tree.start, tree.stop, tree.step], tensors, floats)
    if isinstance(tree, dict):
        return tuple(tree), _outline(list(tree.values()), tensors, floats)
    if isinstance(tree, list | tuple):
        return type(tree), *(_outline(part, tensors, floats) for part in tree)
    # Any other object may have changed since the last call.
    return (type(tree), tree) if isinstance(tree, _PLAIN) else object()


def _ambience() -> Any:
    kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    return torch.is_grad_enabled(), torch.get_default_dtype(), *map(torch.get_autocast_dtype, kinds)


class Engine:
    """`options` are a Solver's."""

    def __init__(self, device: str | int | Device, options: Mapping[str, Any]) -> None:
        self.solvers = Solvers(device, options)
        self.traces: OrderedDict[Any, list[Trace]] = OrderedDict()
        self._lock = threading.RLock()

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any, is_lone: bool = False) -> Any:
        """`is_lone` says that the function is one of PyTorch's operators."""
        found: dict[int, Tensor] = {}
        floats: list[float] = []
        key = (function, _outline((args, kwargs), found, floats), _ambience())
        tensors = list(found.values())
        with self._lock:
            alike = self.traces.setdefault(key, [])
            self.traces.move_to_end(key)
            trace = next((trace for trace in alike if trace.serves(tensors, floats)), None)
            if trace is None:
                # A float is left open once it has been seen to change.
                opens = [
                    math.isfinite(x) and any(other.floats[at] != x for other in alike)
                    for at, x in enumerate(floats)
                ]
                trace = Trace(function, (args, kwargs), tensors, floats, opens, is_lone)
                alike[:] = [trace, *alike][:_MOST_ALIKE]
            if len(self.traces) > _MOST_TRACES:
                self.traces.popitem(last=False)
        result = trace.run(tensors, floats, self.solvers.run)
        torch.set_grad_enabled(trace.leaves_grad_on)
        return result


def refuse_transforms() -> None:
    if torch._C._are_functorch_transforms_active():
        kind = torch._C._functorch.peek_interpreter_stack().key().name.lower()
        raise Unsupported(
            f"torch.func's {kind} (as in vmap, grad, vjp, jvp, jacrev, jacfwd or hessian) cannot follow "
            "a module on the device; use torch.autograd.grad or torch.autograd.functional"
        )
    if torch.autograd.forward_ad._current_level >= 0:
        raise Unsupported(
            "forward_ad cannot follow a module on the device; use torch.autograd.functional.jvp"
        )
