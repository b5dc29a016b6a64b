"""Runs the graphs of PyTorch's compiler: for `wrap`, and for `torch.compile(module, backend="nilgrad")`."""

import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import _get_current_dispatch_mode

from .._values import settings
from ._engine import Engine, refuse_transforms
from ._errors import NeedsValues, Unsupported, located, users_line
from ._graph import own_backward
from ._outside import Outside
from ._tracer import tensors_in

# That of the wrapped module which is being called. Modules of one class share their compiled code.
CALLING: ContextVar[tuple[Engine, Outside] | None] = ContextVar("calling", default=None)
_ENGINES: weakref.WeakValueDictionary[str, Engine] = weakref.WeakValueDictionary()


def _function_name(forward: fx.GraphModule) -> str:
    """That of the torch.autograd.Function whose `forward` this graph has been traced from."""
    frames = "".join(node.meta.get("stack_trace") or "" for node in forward.graph.nodes)
    for function in torch.autograd.Function.__subclasses__():
        code = function.forward.__code__
        if any(f'"{code.co_filename}", line {line}, in forward' in frames for _, _, line in code.co_lines()):
            return function.__name__
    return "what it applies"


class _Steps(fx.Interpreter):
    """Runs a graph, and adds the user's name and line to a refusal."""

    def __init__(self, graph: fx.GraphModule, outside: Outside | None = None) -> None:
        """With `outside`, it runs on real tensors, one operator at a time."""
        super().__init__(graph)
        self._outside = outside
        self.extra_traceback = False

    def run_node(self, node: fx.Node) -> Any:
        try:
            return super().run_node(node)
        except Unsupported as cause:
            if str(cause).startswith("nilgrad cannot"):
                raise
            frames = re.split(r"(?m)^(?=  File )", node.meta.get("stack_trace") or "")
            name = getattr(node.target, "__name__", str(node.target))
            raise located(cause, name, users_line(filter(None, frames))) from None

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        is_number = target == "item" and not isinstance(args[0], Tensor)
        return args[0] if is_number else super().call_method(target, args, kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(target, "__name__", "")
        if name == "tag_activation_checkpoint":
            return self._checkpointed(args[0], args[1:])
        if name == "autograd_function_apply":
            raise Unsupported(own_backward(_function_name(args[0])))
        if "functorch" in (getattr(target, "__module__", None) or ""):
            raise Unsupported("a transform of torch.func cannot run on the device")
        if isinstance(target, torch._ops.HigherOrderOperator):
            raise Unsupported("it takes a function, which cannot run on the device")
        return super().call_function(target, args, kwargs)

    def _checkpointed(self, graph: fx.GraphModule, args: Sequence[Any]) -> Any:
        """PyTorch runs it again in the backward pass. That saves memory, and shows if a buffer changes."""
        outside = self._outside
        tracer: Any = _get_current_dispatch_mode()
        if outside is None:
            tracer.graph.is_checkpointed = True

        def changes() -> list[int]:
            return [x._version if outside else tracer.graph.slot(x).changes for x in tensors_in(args)]

        before = changes()
        random_state = torch.get_rng_state() if outside else None
        result = _Steps(graph, outside).run(*args)
        learning = [y for y in tensors_in(result) if y.requires_grad]
        if changes() == before or not learning:
            return result
        if outside is None or random_state is None:
            raise NeedsValues("a checkpoint changes a buffer")

        def run_again(_: object) -> None:
            with torch.random.fork_rng([]), torch.no_grad():
                torch.set_rng_state(random_state)
                with outside:
                    _Steps(graph, outside).run(*args)

        torch.autograd.graph.register_multi_grad_hook(learning, run_again, mode="any")
        return result


def _runner(graph: fx.GraphModule, calling: Callable[[], tuple[Engine, Outside]]) -> Callable[..., Any]:
    # The compiler hands over a float that changes as a tensor.
    arguments = [node.meta.get("grapharg") for node in graph.graph.find_nodes(op="placeholder")]
    floats = [at for at, argument in enumerate(arguments) if getattr(argument, "pass_arg_as_tensor", False)]
    floats = [at for at in floats if all(user.target == "item" for user in list(graph.graph.nodes)[at].users)]

    def function(*args: Any) -> Any:
        return _Steps(graph).run(*args)

    def run(*given: Any) -> Any:
        engine, outside = calling()
        with torch._C.DisableTorchFunction():
            args = list(given)
            for at in floats:
                args[at] = args[at].item()
            refuse_transforms()
            outside.refuse_own_backward(args)
            try:
                return engine.call(function, args, {})
            except NeedsValues:
                pass
        with outside:
            return _Steps(graph, outside).run(*args)

    return run


def _calling() -> tuple[Engine, Outside]:
    calling = CALLING.get()
    assert calling, "a wrapped module is being called"
    return calling


def for_wrap(graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    return _runner(graph, _calling)


def backend(
    graph: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` are the keyword arguments of `wrap`. Graphs with the same ones share their weights."""
    rest = dict(options or {})
    device = rest.pop("device", "auto")
    engine = _ENGINES.setdefault(f"{device} {settings(rest)}", Engine(device, rest))

    reason: Any = graph.compile_subgraph_reason
    ends_call = not reason.graph_break

    def calling() -> tuple[Engine, Outside]:
        engine.solvers.calls += ends_call
        return engine, Outside(engine)

    return _runner(graph, calling)
