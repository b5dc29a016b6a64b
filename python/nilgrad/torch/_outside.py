"""Operators that are called outside of any graph, where PyTorch's compiler has left Python to run.

Each that computes with floats goes to the device as a graph of its own. PyTorch keeps those that take views,
copy, make new tensors, or work on whole numbers.
"""

import traceback
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._engine import Engine
from ._errors import Empty, Unsupported, located, users_line
from ._graph import own_backward
from ._tracer import LocalMode, tensors_in

_BOOKKEEPING = """
    _local_scalar_dense _to_copy clone copy_ fill_ zero_ _unsafe_view lift_fresh equal nonzero
    empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full new_empty_strided
    rand_like randn_like randint_like uniform_ normal_ bernoulli_ exponential_
    _assert_async set_ shallow_copy_data_
""".split()
# They show a tensor, or start a backward pass.
_NO_OPERATORS = (
    Tensor.__repr__,
    Tensor.__format__,
    Tensor.backward,
    torch.autograd.backward,
    torch.autograd.grad,
)


class _Computes(Exception):
    pass


class _Tripwire(LocalMode):
    """Stops a call at its first operator that computes with floats."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_plain = (
            op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket.__name__ in _BOOKKEEPING
        )
        if not is_plain and any(x.is_floating_point() for x in tensors_in((args, kwargs))):
            raise _Computes
        return op(*args, **(kwargs or {}))


def _function_name() -> str:
    """That of the torch.autograd.Function which is being applied."""
    kinds = (
        frame.f_locals.get("cls")
        for frame, _ in traceback.walk_stack(None)
        if frame.f_code.co_name == "apply"
    )
    return next((kind.__name__ for kind in kinds if isinstance(kind, type)), "its caller")


class Outside(TorchFunctionMode):
    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine
        self._follows_tangents = torch._C._is_fwd_grad_enabled()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **(kwargs or {}))
        return self._run(function, args, kwargs or {})

    def refuse_own_backward(self, args: Any) -> None:
        """PyTorch turns forward-mode derivatives off in a Function. Its backward would run unseen."""
        is_inside = self._follows_tangents and not torch._C._is_fwd_grad_enabled()
        if (
            is_inside
            and not torch.is_inference_mode_enabled()
            and any(x.requires_grad for x in tensors_in(args))
        ):
            raise Unsupported(own_backward(_function_name()))

    @torch.compiler.disable  # type: ignore[untyped-decorator, misc, unused-ignore]
    def _run(self, function: Any, args: Any, kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            if function in _NO_OPERATORS:
                return function(*args, **kwargs)
            try:
                with _Tripwire():  # type: ignore[no-untyped-call, unused-ignore]
                    return function(*args, **kwargs)
            except _Computes:
                pass
            try:
                self.refuse_own_backward(args)
                return self._engine.call(function, args, kwargs, is_lone=True)
            except Empty:
                # There is nothing to compute.
                return function(*args, **kwargs)
            except Unsupported as cause:
                raise located(cause, getattr(function, "__name__", str(function)), users_line()) from None


# The compiler may follow a call into it, but must not take it for a function of the user's.
torch._dynamo.eval_frame.skip_code(Outside.__torch_function__.__code__)
