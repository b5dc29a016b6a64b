"""Second and higher derivatives, against autograd's in float64."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import functional, grad

import nilgrad
from compare import assert_close


def dense():
    layers = [
        nn.Linear(3, 32),
        nn.LayerNorm(32),
        nn.Softplus(),
        nn.Linear(32, 16),
        nn.GELU(),
        nn.Linear(16, 1),
    ]
    return nn.Sequential(*layers), torch.randn(9, 3)


def convolutional():
    first = [nn.Conv2d(2, 6, 3, padding=1), nn.BatchNorm2d(6), nn.SiLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(6, 4, 3, stride=2), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(16, 1)]
    return nn.Sequential(*first, *second), torch.randn(5, 2, 10, 10)


def transformer():
    layer = nn.TransformerEncoderLayer(16, 4, 32, dropout=0.0, activation="gelu", batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(7 * 16, 1)), torch.randn(3, 7, 16)


class StraightThrough(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 8), nn.Linear(8, 1)

    def forward(self, x):
        h = self.first(x)
        return self.last(torch.sin(h + (h.round() - h).detach()) * h.detach() * h.norm(dim=1, keepdim=True))


def detaching():
    return StraightThrough(), torch.randn(6, 3)


def eikonal(module, x):
    y = module(x)
    (normals,) = grad(y.sum(), x, create_graph=True)
    return y.square().mean() + (normals.flatten(1).norm(dim=1) - 1).square().mean()


def hessian_product(module, x):
    sources, random = [x, *module.parameters()], torch.Generator().manual_seed(1)
    gradients = grad(module(x).sin().sum(), sources, create_graph=True)
    return sum((own * torch.randn(own.shape, generator=random).to(own.dtype)).sum() for own in gradients)


def laplacian(module, x):
    """A physics-informed loss, whose gradient is a third derivative."""
    y = module(x)
    (slopes,) = grad(y.square().sum(), x, create_graph=True)
    bends = [grad(slopes[:, axis].sum(), x, create_graph=True)[0][:, axis] for axis in range(x.shape[1])]
    return (sum(bends) - y[:, 0]).square().mean()


def written_out(module):
    """In float64. PyTorch's fused layer norm has a wrong third derivative, so this one is made of others."""
    exact = copy.deepcopy(module).double()
    for norm in (part for part in exact.modules() if isinstance(part, nn.LayerNorm)):

        def forward(x, norm=norm):
            scale = (x.var(-1, correction=0, keepdim=True) + norm.eps).rsqrt()
            return (x - x.mean(-1, keepdim=True)) * scale * norm.weight + norm.bias

        norm.forward = forward
    return exact


def gradients_of(loss, module, x):
    sources = {"input": x.detach().requires_grad_(), **dict(module.named_parameters())}
    # PyTorch's fused attention has no second derivative.
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        value = loss(module, sources["input"])
    found = grad(value, list(sources.values()), materialize_grads=True)
    return dict(zip(sources, found, strict=True))


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("build", [dense, convolutional, transformer, detaching])
def test_an_eikonal_loss_and_a_hessian_product_are_autograds(build, device):
    module, x = build()
    exact, fast = copy.deepcopy(module).double(), nilgrad.torch.wrap(module, device=device)
    pairs = [(eikonal, exact), (hessian_product, exact)] + [(laplacian, written_out(module))] * (x.dim() == 2)
    for loss, exact in pairs:
        error = assert_close(gradients_of(loss, fast, x), gradients_of(loss, exact, x.double()))
        print(f"{build.__name__}, {loss.__name__}, {device}: {error:.1e}")


def test_pytorchs_own_products_and_hessian_work_and_too_high_an_order_is_an_error():
    (module, x), v = dense(), torch.randn(9, 3)
    exact, fast = copy.deepcopy(module).double(), nilgrad.torch.wrap(module, device="cpu")

    def products(f, x, v):
        def total(x):
            return f(x).square().sum()

        found = [functional.jvp(f, x, v), functional.vhp(total, x, v), functional.hvp(total, x, v)]
        return dict(enumerate([own[1] for own in found] + [functional.hessian(total, x)]))

    assert_close(products(fast, x, v), products(exact, x.double(), v.double()))
    y = fast(x.requires_grad_())
    with pytest.raises(ValueError, match="order 5"):
        for _ in range(5):
            (y,) = grad(y.sum(), x, create_graph=True)


def test_a_second_derivative_reaches_an_input_that_has_since_changed_in_place():
    def loss(module, x):
        h = 2 * x
        y = module(h + 0 if h.dtype == torch.float64 else h)
        h.mul_(3)
        return grad(y.sum(), x, create_graph=True)[0].square().sum()

    module, x = dense()
    exact, fast = copy.deepcopy(module).double(), nilgrad.torch.wrap(module, device="cpu")
    assert_close(gradients_of(loss, fast, x), gradients_of(loss, exact, x.double()))


def test_the_librarys_products_normals_and_curvature_are_autograds():
    module, x, y = (
        nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)),
        torch.randn(8, 3),
        torch.randn(8, 1),
    )
    model, exact = nilgrad.torch.to_model(module, (x,)), copy.deepcopy(module).double()
    names, values = zip(*exact.named_parameters(), strict=True)
    v = tuple(torch.randn_like(own) for own in values)
    direction = dict(zip(names, v, strict=True))

    def output(*values):
        return torch.func.functional_call(exact, dict(zip(names, values, strict=True)), x.double())

    def loss(*values):
        return (output(*values) - y).square().mean()

    def tensors(arrays):
        return {name: torch.from_numpy(own) for name, own in arrays.items()}

    solver = nilgrad.Solver(model, "mse", 8, "gpu")
    want = dict(zip(names, functional.vhp(loss, values, v)[1], strict=True))
    assert_close(tensors(solver.hessian_product(x, y, direction)), want)
    ((name, got),) = tensors(solver.jacobian_product(x, direction)).items()
    assert_close({name: got}, {name: functional.jvp(output, values, v)[1]})
    assert solver.check(x, y, direction).passed

    got = nilgrad.Solver(model, "mse", 8, "gpu", eikonal=1.0).gradients(x, 0 * y)
    want = gradients_of(eikonal, exact, x.double())
    assert_close(tensors(got), {name: want[name] for name in names})
    normals = nilgrad.Predictor(model, 8, "gpu", normals=True).normals(x)
    want = gradients_of(lambda f, x: f(x).sum(), exact, x.double())
    assert_close(tensors({"input": normals}), {"input": want["input"]})

    blocks = zip(functional.hessian(loss, values), values, strict=True)
    hessian = torch.cat([torch.cat([own.reshape(p.numel(), -1) for own in row], 1) for row, p in blocks])
    curvature, largest = nilgrad.audit(model, x, y, "mse").curvature, torch.linalg.eigvalsh(hessian)[-1]
    np.testing.assert_allclose([curvature.largest_eigenvalue, 2 / curvature.stable_rate], largest, 1e-3)
