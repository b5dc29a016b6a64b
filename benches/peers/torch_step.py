"""Times PyTorch's forward and backward pass on one of the four workloads, and prints JSON."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from itertools import pairwise

# For each workload: its widths, its batch, and whether its layers are residual blocks.
WORKLOADS = {
    "tiny": ([32, 64, 64, 64, 3], 16384, False),
    "mnist": ([784, 256, 128, 10], 128, False),
    "wide": ([1024] * 5, 512, False),
    "deep": ([64] * 129, 64, True),
}


def prepare(workload: str, device: str) -> Callable[[], None]:
    """Returns a step. PyTorch is imported here, since that counts towards the first gradient."""
    import torch

    widths, batch, residual = WORKLOADS[workload]
    layers = torch.nn.ModuleList(torch.nn.Linear(a, b) for a, b in pairwise(widths)).to(device)
    inputs = torch.randn(batch, widths[0], device=device)
    target = torch.randn(batch, widths[-1], device=device)

    def step() -> None:
        layers.zero_grad()
        x = inputs
        for layer in layers:
            z = layer(x)
            x = x + z.tanh() if residual else z if layer is last else z.relu_()
        loss = torch.nn.functional.mse_loss(x, target)
        torch.autograd.backward(loss)
        loss.item()

    last = layers[-1]
    return step


def median_ms(step: Callable[[], None], seconds: float, least: int) -> float:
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
    args = parser.parse_args()
    start = time.perf_counter()
    step = prepare(args.workload, args.device)
    step()
    first = (time.perf_counter() - start) * 1e3
    median_ms(step, 1, 3)
    print(json.dumps({"step_ms": median_ms(step, 3, 5), "first_gradient_ms": first}))


if __name__ == "__main__":
    main()
