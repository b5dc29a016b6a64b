"""A module as an ONNX file that keeps its parameters' names and its gradient."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torch.utils import _pytree as pytree

from .. import _onnx
from .._model import Model
from .._solver import Predictor
from .._values import Array, FilePath
from ._errors import Unsupported
from ._file import names_of, to_onnx
from ._state import as_arguments, attributes_kept, state_of
from ._wrap import unwrapped, without_fused_layers


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _refuse_parts(module: nn.Module) -> None:
    for name, part in module.named_modules():
        if any(part._get_backward_hooks()) or part._get_backward_pre_hooks():
            raise Unsupported(f"{name or type(part).__name__} has a backward hook, which a file cannot hold")
        if (
            isinstance(part, _NormBase)
            and part.training
            and part.track_running_stats
            and part.momentum is None
        ):
            raise Unsupported(f"{name or type(part).__name__} has momentum=None; give it a number")


def _open_axes(inputs: Mapping[str, Tensor], lengths: Mapping[str, int]) -> list[dict[int, str]]:
    rows = next(iter(inputs.values())).shape[:1]
    axes = {name: {0: "batch"} if x.dim() and x.shape[:1] == rows else {} for name, x in inputs.items()}
    for key, axis in lengths.items():
        length, _, source = key.partition(":")
        like = inputs[source] if source else next(iter(inputs.values()))
        if not 0 < axis < like.dim() or like.shape[axis] < 3:
            raise ValueError(f"the example needs an axis {axis} of at least 3 elements for {length!r}")
        for name, x in inputs.items():
            if x.shape[axis : axis + 1] == like.shape[axis : axis + 1]:
                axes[name][axis] = length
    return list(axes.values())


def _in_training(module: nn.Module) -> None:
    """A module that is in training already keeps the mode of each part."""
    if not any(part.training for part in module.modules()):
        module.train()


def _with_dropout_alone(module: nn.Module) -> None:
    _in_training(module)
    for part in module.modules():
        part.training &= isinstance(part, (_DropoutNd, _NormBase, nn.MultiheadAttention, nn.RNNBase))


def _by_statistics(norm: Any, x: Tensor) -> Tensor:
    shape = [-1, *[1] * (x.dim() - 2)]
    y: Tensor = (x - norm.running_mean.view(shape)) * (norm.running_var + norm.eps).rsqrt().view(shape)
    return y * norm.weight.view(shape) + norm.bias.view(shape) if norm.affine else y


@contextmanager
def _modes(module: nn.Module, set_modes: Callable[[nn.Module], object]) -> Iterator[None]:
    """The file has one form of batch norm for both modes, which is traced as in eval(). One that stays in
    eval() while other parts train is written out, so that it keeps its statistics."""
    with attributes_kept(module):
        set_modes(module)
        _refuse_parts(module)
        trains = any(part.training for part in module.modules())
        for part in module.modules():
            is_plain = type(part).forward is _BatchNorm.forward and "forward" not in vars(part)
            if isinstance(part, _BatchNorm) and trains and not part.training and part.track_running_stats:
                if not is_plain:
                    raise Unsupported(f"a {type(part).__name__} is in eval() mode and other parts are not")
                vars(part)["forward"] = partial(_by_statistics, part)
            if isinstance(part, _NormBase):
                part.training = False
        yield


def default_mode(module: nn.Module) -> str:
    """The library's name for the mode that a module is in."""
    if not any(part.training for part in module.modules()):
        return "eval"
    # With no batch norm the two are the same, but "auto" resumes a checkpoint of version 2 in "eval".
    return "auto" if any(isinstance(part, _BatchNorm) for part in module.modules()) else "train"


def _exported(module: nn.Module, example: Any, lengths: Mapping[str, int], training: bool | None) -> bytes:
    translate = partial(_translated, module, example, lengths)
    if training is not None:
        return translate(_in_training if training else nn.Module.eval, may_add_outputs=training)
    try:
        return translate(_in_training)
    # The module's own code for train() mode may fail in any way under the tracer.
    except Exception as error:
        cause = str(error).partition("\n")[0]
    try:
        data, kept = translate(_with_dropout_alone), "only its dropout layers"
    except Exception:
        data, kept = translate(nn.Module.eval), "no dropout"
    warnings.warn(
        f"the module's train() mode cannot be exported, so the file has {kept}: {cause}", stacklevel=3
    )
    return data


def _translated(
    module: nn.Module,
    example: Any,
    lengths: Mapping[str, int],
    set_modes: Callable[[nn.Module], object],
    may_add_outputs: bool = False,
) -> bytes:
    module = unwrapped(module)
    for name, parameter in module.named_parameters():
        if parameter._backward_hooks:
            raise Unsupported(f"{name} has a backward hook, which a file cannot hold")
    args, kwargs = as_arguments(example)
    given = _tensors((args, kwargs))
    names = names_of(args or kwargs, "input")
    if not given or any(x.numel() == 0 for x in given):
        raise ValueError("the example must have tensors, with at least one row")
    axes = _open_axes(dict(zip(names, given, strict=True)), lengths)
    # The tracer takes a length of 1 for a constant.
    inputs = [
        torch.cat([x, x]) if 0 in open_axes and len(x) == 1 else x
        for x, open_axes in zip(given, axes, strict=True)
    ]

    def call(tensors: list[Tensor]) -> Any:
        rest = iter(tensors)
        filled_args, filled_kwargs = pytree.tree_map_only(Tensor, lambda _: next(rest), (args, kwargs))
        return module(*filled_args, **filled_kwargs)

    with _modes(module, set_modes):
        proto, doubts = to_onnx(module, call, dict(zip(names, inputs, strict=True)), axes)
    outputs = [port.name for port in proto.graph.output]
    if unused := dict(module.named_parameters()).keys() - {tensor.name for tensor in proto.graph.initializer}:
        warnings.warn(f"no output depends on {', '.join(sorted(unused))}", stacklevel=4)
    data: bytes = proto.SerializeToString()
    model = Model.from_onnx(data)

    def run(tensors: list[Tensor]) -> list[tuple[str, Array, Tensor]]:
        """Each output as the file and the module give it."""
        with _modes(module, nn.Module.eval), torch.no_grad(), without_fused_layers():
            wanted = _tensors(call([x.detach().clone() for x in tensors]))
        if len(outputs) != len(wanted) and not may_add_outputs:
            raise Unsupported(f"it gives {len(outputs)} outputs, and {len(wanted)} in eval() mode")
        predictor = Predictor(model, len(tensors[0]) if tensors[0].dim() else 1, "cpu")
        got = predictor.predict_named(dict(zip(names, tensors, strict=True)))
        return [(name, got[name], want) for name, want in zip(outputs, wanted, strict=False)]

    for name, got, want in run(inputs):
        _require_close(got, want, f"the output {name!r}")
    for axis_name, length in doubts:
        try:
            found = run(
                [_resized(x, open_axes, axis_name, length) for x, open_axes in zip(inputs, axes, strict=True)]
            )
        # Either of the two may refuse that length, which is no wrong result.
        except (ValueError, RuntimeError, IndexError, AssertionError):
            continue
        for name, got, want in found:
            what = f"the module's code depends on {axis_name!r}: where that is {length}, the output {name!r}"
            _require_close(got.squeeze(), want.squeeze(), what)
    return data


def _resized(x: Tensor, open_axes: Mapping[int, str], name: str, length: int) -> Tensor:
    for axis in (axis for axis in open_axes if open_axes[axis] == name):
        x = x.index_select(axis, torch.arange(length, device=x.device) % x.shape[axis])
    return x


def _require_close(got: Array, want: Tensor, what: str) -> None:
    # Coarser types round more.
    tolerance = max(_onnx.TOLERANCE, 16 * torch.finfo(want.dtype).eps) if want.is_floating_point() else 0
    _onnx.require_close(got, want.cpu().double().numpy(), what, tolerance)


def export(
    module: nn.Module,
    example: Any,
    path: FilePath,
    lengths: Mapping[str, int] | None = None,
    training: bool | None = None,
) -> None:
    """Writes `module` to one ONNX file, with an open batch where the module allows that.

    `example` is a tuple of its arguments, or a dict of its keyword arguments. `lengths` leaves further axes
    open: {"length": 1} names axis 1 of each input that is as long there as the first, and {"length:ids": 1}
    that of the input `ids` and those like it.

    The file runs as in eval(), and keeps train()'s dropout for training. With `training=False` it has none,
    and with True it is an error if any part of train() mode cannot be exported.

    Raises ValueError, and leaves `path` as it was, unless the file gives the example's outputs.
    """
    _onnx.write(_exported(module, example, lengths or {}, training), path)


def to_model(
    module: nn.Module, example: Any, lengths: Mapping[str, int] | None = None, training: bool | None = None
) -> Model:
    """The same with no file."""
    return Model.from_onnx(_exported(module, example, lengths or {}, training))


def state_dict(module: nn.Module, trained: Mapping[str, Array]) -> dict[str, Any]:
    """The module's state_dict with the values of `Model.state_dict()`, also under tied weights' names."""
    first_names = {id(x): name for name, x in state_of(module).items()}
    state = {}
    for name, x in module.state_dict(keep_vars=True).items():
        values = trained.get(first_names.get(id(x), name))
        state[name] = (
            x.detach().clone() if values is None else torch.from_numpy(np.array(values)).to(x.device, x.dtype)
        )
    return state
