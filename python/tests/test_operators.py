"""Operators with all their arguments, and at the values where a plain formula fails."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import nilgrad
from compare import assert_like_autograd
from nilgrad.torch import to_model, wrap

LABELS = torch.tensor([0, 2, 1, 2])
EDGES = torch.tensor([[-120.0, 0.0, 120.0], [-30.0, 1e-7, 30.0], [-1.0, -1e-7, 1.0], [0.5, 0.0, 5.0]])
ORDINARY = {
    "label smoothing": lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.2),
    "scatter mean": lambda x: x.new_zeros(3, 3).scatter_reduce(0, LABELS[:, None].expand(4, 3), x, "mean"),
    "norm of one element": lambda x: x[:, :1].norm(dim=-1),
    "hstack": lambda x: torch.hstack([x, x[:, :1]]),
    "sort": lambda x: x.flatten().sort(descending=True).values,
    "cumprod": lambda x: x.cumprod(0),
    "var_mean": lambda x: torch.var_mean(x, 1),
    "embedding_bag": lambda x: F.embedding_bag(LABELS, x, torch.tensor([0, 3, 3]), mode="max"),
    "adaptive pools": lambda x: (F.adaptive_avg_pool2d(x[None], (3, 2)), F.adaptive_max_pool1d(x, 2)),
    "writes": lambda x: (y := x * 2, y[1:, 0].sin_(), y.diagonal().mul_(3), y.t_())[0],
    "grouped attention": lambda x: F.scaled_dot_product_attention(
        x.expand(2, 4, 3), x[None], x[None], x @ x.t() > 9, enable_gqa=True
    ),
}
AT_EDGES = {
    "bce on logits": lambda x: F.binary_cross_entropy_with_logits(x, (x < 0).to(x.dtype), reduction="none"),
    "softplus": lambda x: F.softplus(x, beta=2),
    "expm1": lambda x: x.clamp(max=9).expm1(),
    "log1p": lambda x: x.abs().log1p(),
    "erfc": lambda x: (x / 20).erfc(),
    "log_ndtr": torch.special.log_ndtr,
    "sinc": lambda x: (x / 7).sinc(),
    "xlogy": lambda x: torch.xlogy(x, x.abs() + 2),
    "logcumsumexp": lambda x: x.logcumsumexp(1),
    "celu": lambda x: F.celu(x, 0.5),
    "cdist": lambda x: torch.cdist(x, x),
}


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_operator(name, device):
    module = Calls(ORDINARY[name])
    assert_like_autograd(
        module, wrap(module, device=device), torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
    )


@pytest.mark.parametrize("name", AT_EDGES)
def test_each_element_keeps_its_digits(name, device):
    found = []
    for function, dtype in [
        (wrap(Calls(AT_EDGES[name]), device=device), torch.float32),
        (AT_EDGES[name], torch.float64),
    ]:
        x = EDGES.to(dtype, copy=True).requires_grad_()
        y = function(x)
        found.append((y.double(), torch.autograd.grad(y.sum(), x)[0].double()))
    torch.testing.assert_close(found[0][0], found[1][0], rtol=1e-4, atol=1e-30)
    torch.testing.assert_close(found[0][1], found[1][1], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "settings"), [(nn.LSTM, {}), (nn.LSTM, {"proj_size": 2}), (nn.GRU, {}), (nn.RNN, {})]
)
def test_packed_sequences_through_two_layers_both_ways(kind, settings):
    class Packs(kind):
        def forward(self, x, lengths):
            packed, last = super().forward(
                pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            )
            return pad_packed_sequence(packed)[0], last

    module = Packs(2, 3, num_layers=2, bidirectional=True, **settings)
    fast = wrap(module, device="cpu")
    for lengths in ([2, 4, 1], [3, 3, 4]):
        assert_like_autograd(module, fast, torch.randn(3, 4, 2), torch.tensor(lengths))


def test_a_recurrent_layer_with_projections_and_one_in_a_file():
    module = nn.LSTM(2, 3, proj_size=2)
    assert_like_autograd(module, wrap(module, device="cpu"), torch.randn(3, 4, 2))
    module = nn.GRU(2, 3, batch_first=True)
    model = to_model(module, (torch.randn(2, 4, 2),), lengths={"length": 1})
    x = torch.randn(3, 6, 2)
    got = nilgrad.Predictor(model, 3, "cpu").predict_named(x)["output_0"]
    torch.testing.assert_close(torch.from_numpy(got), module(x)[0])


def test_a_negative_token_is_an_error_in_wrap_and_in_a_file():
    module = nn.Embedding(120, 2)
    tokens = torch.tensor([[1, -100]])
    predictor = nilgrad.Predictor(to_model(module, tokens.abs()), 1, "cpu")
    for call in (wrap(module, device="cpu"), predictor.predict):
        with pytest.raises(ValueError, match="holds -100 .* from 0 to 119"):
            call(tokens)


@pytest.mark.parametrize("share", [0.5, 0.75])
def test_a_draw_in_place_takes_its_chance_and_not_the_tensors_values(share):
    module = Calls(lambda x: x * x.new_empty(x.shape).bernoulli_(share))
    assert wrap(module, device="cpu")(torch.ones(1000, 2)).mean() == pytest.approx(share, abs=0.05)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.shape[1] ** 0.5,
        lambda x: x * ((x.shape[1] - 9) // 2),
        lambda x: F.pad(x, (0, 0, 0, -x.shape[1] % 4)),
        lambda x: F.interpolate(x.mT, size=5, mode="linear"),
    ],
)
def test_a_file_computes_with_an_open_length(function):
    predictor = nilgrad.Predictor(
        to_model(Calls(function), torch.randn(4, 6, 4), lengths={"length": 1}), 2, "cpu"
    )
    for x in (torch.randn(2, 3, 4), torch.randn(1, 11, 4)):
        torch.testing.assert_close(torch.from_numpy(predictor.predict(x)), function(x))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: 2 * x if x.shape[1] > 8 else -x, "length"),
        (lambda x: x.split(4, 1)[-1], "length"),
        (lambda x: 2 * x if len(x) > 1 else -x, "batch"),
    ],
)
def test_a_file_that_would_be_wrong_at_another_length_is_refused(function, name):
    with pytest.raises(ValueError, match=f"depends on '{name}'"):
        to_model(Calls(function), torch.randn(4, 6, 4), lengths={"length": 1})


def test_a_trainer_takes_lengths_and_trains_adapters_alone():
    module = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    tokens = torch.randint(5, (8, 6), generator=torch.Generator().manual_seed(0))
    trainer = nilgrad.Trainer(
        module, "cross-entropy", 8, "cpu", lr=0.05, example=tokens[:, :3], lengths={"length": 1}, lora=2
    )
    before = copy_of(module)
    history = trainer.fit(tokens, tokens, epochs=20)
    module.load_state_dict(trainer.state_dict())
    assert [name for name, x in module.state_dict().items() if not torch.equal(x, before[name])] == [
        "1.weight"
    ]
    assert torch.linalg.matrix_rank(module[1].weight - before["1.weight"], atol=1e-5) == 2
    loss = F.cross_entropy(module(tokens).mT, tokens).item()
    assert loss == pytest.approx(trainer.evaluate(tokens, tokens).loss, rel=1e-4) and loss < history[0].loss


def copy_of(module):
    return {name: x.clone() for name, x in module.state_dict().items()}


def test_values_at_zeros_infinities_and_nan_are_pytorchs():
    def all_of(x, y):
        unary = [x.sign(), x.lgamma(), x.digamma(), x**0.5]
        binary = [x.fmod(y), x % y, x // y, x.div(y, rounding_mode="trunc"), x.atan2(y), x.hypot(y)]
        return torch.stack(unary + binary)

    values = torch.tensor([0.0, -0.0, 1.0, -2.5, 3.0, torch.inf, -torch.inf, torch.nan])
    x, y = torch.cartesian_prod(values, values).unbind(1)
    torch.testing.assert_close(wrap(Calls(all_of), device="cpu")(x, y), all_of(x, y), equal_nan=True)
