"""Times a step through `nilgrad.torch.wrap` on the CPU, in turns with the library's own and PyTorch's."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch_step import WORKLOADS, build, median_ms

import nilgrad
from nilgrad.torch import to_model, wrap


def step(module: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> None:
    module.zero_grad()
    torch.autograd.backward(torch.nn.functional.mse_loss(module(x), y))


def after_update(module: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> None:
    """Every weight differs from the last step's, as after an optimizer's."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.view(-1)[0] += 1e-3
    step(module, x, y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    for workload in parser.parse_args().workloads:
        module, x = build(workload), torch.randn(WORKLOADS[workload])
        y, fast = torch.randn_like(module(x)), wrap(module, (x,), "cpu")
        solver = nilgrad.Solver(to_model(module, (x,)), "mse", len(x), "cpu")
        solver.gradients(x, y)
        steps: dict[str, Callable[[], object]] = {
            "library": solver.repeat,
            "wrap": partial(step, fast, x, y),
            "wrap with new weights": partial(after_update, fast, x, y),
            "PyTorch": partial(step, module, x, y),
        }
        turns = [[median_ms(own, 0.1, 3) for own in steps.values()] for _ in range(21)]
        for at, name in enumerate(steps):
            ms, ratio = (
                statistics.median(t[at] for t in turns),
                statistics.median(t[at] / t[0] for t in turns),
            )
            print(f"{workload:10} {name:22} {ms:8.2f} ms {ratio:5.2f}")


if __name__ == "__main__":
    main()
