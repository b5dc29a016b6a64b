"""LoRA on SmolLM2-135M over six lengths: the first step, a steady step and the peak memory.

    python benches/peers/wrap_lora.py pytorch|compile|wrap [--cache]

`compile` is torch.compile's default back end, with an empty cache. `--cache` has the model return its keys
and values. Needs transformers and peft.
"""

import os
import resource
import statistics
import sys
import tempfile
import time
from typing import Any

import peft
import torch
import transformers

LENGTHS = [64, 48, 96, 128, 80, 112]
ROWS = 2
STEPS = 5


def prepared(module: Any, way: str) -> Any:
    if way == "wrap":
        from nilgrad.torch import wrap

        return wrap(module, device="cpu")
    return torch.compile(module) if way == "compile" else module


def main() -> None:
    torch.manual_seed(0)
    base: Any = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
    )
    base.config.use_cache = "--cache" in sys.argv
    module = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")).train()
    optimizer = torch.optim.AdamW([x for x in module.parameters() if x.requires_grad])
    started = time.perf_counter()
    net = prepared(module, sys.argv[1])
    for length in LENGTHS[:1] if sys.argv[1] == "compile" else LENGTHS:
        ids = torch.randint(1000, (ROWS, length))
        seconds = []
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss = net(input_ids=ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            seconds.append(time.perf_counter() - started)
            started = time.perf_counter()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"length {length}: first step {seconds[0]:.1f} s, then {statistics.median(seconds[1:]):.2f} s; "
            f"loss {loss.item():.4f}; peak {peak:.2f} GiB",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        main()
