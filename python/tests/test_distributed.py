"""A wrapped module inside DistributedDataParallel. Run as a script, this is one of the processes."""

import socket
import subprocess
import sys

import torch
from torch import distributed, nn

import nilgrad
from compare import assert_close


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 3))


def train(module, rank, size):
    optimizer, random = torch.optim.SGD(module.parameters(), 0.1, 0.9), torch.Generator().manual_seed(1)
    for _ in range(5):
        x, y = torch.randn(12, 6, generator=random), torch.randint(3, (12,), generator=random)
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x[rank::size]), y[rank::size]).backward()
        optimizer.step()


def test_two_processes_under_torchrun_match_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    place = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    subprocess.run([*torchrun, *place, __file__, tmp_path], check=True, timeout=300)
    module = build()
    train(module, 0, 1)
    for rank in range(2):
        print(f"process {rank}: {assert_close(torch.load(tmp_path / f'{rank}.pt'), module.state_dict()):.1e}")


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    rank, module = distributed.get_rank(), build()
    fast = nilgrad.torch.wrap(module, device=["cpu", "gpu"][rank])
    train(nn.parallel.DistributedDataParallel(fast), rank, 2)
    torch.save(module.state_dict(), f"{sys.argv[1]}/{rank}.pt")
    distributed.destroy_process_group()
