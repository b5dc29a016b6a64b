"""A module whose forward pass and sweeps run in nilgrad, inside PyTorch's autograd.

PyTorch's compiler follows the module's Python, guards on what that reads, and replays its side effects. Its
graphs go to the device, and so does each operator that it leaves outside of them.
"""

import functools
import itertools
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from .._model import Device
from ._backend import CALLING, for_wrap
from ._engine import Engine, refuse_transforms
from ._outside import Outside
from ._state import as_arguments, attributes_kept

Module = TypeVar("Module", bound=nn.Module)
# By default the compiler does not notice a hook that is added later, and soon gives up on a function.
_COMPILER = {"skip_nnmodule_hook_guards": False, "recompile_limit": 32, "suppress_errors": True}
_NUMBERS = itertools.count()


def _in_one_graph(call: Any, module: Any, args: Any, kwargs: Any) -> Any:
    """None if the compiler has stood aside."""
    if not torch.compiler.is_dynamo_compiling():
        return None
    with torch._dynamo.error_on_graph_break(True):
        return [call(module, *args, **kwargs)]


def _in_pieces(call: Any, module: Any, args: Any, kwargs: Any) -> Any:
    return call(module, *args, **kwargs)


def _compiled(function: Any) -> Any:
    """The compiler keeps its graphs with a function's code, so each wrapped module gets a copy of that."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_NUMBERS)}")
    return torch.compile(types.FunctionType(code, dict(globals())), backend=for_wrap)


def _call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


@contextmanager
def without_fused_layers() -> Iterator[None]:
    """In eval(), PyTorch would run a whole transformer layer as one operator."""
    was_on = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        if was_on:
            torch.backends.mha.set_fastpath_enabled(True)


class _Runner:
    def __init__(self, module: nn.Module, engine: Engine) -> None:
        self.module = module
        self.engine = engine
        self._in_one_graph = _compiled(_in_one_graph)
        self._in_pieces = _compiled(_in_pieces)
        self._breaks = False

    def __call__(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return call(self.module, *args, **kwargs)
        refuse_transforms()
        outside = Outside(self.engine)
        self.engine.solvers.calls += 1
        before = CALLING.set((self.engine, outside))
        try:
            with torch._dynamo.config.patch(_COMPILER), without_fused_layers():
                return self._run(outside, call, args, kwargs)
        finally:
            CALLING.reset(before)

    def _run(self, outside: Outside, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Most modules are one graph, which compiles sooner with nothing to watch the calls outside it."""
        # Under a dispatch mode the compiler would stand aside, and might not come back.
        if torch._C._len_torch_dispatch_stack():
            with outside:
                return call(self.module, *args, **kwargs)
        breaks = self._breaks
        if not breaks:
            try:
                found = self._in_one_graph(call, self.module, args, kwargs)
                if found is not None:
                    return found[0]
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit):
                breaks = True
        with outside:
            result = self._in_pieces(call, self.module, args, kwargs)
        self._breaks = breaks
        return result


def _stand_in(module: Module, runner: _Runner) -> Module:
    """It shares all of the module's attributes, and its class differs only in how it is called."""
    base: Any = type(module)
    solvers = runner.engine.solvers

    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Libraries put a function of their own around `forward`, which the module's call then comes back
        # through.
        if torch.compiler.is_dynamo_compiling() or (CALLING.get() or [None])[0] is runner.engine:
            return base.forward(module, *args, **kwargs)
        return runner(base.forward, args, kwargs)

    def change_class(self: Any, new: Any) -> None:
        """As a parametrization does."""
        module.__class__ = new
        type(self).__bases__ = (new,)

    members: dict[str, Any] = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__class__": property(lambda _: type(module), change_class),
        "__new__": lambda _, *args, **kwargs: base(*args, **kwargs),
        "__call__": lambda _, *args, **kwargs: runner(_call, args, kwargs),
        "__reduce_ex__": lambda *_: (_wrapped, (module, solvers.device, solvers.options)),
        "forward": forward,
        "_nilgrad": runner,
    }
    # Each new token would be compiled for.
    if hasattr(base, "generate"):
        members["generate"] = property(lambda _: module.generate)
    stand_in: Module = object.__new__(type(base)(base.__name__, (base,), members))
    object.__setattr__(stand_in, "__dict__", vars(module))
    return stand_in


def unwrapped(module: Module) -> Module:
    runner = vars(type(module)).get("_nilgrad")
    return runner.module if runner else module


def _wrapped(module: Module, device: str | int | Device, options: Mapping[str, Any]) -> Module:
    module = unwrapped(module)
    return _stand_in(module, _Runner(module, Engine(device, options)))


def _rehearse(wrapped: nn.Module, example: Any) -> None:
    args, kwargs = pytree.tree_map_only(
        Tensor, lambda x: x.detach().requires_grad_(x.requires_grad).clone(), as_arguments(example)
    )
    buffers = [(x, x.clone()) for x in wrapped.buffers()]
    try:
        with attributes_kept(wrapped), torch.random.fork_rng([]):
            wrapped(*args, **kwargs)
    finally:
        for x, old in buffers:
            x.data.copy_(old)


def wrap(module: Module, example: Any = None, device: str | int | Device = "auto", **options: Any) -> Module:
    """The same module, but that nilgrad computes its forward pass and its gradients.

    With an `example` of its arguments, it is compiled at once, and else at its first call. `options` are
    a Solver's, such as memory_limit, precision or terms.
    """
    wrapped = _wrapped(module, device, options)
    if example is not None:
        _rehearse(wrapped, example)
    return wrapped
