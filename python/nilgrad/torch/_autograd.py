"""A forward pass on the device as a part of autograd's graph, with derivatives of each order.

With the seeds s, the outputs y and the directions v₁ … vₖ, the device gives the derivatives along all of
those of y, and of the gradient of s·y. These are symmetric in the directions, so what autograd asks of them
is again of that form.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _native
from .._values import Array, Named, as_array

# One for each source, or for each output. None stands for zeros.
Tensors = Sequence[Tensor | None]
Kinds = dict[str, tuple[torch.device, torch.dtype]]


@dataclass
class Pass:
    """A forward pass. Its sources are the inputs and the parameters that need gradients."""

    solver: _native.Solver
    make_way: Callable[[], None]
    tape: _native.Tape
    sources: Kinds
    outputs: Kinds
    # The buffers' new values are results too, but no loss depends on them.
    shapes: dict[str, tuple[int, ...]]

    def derivatives(self, seeds: Tensors, directions: Sequence[Tensors]) -> list[Tensor]:
        """The sources' and then, if there is a direction, the outputs'."""
        given = _named(self.outputs, seeds)
        known = dict(given)
        given += [(name, np.zeros(own, np.float32)) for name, own in self.shapes.items() if name not in known]
        self.make_way()
        if not directions:
            return _tensors(self.sources, self.solver.backward(self.tape, given))
        named = [_named(self.sources, direction) for direction in directions]
        tangents, gradients = self.solver.backward_along(self.tape, given, named)
        return _tensors(self.sources, gradients) + _tensors(self.outputs, tangents)


def _named(kinds: Kinds, tensors: Tensors) -> Named:
    return [(name, as_array(x)) for name, x in zip(kinds, tensors, strict=True) if x is not None]


def _tensors(kinds: Kinds, arrays: dict[str, Array]) -> list[Tensor]:
    return [torch.from_numpy(arrays[name]).to(*kind) for name, kind in kinds.items()]


def _has_any(tensors: Tensors) -> bool:
    return any(x is not None for x in tensors)


def _added(first: Tensors, second: Tensors) -> list[Tensor | None]:
    return [b if a is None else a if b is None else a + b for a, b in zip(first, second, strict=True)]


def _derive(run: Pass, links: Tensors, seeds: Tensors, directions: Sequence[Tensors]) -> list[Tensor]:
    return list(_Derivatives.apply(run, *links, *seeds, *(x for own in directions for x in own)))


def _split(run: Pass, tensors: Tensors) -> tuple[Tensors, Tensors, list[Tensors]]:
    """Into those for the sources, those for the seeds, and those for each direction."""
    count, start = len(run.sources), len(run.sources) + len(run.outputs)
    directions = [tensors[at : at + count] for at in range(start, len(tensors), count)]
    return tensors[:count], tensors[count:start], directions


class _Derivatives(torch.autograd.Function):
    """`Pass.derivatives`, as a function of the sources, the seeds and the directions."""

    @staticmethod
    def forward(ctx: Any, run: Pass, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        ctx.run = run
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return tuple(run.derivatives(*_split(run, tensors)[1:]))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        run, needed = ctx.run, ctx.needs_input_grad[1:]
        (links, seeds, directions), count = _split(run, ctx.saved_tensors), len(run.sources)
        # A gradient at the sources' derivatives is one more direction, and one at the outputs' a seed.
        direction, seed = gradients[:count], gradients[count:]
        terms = [(seeds, [direction])] * _has_any(direction) + [(seed, [])] * _has_any(seed)
        total: Tensors = [None] * len(needed)
        for own, more in terms:
            found = _derive(run, links, own, directions + more)
            parts: list[Tensor | None] = [*found] if more else [*found[:count], *[None] * len(seeds)]
            for at, wants in enumerate(_split(run, needed)[2]):
                others = directions[:at] + directions[at + 1 :] + more
                parts += _derive(run, links, own, others)[:count] if any(wants) else [None] * count
            total = _added(total, parts)
        return None, *(x if wanted else None for x, wanted in zip(total, needed, strict=True))


class Sweeps(torch.autograd.Function):
    """Ties outputs that the device has formed to the sources that they came from.

    It also gives a link for each source: a tensor with no memory, whose gradient goes to the source. Higher
    derivatives hang on those, and so don't mind a later change of the source in place.
    """

    @staticmethod
    def forward(ctx: Any, given: Any, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.run, outputs, are_differentiable = given
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(y for y, own in zip(outputs, are_differentiable, strict=True) if not own)
        )
        links = [x.new_empty_strided(x.shape, [0] * x.dim()) for x in sources]
        ctx.save_for_backward(*links)
        return *links, *outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        linked, seeds, _ = _split(ctx.run, gradients)
        if not _has_any(seeds):
            return None, *linked
        if torch.is_grad_enabled():
            return None, *_added(linked, _derive(ctx.run, ctx.saved_tensors, seeds, []))
        return None, *_added(linked, ctx.run.derivatives(seeds, []))
