"""A module as an ONNX file that keeps its parameters' names and its gradient."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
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


def _set_modes(module: nn.Module, training: bool) -> None:
    """A module that is in training already keeps the mode of each part."""
    is_own = training and any(part.training for part in module.modules())
    if not is_own:
        module.train(training)
    refuse_parts(module)
    for name, part in module.named_modules():
        if isinstance(part, _NormBase):
            # The library has one form of batch norm for both modes, and one switch for all.
            if training and not part.training:
                raise Unsupported(f"{name} is in eval() mode and other parts are not; give all one mode")
            part.training = False


def _translated(module: nn.Module, example: Any, lengths: Mapping[str, int], training: bool) -> bytes:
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
    flags = [(part, part.training) for part in module.modules()]
    try:
        _set_modes(module, training)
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
            warnings.warn(f"no output depends on {', '.join(sorted(unused))}", stacklevel=3)
        data: bytes = proto.SerializeToString()
        args, kwargs = arguments.filled([x.detach().clone() for x in inputs])
        with torch.no_grad():
            wanted = Frame.split(module.eval()(*args, **kwargs))[1]
    finally:
        for part, flag in flags:
            part.training = flag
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
    training: bool = False,
) -> None:
    """Writes `module` to one ONNX file, with an open batch where the module allows that.

    `example` is a tuple of its arguments, or a dict of its keyword arguments. `lengths` leaves further axes
    open: {"length": 1} names axis 1 of each input that is as long there as the first, and {"length:ids": 1}
    that of the input `ids` and those like it. `training` keeps train() mode's dropout, for mode="train".

    Raises ValueError, and leaves `path` as it was, unless the file gives the example's outputs.
    """
    _onnx.write(_translated(module, example, lengths or {}, training), path)


def to_model(
    module: nn.Module, example: Any, lengths: Mapping[str, int] | None = None, training: bool = False
) -> Model:
    """The same with no file."""
    return Model.from_onnx(_translated(module, example, lengths or {}, training))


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
