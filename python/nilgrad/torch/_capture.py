"""Captures a module's call with `torch.export`, and refuses what that would leave out of the gradient."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.modules.batchnorm import _NormBase
from torch.utils import _pytree as pytree

from ._rules import NothingToDo, Unsupported

PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)


@dataclass(frozen=True)
class Frame:
    """Nested arguments or results, without their tensors."""

    spec: Any
    # Each leaf that is no tensor, with its place.
    others: tuple[tuple[int, Any], ...]

    @classmethod
    def split(cls, tree: Any) -> tuple["Frame", list[Tensor]]:
        leaves, spec = pytree.tree_flatten(tree)
        others = tuple((at, leaf) for at, leaf in enumerate(leaves) if not isinstance(leaf, Tensor))
        return cls(spec, others), [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def filled(self, tensors: Sequence[Any]) -> Any:
        leaves = list(tensors)
        for at, leaf in self.others:
            leaves.insert(at, leaf)
        return pytree.tree_unflatten(leaves, self.spec)


class _Watch(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__get__:  # type: ignore[attr-defined, unused-ignore]
            return args[0].detach()
        if func == Tensor.data.__set__:  # type: ignore[attr-defined, unused-ignore]
            raise Unsupported("the module assigns to a tensor's .data")
        if func in (Tensor.register_hook, Tensor.retain_grad):
            raise Unsupported(
                f"the module calls {func.__name__} on a tensor; a backward hook cannot run on the device"
            )
        return func(*args, **(kwargs or {}))


def _refuse_own_backward(outputs: list[Tensor]) -> None:
    waiting, seen = [output.grad_fn for output in outputs], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            name = type(node).__name__.removesuffix("Backward")
            raise Unsupported(
                f"{name} is a torch.autograd.Function with a backward of its own; write it with detach(), "
                "as in x + (f(x) - x).detach(), or call it outside the module"
            )
        seen.add(node)
        waiting.extend(earlier for earlier, _ in node.next_functions)


def refuse_parts(module: nn.Module) -> None:
    for name, part in module.named_modules():
        if any(part._get_backward_hooks()) or part._get_backward_pre_hooks():
            raise Unsupported(
                f"{name or type(part).__name__} has a backward hook, which cannot run on the device"
            )
        if (
            isinstance(part, _NormBase)
            and part.training
            and part.track_running_stats
            and part.momentum is None
        ):
            raise Unsupported(f"{name or type(part).__name__} has momentum=None; give it a number")


def _numbers_of(module: nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, int | float) and value == value
    }


def _as_hinted(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """With no hint, a transformer would read its mask's values to see if it can skip the mask."""
    return bool(is_causal)


class _Call(nn.Module):
    def __init__(self, module: nn.Module, arguments: Frame, note: Callable[..., list[Tensor]]) -> None:
        super().__init__()
        self.module, self.arguments, self.note = module, arguments, note

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        copies = [x.clone() for x in inputs]
        versions, (args, kwargs) = [x._version for x in copies], self.arguments.filled(copies)
        buffers = [(part._buffers, *own) for part in self.module.modules() for own in part._buffers.items()]
        numbers = _numbers_of(self.module)
        with _Watch():
            result = self.module(*args, **kwargs)
        if stale := [
            name for name, value in _numbers_of(self.module).items() if numbers.get(name, value) != value
        ]:
            warnings.warn(
                f"{stale[0]} changes as the module runs, but not on the device; use a buffer", stacklevel=2
            )
        # A buffer that got a new tensor gets that tensor's values instead.
        for owner, name, old in buffers:
            if (new := owner[name]) is not old:
                if old is None or new is None or old.shape != new.shape:
                    raise Unsupported(f"the module gives its buffer {name} a new shape as it runs")
                owner[name] = old.copy_(new.detach())
        return self.note(result, {at: x for at, x in enumerate(copies) if x._version != versions[at]})


class Capture:
    """The graph of a call, in which the `axes` of each input are left open if the module allows it."""

    def __init__(
        self, module: nn.Module, arguments: Frame, inputs: Sequence[Tensor], axes: Sequence[Sequence[int]]
    ) -> None:
        self.inputs = [x.detach().cpu().clone(memory_format=torch.contiguous_format) for x in inputs]
        examples = [
            x.clone().requires_grad_(given.requires_grad)
            for x, given in zip(self.inputs, inputs, strict=True)
        ]
        shapes = [{axis: torch.export.Dim.AUTO for axis in own} for own in axes]
        # The fast path is one fused operation, with no derivative.
        fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with (
                torch.enable_grad(),
                patch("torch.nn.modules.transformer._detect_is_causal_mask", _as_hinted),
            ):
                self.program = torch.export.export(
                    _Call(module, arguments, self._note), (examples,), dynamic_shapes=(shapes,), strict=False
                )
        except GuardOnDataDependentSymNode as error:
            raise Unsupported("a branch or a shape in the module depends on a tensor's values") from error
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)

    def _note(self, result: Any, overwritten: dict[int, Tensor]) -> list[Tensor]:
        """The inputs that the module has changed in place follow its outputs."""
        frame, outputs = Frame.split(result)
        self.returned, self.overwritten = len(outputs), list(overwritten)
        outputs += overwritten.values()
        if not outputs:
            raise NothingToDo(
                f"the module returns {type(result).__name__}, with no tensor that can be found in it"
            )
        _refuse_own_backward(outputs)
        for _, leaf in frame.others:
            if not isinstance(leaf, PLAIN):
                warnings.warn(
                    f"the result's {type(leaf).__name__} cannot be formed on the device, and is None",
                    stacklevel=2,
                )
        self.results = Frame(
            frame.spec, tuple((at, leaf if isinstance(leaf, PLAIN) else None) for at, leaf in frame.others)
        )
        self.differentiable = [output.requires_grad for output in outputs]
        self.dtypes = [output.dtype for output in outputs]
        return outputs


def shape_guard(program: torch.export.ExportedProgram, count: int) -> Callable[[Sequence[Tensor]], bool]:
    """Tells whether the last `count` inputs may have the shapes of some others."""
    fakes = [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder"][-count:]
    shapes = fakes[0].fake_mode.shape_env
    guards = shapes.produce_guards_expression(fakes, ignore_static=False)
    return lambda inputs: (
        not guards
        or bool(
            shapes.evaluate_guards_expression(guards, [torch.empty(x.shape, device="meta") for x in inputs])
        )
    )
