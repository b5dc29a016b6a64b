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
from ._capture import Capture, Frame, refuse_parts
from ._rules import Unsupported
from ._translate import Translation, state_of
from ._wrap import Wrapped, as_arguments


def _names(tree: Any, stem: str) -> list[str]:
    """For each tensor: its keys, or the stem with its place."""
    paths = [path for path, leaf in pytree.tree_flatten_with_path(tree)[0] if isinstance(leaf, Tensor)]
    words = [
        [str(getattr(key, "key", getattr(key, "name", getattr(key, "idx", "")))) for key in path]
        for path in paths
    ]
    named = ["_".join(own if own and not own[0].isdigit() else [stem, *own]) for own in words]
    return [stem] if named == [f"{stem}_0"] else named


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
    flags = [(part, part.training) for part in module.modules()]
    held = []
    try:
        set_modes(module)
        refuse_parts(module)
        trains = any(part.training for part in module.modules())
        for part in module.modules():
            is_plain = type(part).forward is _BatchNorm.forward and "forward" not in vars(part)
            if isinstance(part, _BatchNorm) and trains and not part.training and part.track_running_stats:
                if not is_plain:
                    raise Unsupported(f"a {type(part).__name__} is in eval() mode and other parts are not")
                vars(part)["forward"] = partial(_by_statistics, part)
                held.append(part)
            if isinstance(part, _NormBase):
                part.training = False
        yield
    finally:
        for part in held:
            del vars(part)["forward"]
        for part, flag in flags:
            part.training = flag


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
    module = module._module if isinstance(module, Wrapped) else module
    for name, parameter in module.named_parameters():
        if parameter._backward_hooks:
            raise Unsupported(f"{name} has a backward hook, which a file cannot hold")
    args, kwargs = as_arguments(example)
    (arguments, given), names = Frame.split((args, kwargs)), _names(args or kwargs, "input")
    if not given or any(x.numel() == 0 for x in given):
        raise ValueError("the example must have tensors, with at least one row")
    axes = _open_axes(dict(zip(names, given, strict=True)), lengths)
    # The tracer takes a length of 1 for a constant. Any input of floats may be asked for its gradient.
    inputs = [
        torch.cat([x, x]) if 0 in own and len(x) == 1 else x for x, own in zip(given, axes, strict=True)
    ]
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    with _modes(module, set_modes):
        capture = Capture(module, arguments, inputs, [sorted(own) for own in axes])
        outputs = _names(capture.results.filled([torch.empty(0)] * capture.returned), "output")
        ports = [*outputs, *(f"new {names[at]}" for at in capture.overwritten)]
        requires_grad = {name: x.requires_grad for name, x in module.named_parameters()}
        proto, _ = Translation(module, capture, open_norms=False).to_onnx(names, ports, axes, requires_grad)
        del proto.graph.output[capture.returned :]
        for node in proto.graph.node:
            if node.op_type == "Dropout":
                del node.input[2:]
        if unused := requires_grad.keys() - {own.name for own in proto.graph.initializer}:
            warnings.warn(f"no output depends on {', '.join(sorted(unused))}", stacklevel=4)
        data: bytes = proto.SerializeToString()
        args, kwargs = arguments.filled([x.detach().clone() for x in inputs])
        with torch.no_grad():
            wanted = Frame.split(module.eval()(*args, **kwargs))[1]
    if len(outputs) != len(wanted) and not may_add_outputs:
        raise Unsupported(f"it gives {len(outputs)} outputs, and {len(wanted)} in eval() mode")
    predictor = Predictor(Model.from_onnx(data), len(inputs[0]) if inputs[0].dim() else 1, "cpu")
    got = predictor.predict_named(dict(zip(names, inputs, strict=True)))
    for name, want in zip(outputs, wanted, strict=False):
        # Coarser types round more.
        tolerance = max(_onnx.TOLERANCE, 16 * torch.finfo(want.dtype).eps) if want.is_floating_point() else 0
        _onnx.require_close(got[name], want.cpu().double().numpy(), f"the output {name!r}", tolerance)
    return data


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
        own = trained.get(first_names.get(id(x), name))
        state[name] = (
            x.detach().clone() if own is None else torch.from_numpy(np.array(own)).to(x.device, x.dtype)
        )
    return state
