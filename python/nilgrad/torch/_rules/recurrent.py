"""Recurrent layers, on padded and on packed sequences."""

from typing import Any

import torch
from torch import Tensor

from .._graph import Graph
from .table import direct

aten = torch.ops.aten
# ONNX's operator, its order of PyTorch's gates, and its settings.
_KINDS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", [0], {}),
    "rnn_relu": ("RNN", [0], {}),
}


def _packed_places(sizes: list[int]) -> Tensor:
    """Where each element of a packed sequence lies among the steps and rows of the padded one."""
    return torch.tensor([step * sizes[0] + row for step, size in enumerate(sizes) for row in range(size)])


@direct("_pack_padded_sequence")
def _pack(g: Graph, op: Any, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    known = g.known_numbers(lengths).tolist()
    x = x.transpose(0, 1) if batch_first else x
    if known != sorted(known, reverse=True) or known[-1] < 1 or len(known) != x.shape[1] or known[0] > len(x):
        raise RuntimeError(
            f"the lengths {known} must be positive, sorted in decreasing order, and fit the input"
        )
    sizes = [sum(length > step for length in known) for step in range(known[0])]
    return x.flatten(0, 1)[_packed_places(sizes)], torch.tensor(sizes)


@direct("_pad_packed_sequence")
def _unpack(
    g: Graph, op: Any, data: Tensor, batch_sizes: Tensor, batch_first: bool, filling: Any, total: int
) -> tuple[Tensor, Tensor]:
    sizes = g.known_numbers(batch_sizes).tolist()
    steps = max(total, len(sizes))
    padded = data.new_full((steps * sizes[0], *data.shape[1:]), filling).index_copy(
        0, _packed_places(sizes), data
    )
    padded = padded.unflatten(0, (steps, sizes[0]))
    lengths = torch.tensor([sum(size > row for size in sizes) for row in range(sizes[0])])
    return padded.transpose(0, 1) if batch_first else padded, lengths


def _layer(
    g: Graph, name: str, x: Tensor, lengths: Any, first: list[Tensor], sides: list[list[Tensor]]
) -> list[Tensor]:
    """Its outputs and its last states. `sides` has each direction's weights, and then any biases."""
    op_type, order, attributes = _KINDS[name]
    width = first[0].shape[-1]

    def stacked(number: int) -> Tensor:
        gates = [side[number].chunk(len(order)) for side in sides]
        return torch.stack([torch.cat([parts[gate] for gate in order]) for parts in gates])

    biases = torch.cat([stacked(2), stacked(3)], 1) if len(sides[0]) > 2 else None
    attributes = {
        **attributes,
        "hidden_size": int(width),
        "direction": ["forward", "bidirectional"][len(sides) - 1],
    }
    if name == "rnn_relu":
        attributes["activations"] = ["Relu"] * len(sides)
    found = g.ops(op_type, 1 + len(first), x, stacked(0), stacked(1), biases, lengths, *first, **attributes)
    shapes = [(x.shape[0], len(sides), x.shape[1], width), *(state.shape for state in first)]
    if not torch.is_grad_enabled():
        found = [g.op("Detach", value) for value in found]
    outputs, *last = (g.bind(x.new_empty(shape), value) for shape, value in zip(shapes, found, strict=True))
    return [outputs.transpose(1, 2).flatten(2), *last]


def _projecting_layer(
    x: Tensor, lengths: Any, first: list[Tensor], sides: list[list[Tensor]]
) -> list[Tensor]:
    """The same for an LSTM whose last weight is a projection, which ONNX lacks."""
    found = []
    for side, (from_input, from_state, *biases, projection) in enumerate(sides):
        driven = x @ from_input.t() + sum(biases)
        state = [first[0][side], first[1][side]]
        outputs = {}
        for step in range(len(x))[:: -1 if side else 1]:
            enter, keep, candidate, leave = (driven[step] + state[0] @ from_state.t()).chunk(4, 1)
            cell = keep.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
            new = [(leave.sigmoid() * cell.tanh()) @ projection.t(), cell]
            if lengths is not None:
                new = [torch.where(step < lengths[:, None], *pair) for pair in zip(new, state, strict=True)]
            state = new
            outputs[step] = state[0]
        found.append([torch.stack([outputs[step] for step in range(len(x))]), *state])
    steps, *last = zip(*found, strict=True)
    return [torch.cat(steps, 2), *map(torch.stack, last)]


@direct(*_KINDS)
def _recurrent(g: Graph, op: Any, x: Tensor, *args: Any) -> Any:
    is_packed = op._overloadname == "data"
    states, weights, _, layers, dropout, train, both_ways = args[is_packed:][:7]
    states = states if isinstance(states, list) else [states]
    count = 1 + both_ways
    each = len(weights) // (layers * count)
    lengths = None
    if is_packed:
        x, lengths = _unpack(g, op, x, args[0], False, 0.0, 0)
        lengths = lengths.int()
    elif args[7]:
        x = x.transpose(0, 1)
    last = []
    for layer in range(layers):
        sides = [weights[side * each :][:each] for side in range(layer * count, (layer + 1) * count)]
        first = [state[layer * count : (layer + 1) * count] for state in states]
        x = torch.dropout(x, dropout, train) if layer else x
        name = op.overloadpacket.__name__
        x, *ends = (
            _projecting_layer(x, lengths, first, sides)
            if each % 2
            else _layer(g, name, x, lengths, first, sides)
        )
        last.append(ends)
    if is_packed:
        x = x.flatten(0, 1)[_packed_places(g.known_numbers(args[0]).tolist())]
    elif args[7]:
        x = x.transpose(0, 1)
    return x, *(torch.cat(ends) for ends in zip(*last, strict=True))
