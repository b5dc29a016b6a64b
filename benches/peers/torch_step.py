"""Times PyTorch's forward and backward pass on one of the workloads, and prints JSON."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

# The shape of each workload's batch.
WORKLOADS = {
    "tiny": (16384, 32),
    "mnist": (128, 784),
    "wide": (512, 1024),
    "deep": (64, 64),
    "conv": (16, 3, 32, 32),
    "attention": (4, 128, 256),
}


def build(workload: str) -> Any:
    """The module. PyTorch is imported here, since that counts towards the first gradient."""
    from torch import nn

    def module(forward: Callable[[Any], Any], *parts: Any) -> Any:
        made = nn.ModuleList(parts)
        made.forward = forward
        return made

    def skip(*layers: Any) -> Any:
        branch = nn.Sequential(*layers)
        return module(lambda x: x + branch(x), branch)

    def attention() -> Any:
        *projections, out = (nn.Linear(256, 256) for _ in range(4))

        def forward(x: Any) -> Any:
            heads = (layer(x).unflatten(2, (4, 64)).transpose(1, 2) for layer in projections)
            return out(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))

        return module(forward, *projections, out)

    layers = []
    if workload == "deep":
        layers = [skip(nn.Linear(64, 64), nn.Tanh()) for _ in range(128)]
    elif workload == "conv":
        for before, own in pairwise([3, 32, 64, 128]):
            layers += [nn.Conv2d(before, own, 3, 1 if before == 3 else 2, 1), nn.ReLU(True)]
            first, second = (nn.Conv2d(own, own, 3, 1, 1) for _ in range(2))
            layers += [skip(first, nn.ReLU(True), second), nn.ReLU(True)]
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)]
    elif workload == "attention":
        for _ in range(4):
            layers.append(skip(nn.LayerNorm(256), attention()))
            layers.append(skip(nn.LayerNorm(256), nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)))
    else:
        widths = {"tiny": [32, 64, 64, 64, 3], "mnist": [784, 256, 128, 10], "wide": [1024] * 5}[workload]
        for before, own in pairwise(widths):
            layers += [nn.Linear(before, own), nn.ReLU(True)]
        layers.pop()
    return nn.Sequential(*layers)


def export(workload: str, path: str) -> None:
    import torch

    example = (torch.randn(WORKLOADS[workload]),)
    torch.onnx.export(build(workload).eval(), example, path, dynamic_shapes=({0: "batch"},), verbose=False)


def prepare(workload: str, device: str) -> Callable[[], None]:
    """Returns a step."""
    import torch

    # By default cuDNN rounds a convolution's operands to 10 bits, and nilgrad does not.
    torch.backends.cudnn.allow_tf32 = False
    model, inputs = build(workload).to(device), torch.randn(WORKLOADS[workload], device=device)
    target = torch.randn_like(model(inputs))

    def step() -> None:
        model.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), target)
        torch.autograd.backward(loss)
        loss.item()

    return step


def median_ms(step: Callable[[], object], seconds: float, least: int) -> float:
    end = time.perf_counter() + seconds
    times: list[float] = []
    while len(times) < least or time.perf_counter() < end:
        begun = time.perf_counter()
        step()
        times.append((time.perf_counter() - begun) * 1e3)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--export", metavar="FILE", help="write the model as ONNX, and time nothing")
    args = parser.parse_args()
    if args.export:
        export(args.workload, args.export)
        return
    start = time.perf_counter()
    step = prepare(args.workload, args.device)
    step()
    first = (time.perf_counter() - start) * 1e3
    median_ms(step, 1, 3)
    print(json.dumps({"step_ms": median_ms(step, 3, 5), "first_gradient_ms": first}))


if __name__ == "__main__":
    main()
