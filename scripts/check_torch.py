"""Compares nilgrad with PyTorch on exported modules, up to pretrained ResNets and transformers.

    python scripts/check_torch.py target/release/nilgrad [--device gpu] [norms] [resnets] [transfer] [text]

norms     A fresh module whose norms hold equal tensors, which exporters merge: gradients by name.
resnets   Pretrained ResNets on two photographs: gradients by name, and `--check` on each exporter's file.
transfer  Tunes the end of ResNet-18 on Fashion-MNIST (Debian's dataset-fashion-mnist).
text      MiniLM and DistilGPT-2, on a padded batch of another length than the export's: gradients by name.

Needs the package with its extra `torch`, and timm, transformers, safetensors, scikit-learn and pillow. The
pretrained models are downloaded from Hugging Face.
"""

import argparse
import copy
import gzip
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_sample_images
from torch import nn

from nilgrad.torch import export

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FASHION = Path("/usr/share/datasets/fashion-mnist")


def expect(holds: bool, finding: str) -> None:
    print(f"{'ok' if holds else 'FAILED'}: {finding}", flush=True)
    if not holds:
        sys.exit(1)


class Command:
    """Runs nilgrad in a scratch folder."""

    def __init__(self, binary: str, device: str, folder: Path) -> None:
        self.binary, self.device, self.folder = Path(binary).resolve(), device, folder

    def run(self, words: str) -> Any:
        command = [str(self.binary), *words.split(), "--device", self.device, "--json"]
        return json.loads(subprocess.run(command, cwd=self.folder, stdout=subprocess.PIPE, check=True).stdout)

    def gradients(self, what: str, x: torch.Tensor, y: torch.Tensor) -> dict[str, torch.Tensor]:
        """Those of model.onnx, which must pass the check against f64."""
        np.save(self.folder / "x.npy", x.numpy())
        np.save(self.folder / "y.npy", y.numpy())
        report = self.run("grad model.onnx --input x.npy --target y.npy --loss cross-entropy --check --out g")
        expect(report["check"]["passed"], f"{what} on {report['device']}: --check gives {report['check']}")
        return dict(load_file(self.folder / "g"))


def compare(
    nilgrad: Command, what: str, module: nn.Module, x: torch.Tensor, y: torch.Tensor, limit: float
) -> None:
    export(module, x, nilgrad.folder / "model.onnx")
    got = nilgrad.gradients(what, x, y)
    exact = copy.deepcopy(module).double().eval()
    torch.autograd.backward(nn.functional.cross_entropy(exact(x.double()), y))
    want = {name: p.grad for name, p in exact.named_parameters() if p.grad is not None}
    shapes = [{name: tensor.shape for name, tensor in side.items()} for side in (got, want)]
    expect(shapes[0] == shapes[1], f"{what} has the {len(want)} names and shapes of named_parameters()")
    errors = {name: float((got[name] - want[name]).norm() / want[name].norm()) for name in want}
    worst = max(errors, key=errors.__getitem__)
    expect(all(error <= limit for error in errors.values()), f"{what}: {worst} is off by {errors[worst]:.1e}")


def norms(nilgrad: Command) -> None:
    torch.manual_seed(0)
    module = nn.Sequential(
        *(nn.LayerNorm(8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()),
        *(nn.LayerNorm(8), nn.Linear(8, 3, bias=False)),
    )
    compare(nilgrad, "the module with norms", module, torch.randn(5, 8), torch.tensor([0, 1, 2, 1, 0]), 1e-4)


def resnets(nilgrad: Command) -> None:
    photos = [np.asarray(Image.fromarray(photo).resize((224, 224))) for photo in load_sample_images().images]
    x = torch.from_numpy((np.stack(photos) / 255 - MEAN) / STD).float().permute(0, 3, 1, 2).contiguous()
    # ImageNet's numbers for a palace and a daisy.
    y = torch.tensor([698, 985])
    small = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    compare(nilgrad, "ResNet-18", small, x, y, 1e-2)
    for dynamo in (False, True):
        torch.onnx.export(small, (x,), nilgrad.folder / "model.onnx", dynamo=dynamo, verbose=False)
        nilgrad.gradients(f"ResNet-18 with the defaults of dynamo={dynamo}", x, y)
    export(timm.create_model("resnet50.a1_in1k", pretrained=True), x, nilgrad.folder / "model.onnx")
    nilgrad.gradients("ResNet-50", x, y)


def text(nilgrad: Command) -> None:
    sentences = [
        "The series ends after as many terms as the network has layers on its longest path.",
        "A short one.",
        "Each sweep applies one block-diagonal.",
    ]
    for name, kind, output in (
        ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, "last_hidden_state"),
        ("distilbert/distilgpt2", transformers.AutoModelForCausalLM, "logits"),
    ):
        module, tokenizer = (
            kind.from_pretrained(name).eval(),
            transformers.AutoTokenizer.from_pretrained(name),
        )
        module.config.use_cache, tokenizer.pad_token = False, tokenizer.pad_token or tokenizer.eos_token
        batch = dict(tokenizer(sentences, padding=True, return_tensors="pt"))
        example = {key: tensor[:2, :7] for key, tensor in batch.items()}
        export(module, example, nilgrad.folder / "model.onnx", lengths={"length": 1})
        save_file(batch, nilgrad.folder / "x")
        result = module.double()(**batch)[output]
        if output == "logits":
            # The next token, where there is one.
            target = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100).roll(-1, 1)
            target[:, -1] = -100
            loss, flag = nn.functional.cross_entropy(result.transpose(1, 2), target), "cross-entropy"
        else:
            target = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
            loss, flag = nn.functional.mse_loss(result, target.double()), "mse"
        torch.autograd.backward(loss)
        np.save(nilgrad.folder / "y.npy", target.numpy())
        report = nilgrad.run(
            f"grad model.onnx --input x --target y.npy --loss {flag} --output {output} --out g"
        )
        got = load_file(nilgrad.folder / "g")
        want = {key: p.grad for key, p in module.named_parameters() if p.grad is not None}
        expect(want.keys() <= got.keys(), f"{name} has the {len(want)} names of named_parameters()")
        # A key's bias has no gradient, but for rounding.
        floor = 1e-6 * max(float(gradient.norm()) for gradient in want.values())
        zeros = [key for key in want if want[key].norm() < 1e-6 * floor]
        expect(all(got[key].norm() < floor for key in zeros), f"{name}: {len(zeros)} gradients are about 0")
        errors = {key: float((got[key] - want[key]).norm() / want[key].norm()) for key in want.keys() - zeros}
        worst = max(errors, key=errors.__getitem__)
        finding = f"{name} on {report['device']}: {worst} is off by {errors[worst]:.1e}"
        expect(all(error <= 1e-3 for error in errors.values()), finding)


def write_images(folder: Path, part: str, count: int) -> None:
    images = gzip.decompress((FASHION / f"{part}-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((FASHION / f"{part}-labels-idx1-ubyte.gz").read_bytes())[8:]
    for number in range(count):
        path = folder / part / f"class-{labels[number]}" / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.frombytes("L", (28, 28), images[784 * number : 784 * (number + 1)]).save(path)


def transfer(nilgrad: Command) -> None:
    folder = nilgrad.folder
    export(
        timm.create_model("resnet18.a1_in1k", pretrained=True), torch.randn(2, 3, 224, 224), folder / "base"
    )
    for part in ("train", "t10k"):
        write_images(folder, part, 1000)
    scaling = f"--image-mean {','.join(map(str, MEAN))} --image-std {','.join(map(str, STD))}"
    train = f"train base --input train --loss cross-entropy --new-head --image-size 64 --batch 32 {scaling}"
    report = nilgrad.run(f"{train} --test-input t10k --train-last 3 --epochs 5 --out tuned")
    accuracy = report["test_accuracy"]
    expect(accuracy > 0.78, f"the test accuracy on {report['device']} is {accuracy:.1%}")

    files = (onnx.load(folder / name).graph.initializer for name in ("base", "tuned"))
    base, tuned = ({t.name: onnx.numpy_helper.to_array(t) for t in tensors} for tensors in files)
    changed = [name for name in base if not np.array_equal(base[name], tuned[name])]
    expect(changed == [name for name in base if name.startswith(("layer4.1.", "fc."))], f"changed: {changed}")

    last, full = (
        nilgrad.run(f"bench tuned --batch 32 --steps 3 {flags}")["results"][0]
        for flags in ("--train-last 3", "")
    )
    for key in ("step_ms", "device_bytes"):
        expect(last[key] <= 0.6 * full[key], f"{key} is {last[key]:.0f}, and {full[key]:.0f} for all layers")


def run_checks(description: str | None, all_checks: list[Callable[[Command], None]]) -> None:
    checks = {check.__name__: check for check in all_checks}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("nilgrad")
    parser.add_argument("checks", nargs="*", choices=[[], *checks], help="default: all")
    parser.add_argument("--device", default="gpu")
    args = parser.parse_intermixed_args()
    for name in args.checks or checks:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            checks[name](Command(args.nilgrad, args.device, Path(scratch)))


if __name__ == "__main__":
    run_checks(__doc__, [norms, resnets, transfer, text])
