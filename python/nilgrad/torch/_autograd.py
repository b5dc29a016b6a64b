"""A forward pass on the device as a part of autograd's graph, with derivatives of each order.

With the seeds s, the outputs y and the directions v₁ … vₖ, the device gives the derivatives along all of
those of y, and of the gradient of s·y. These are symmetric in the directions, so what autograd asks of them
is again of that form.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _functorch

from .. import _native
from .._values import Array, Named, as_array
from ._errors import Unsupported

# One for each source, or for each output. None stands for zeros.
Tensors = Sequence[Tensor | None]
Kinds = dict[str, tuple[torch.Size, torch.device, torch.dtype]]


class Pass:
    """A forward pass. Its sources are the inputs and the weights that need gradients.

    `reach` has, for each output, a bit for each source that its gradient reaches. The device reads the
    `borrowed` weights in place, so they must not change before the sweeps.
    """

    def __init__(
        self,
        solver: _native.Solver,
        make_way: Callable[[], None],
        tape: _native.Tape,
        sources: Mapping[str, Tensor],
        outputs: Mapping[str, Tensor],
        reach: Sequence[int],
        borrowed: Sequence[Tensor],
    ) -> None:
        self.solver = solver
        self.make_way = make_way
        self.tape = tape
        self.sources: Kinds = {name: (x.shape, x.device, x.dtype) for name, x in sources.items()}
        self.outputs: Kinds = {name: (x.shape, x.device, x.dtype) for name, x in outputs.items()}
        self.reach = reach
        self.has_gone_back = False
        self._versions = [(x, x._version) for x in borrowed if not x.is_inference()]

    def tied(self, sources: Sequence[Tensor], outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The outputs, as a part of autograd's graph."""
        found: Sequence[Tensor] = Sweeps.apply((self, outputs), *sources)
        return found[len(sources) :]

    def derivatives(self, seeds: Tensors, directions: Sequence[Tensors]) -> list[Tensor]:
        """The sources' and then, if there is a direction, the outputs'."""
        if any(x._version != version for x, version in self._versions):
            raise RuntimeError(
                "a frozen weight has been modified by an inplace operation since the forward pass"
            )
        if any(
            x is not None and (_functorch.is_legacy_batchedtensor(x) or _functorch.is_batchedtensor(x))
            for x in seeds
        ):
            raise Unsupported(
                "vmap cannot follow the sweeps; leave out vectorize=True or is_grads_batched=True"
            )
        self.has_gone_back = True
        given = _named(self.outputs, seeds)
        # An output with no seed is left out, since 0 times its slopes may be NaN. One that has no gradient
        # gets zeros, which lets the sweeps go on from the forward pass.
        for (name, (shape, _, _)), reach in zip(self.outputs.items(), self.reach, strict=True):
            if not reach or not _has_any(seeds):
                given.append((name, np.zeros(shape, np.float32)))
        self.make_way()
        if not directions:
            return _tensors(self.sources, self.solver.backward(self.tape, given))
        named = [_named(self.sources, direction) for direction in directions]
        tangents, gradients = self.solver.backward_along(self.tape, given, named)
        return _tensors(self.sources, gradients) + _tensors(self.outputs, tangents)

    def reached(self, seeds: Tensors, gradients: Tensors) -> Tensors:
        """As in autograd, a source that no seed reaches gets None, and not zeros."""
        bits = 0
        for seed, reach in zip(seeds, self.reach, strict=True):
            bits |= 0 if seed is None else reach
        return [x if bits >> at & 1 else None for at, x in enumerate(gradients)]


def _named(kinds: Kinds, tensors: Tensors) -> Named:
    return [(name, as_array(x)) for name, x in zip(kinds, tensors, strict=True) if x is not None]


def _tensors(kinds: Kinds, arrays: dict[str, Array]) -> list[Tensor]:
    found = []
    for name, (shape, device, dtype) in kinds.items():
        array = arrays[name].reshape(shape) if name in arrays else np.zeros(shape, np.float32)
        found.append(torch.from_numpy(array).to(device, dtype))
    return found


def _has_any(tensors: Tensors) -> bool:
    return any(x is not None for x in tensors)


def _added(first: Tensors, second: Tensors) -> list[Tensor | None]:
    return [b if a is None else a if b is None else a + b for a, b in zip(first, second, strict=True)]


def _derive(run: Pass, links: Tensors, seeds: Tensors, directions: Sequence[Tensors]) -> list[Tensor]:
    return list(_Derivatives.apply(run, *links, *seeds, *(x for direction in directions for x in direction)))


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
        for term_seeds, more in terms:
            found = _derive(run, links, term_seeds, directions + more)
            parts: list[Tensor | None] = [*found] if more else [*found[:count], *[None] * len(seeds)]
            for at, wants in enumerate(_split(run, needed)[2]):
                others = directions[:at] + directions[at + 1 :] + more
                parts += _derive(run, links, term_seeds, others)[:count] if any(wants) else [None] * count
            total = _added(total, parts)
        return None, *(x if wanted else None for x, wanted in zip(total, needed, strict=True))


class Sweeps(torch.autograd.Function):
    """Ties outputs that the device has formed to the sources that they came from.

    It also gives a link for each source: a tensor with no memory, whose gradient goes to the source. Higher
    derivatives hang on those, and so don't mind a later change of the source in place.
    """

    @staticmethod
    def forward(ctx: Any, given: Any, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.run, outputs = given
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(y for y, reach in zip(outputs, ctx.run.reach, strict=True) if not reach)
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
            found = _derive(ctx.run, ctx.saved_tensors, seeds, [])
        else:
            found = ctx.run.derivatives(seeds, [])
        return None, *_added(linked, ctx.run.reached(seeds, found))
