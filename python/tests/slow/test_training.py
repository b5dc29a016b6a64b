"""`nilgrad train` against the same training in PyTorch."""

import copy
import gzip

import numpy as np
import onnxruntime
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import cross_entropy

from command import FASHION, expect
from nilgrad.torch import export


def distance(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.double() - want).norm() / want.norm())


def in_onnxruntime(path, inputs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {name: x.numpy() for name, x in inputs.items()})[0])


def test_batch_norm_from_each_exporters_file(command):
    stage = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, momentum=0.3), nn.ReLU(), nn.Conv2d(8, 8, 3)]
    head = [nn.Flatten(), nn.Linear(128, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4)]
    module = nn.Sequential(*stage, nn.BatchNorm2d(8), nn.ReLU(), *head)
    x, y, folder = 1 + 2 * torch.randn(24, 3, 8, 8), torch.arange(24) % 4, command.folder
    np.save(folder / "x.npy", x.numpy())
    np.save(folder / "y.npy", y.numpy())
    export(module, x, folder / "script.onnx")
    torch.onnx.export(
        copy.deepcopy(module),
        (x,),
        folder / "older.onnx",
        dynamo=False,
        training=torch.onnx.TrainingMode.TRAINING,
        do_constant_folding=False,
        input_names=["input"],
    )
    trained = copy.deepcopy(module).double()
    optimizer = torch.optim.SGD(trained.parameters(), 0.05, momentum=0.9)
    for _ in range(5):
        optimizer.zero_grad()
        cross_entropy(trained(x.double()), y).backward()
        optimizer.step()
    want = {name: value for name, value in trained.state_dict().items() if value.is_floating_point()}
    save_file(module.state_dict(), folder / "start")

    flags = "--input x.npy --target y.npy --loss cross-entropy --weights start --optimizer sgd"
    for name in ("script.onnx", "older.onnx"):
        for out in ("out.onnx", "out.safetensors"):
            command.run(f"train {name} {flags} --lr 0.05 --lr-schedule constant --epochs 5 --out {out}")
        loaded = copy.deepcopy(module)
        loaded.load_state_dict(load_file(folder / "out.safetensors"))
        error = max(distance(loaded.state_dict()[key], value) for key, value in want.items())
        expect(error <= 1e-4, f"{name}: {len(want)} weights and statistics are within {error:.1e}")
        error = distance(
            in_onnxruntime(folder / "out.onnx", {"input": x}), trained.eval()(x.double()).detach()
        )
        expect(error <= 1e-4, f"{name}: the saved model in ONNX Runtime is within {error:.1e}")


class Adapted(nn.Module):
    def __init__(self, layer: nn.Linear, rank: int):
        super().__init__()
        self.layer = layer
        self.lora_A = nn.Linear(layer.in_features, rank, bias=False)
        self.lora_B = nn.Linear(rank, layer.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x) + 2 * self.lora_B(self.lora_A(x))


def test_lora_on_a_pretrained_classifier(command):
    name, folder = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", command.folder
    module = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    # The task is new to the model: whether a sentence is about food.
    things = ["soup", "film", "bread", "novel", "cheese", "concert", "salad", "play"]
    texts = [
        f"The {thing} was {'quite dull' if at % 4 < 2 else 'lovely'}." for at, thing in enumerate(things)
    ]
    encoded = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    inputs, y = {key: encoded[key] for key in ("input_ids", "attention_mask")}, torch.arange(8) % 2
    export(module, inputs, folder / "model.onnx")
    save_file(inputs, folder / "x")
    np.save(folder / "y.npy", y.numpy())

    module.requires_grad_(False)
    for layer in module.distilbert.transformer.layer:
        for part in ("q_lin", "v_lin"):
            setattr(layer.attention, part, Adapted(getattr(layer.attention, part), 8))
    adapters = {key: value for key, value in module.named_parameters() if value.requires_grad}
    save_file({key: value.detach() for key, value in adapters.items()}, folder / "start")
    optimizer, want = torch.optim.Adam(adapters.values(), 2e-4), []
    for _ in range(20):
        optimizer.zero_grad()
        loss = cross_entropy(module(**inputs).logits, y)
        loss.backward()
        optimizer.step()
        want.append(loss.item())

    train = "train model.onnx --input x --target y.npy --loss cross-entropy --lr 2e-4 --lr-schedule constant"
    # The two would draw different dropout masks.
    train += " --mode eval"
    flags = "--lora 8 --lora-alpha 16 --params *.q_lin.* --params *.v_lin.* --weights start --adapters apart"
    report = command.run(f"{train} {flags} --epochs 20 --out merged.onnx")
    error = max(abs(epoch["loss"] / loss - 1) for epoch, loss in zip(report["history"], want, strict=True))
    expect(error <= 1e-3, f"the loss goes from {want[0]:.3f} to {want[-1]:.3f}, each step within {error:.1e}")
    logits = module(**inputs).logits.detach().double()
    command.run("predict model.onnx --weights apart --input x --out apart.npy")
    apart = torch.from_numpy(np.load(folder / "apart.npy"))
    error = max(distance(got, logits) for got in (in_onnxruntime(folder / "merged.onnx", inputs), apart))
    expect(error <= 1e-3, f"merged and apart, the logits are within {error:.1e}")
    adapted = report["device_bytes"]
    full = command.run(f"{train} --epochs 1 --out full.onnx")["device_bytes"]
    expect(adapted <= full / 2, f"LoRA takes {adapted / 2**20:.0f} MiB, and full training {full / 2**20:.0f}")


def test_batch_norm_and_dropout_from_scratch_on_fashion_mnist(command):
    def read(name: str, header: int) -> torch.Tensor:
        return torch.tensor(np.frombuffer(gzip.decompress((FASHION / name).read_bytes())[header:], np.uint8))

    def stage(before: int, after: int) -> list[nn.Module]:
        return [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]

    files = [(f"{part}-images-idx3-ubyte.gz", f"{part}-labels-idx1-ubyte.gz") for part in ("train", "t10k")]
    (x, y), (test_x, test_y) = ((read(a, 16).view(-1, 1, 28, 28) / 255, read(b, 8).long()) for a, b in files)
    module = nn.Sequential(*stage(1, 16), *stage(16, 32), nn.Flatten(), nn.Dropout(0.25), nn.Linear(1568, 10))
    export(module, x[:2], command.folder / "model.onnx")
    optimizer = torch.optim.Adam(module.parameters(), 0.003)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * 469)
    for rows in [rows for _ in range(2) for rows in torch.randperm(len(x)).split(128)]:
        optimizer.zero_grad()
        cross_entropy(module(x[rows]), y[rows]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        want = float((module.eval()(test_x).argmax(1) == test_y).double().mean())
    flags = ("--input", "--target", "--test-input", "--test-target")
    data = " ".join(
        f"{flag} {FASHION / name}" for flag, name in zip(flags, [*files[0], *files[1]], strict=True)
    )
    report = command.run(f"train model.onnx {data} --loss cross-entropy --lr 0.003 --epochs 2 --out m")
    got = report["test_accuracy"]
    expect(abs(got - want) <= 0.01, f"the test accuracy is {got:.2%}, and PyTorch's {want:.2%}")
