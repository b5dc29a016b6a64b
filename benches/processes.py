"""Times `nilgrad train` on two processes of one thread against one process of two threads.

    python benches/processes.py target/release/nilgrad

The command must be built with the feature `mpi`. Needs numpy.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

MPIRUN = "mpirun --allow-run-as-root -n 2 --bind-to core --mca pml ob1 --mca btl self,vader".split()
TRAIN = "train mlp:1024,1024,1024 --input x.npy --target y.npy --loss cross-entropy --batch 512 --epochs 3"


def train(launch: list[str], threads: int, folder: str) -> Any:
    command = [*launch, *TRAIN.split(), "--device", "cpu", "--out", "timed.onnx", "--json"]
    environment = os.environ | {"RAYON_NUM_THREADS": str(threads)}
    return json.loads(
        subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True).stdout
    )


def main() -> None:
    nilgrad = str(Path(sys.argv[1]).resolve())
    random = np.random.default_rng(0)
    turns = []
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "x.npy"), random.normal(size=(512 * 20, 1024)).astype(np.float32))
        np.save(Path(folder, "y.npy"), random.integers(10, size=512 * 20))
        for _ in range(5):
            alone = train([nilgrad], 2, folder)["seconds"]
            pair = train([*MPIRUN, nilgrad], 1, folder)
            turns.append((alone, pair["seconds"], pair["seconds"] / alone, pair["waiting_share"]))
    one, two, ratio, waiting = (statistics.median(column) for column in zip(*turns, strict=True))
    print(f"1 × 2 threads {one:.2f} s, 2 × 1 thread {two:.2f} s: {ratio:.2f} times, {waiting:.0%} waiting")


if __name__ == "__main__":
    main()
