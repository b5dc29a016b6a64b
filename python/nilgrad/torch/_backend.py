"""The back end of `torch.compile(module, backend="nilgrad")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ._rules import NothingToDo
from ._wrap import wrap


class _Bound(nn.Module):
    """A graph that gets everything as arguments, as a module that has the weights among them as its state."""

    def __init__(self, graph: torch.fx.GraphModule, is_state: list[bool]) -> None:
        super().__init__()
        self.graph, self.is_state = graph, is_state

    def forward(self, *inputs: Any) -> Any:
        rest = iter(inputs)
        return self.graph(
            *(getattr(self, f"state{at}") if own else next(rest) for at, own in enumerate(self.is_state))
        )


def backend(
    graph: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` are the keyword arguments of `wrap`."""
    names = [str(node.target) for node in graph.graph.nodes if node.op == "placeholder"]
    is_buffer = [
        isinstance(x, torch.Tensor) and "_buffers_" in name for name, x in zip(names, examples, strict=True)
    ]
    bound = _Bound(
        graph, [isinstance(x, nn.Parameter) or own for x, own in zip(examples, is_buffer, strict=True)]
    )
    wrapped = wrap(bound, **(options or {}))

    # Between two breaks, a graph may only test a weight or count in a buffer. PyTorch runs that.
    is_idle = False

    def run(*arguments: Any) -> Any:
        nonlocal is_idle
        # One graph can serve several modules of a class.
        for at, x in enumerate(arguments):
            if bound.is_state[at]:
                (bound._buffers if is_buffer[at] else bound._parameters)[f"state{at}"] = x
        if not is_idle:
            try:
                return wrapped(*(x for x, own in zip(arguments, bound.is_state, strict=True) if not own))
            except NothingToDo:
                is_idle = True
        return graph(*arguments)

    return run
