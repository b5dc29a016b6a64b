"""The command against PyTorch on exported modules, up to pretrained ResNets and transformers.

The pretrained models are downloaded from Hugging Face.
"""

import copy
import gzip

import numpy as np
import onnx
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_sample_images
from torch import nn

from command import FASHION, expect
from nilgrad.torch import export

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def checked_gradients(command, what, x, y):
    """Those of model.onnx, which must pass the check against f64."""
    np.save(command.folder / "x.npy", x.numpy())
    np.save(command.folder / "y.npy", y.numpy())
    report = command.run("grad model.onnx --input x.npy --target y.npy --loss cross-entropy --check --out g")
    expect(report["check"]["passed"], f"{what} on {report['device']}: --check gives {report['check']}")
    return load_file(command.folder / "g")


def compare(command, what, module, x, y, limit):
    export(module, x, command.folder / "model.onnx")
    got = checked_gradients(command, what, x, y)
    exact = copy.deepcopy(module).double().eval()
    torch.autograd.backward(nn.functional.cross_entropy(exact(x.double()), y))
    want = {name: p.grad for name, p in exact.named_parameters() if p.grad is not None}
    shapes = [{name: tensor.shape for name, tensor in side.items()} for side in (got, want)]
    expect(shapes[0] == shapes[1], f"{what} has the {len(want)} names and shapes of named_parameters()")
    errors = {name: float((got[name] - want[name]).norm() / want[name].norm()) for name in want}
    worst = max(errors, key=errors.__getitem__)
    expect(all(error <= limit for error in errors.values()), f"{what}: {worst} is off by {errors[worst]:.1e}")


def test_norms_with_equal_tensors_which_exporters_merge(command):
    module = nn.Sequential(
        *(nn.LayerNorm(8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()),
        *(nn.LayerNorm(8), nn.Linear(8, 3, bias=False)),
    )
    compare(command, "the module with norms", module, torch.randn(5, 8), torch.tensor([0, 1, 2, 1, 0]), 1e-4)


def test_resnets_on_two_photographs(command):
    photos = [np.asarray(Image.fromarray(photo).resize((224, 224))) for photo in load_sample_images().images]
    x = torch.from_numpy((np.stack(photos) / 255 - MEAN) / STD).float().permute(0, 3, 1, 2).contiguous()
    # ImageNet's numbers for a palace and a daisy.
    y = torch.tensor([698, 985])
    small = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    compare(command, "ResNet-18", small, x, y, 1e-2)
    for dynamo in (False, True):
        torch.onnx.export(small, (x,), command.folder / "model.onnx", dynamo=dynamo, verbose=False)
        checked_gradients(command, f"ResNet-18 with the defaults of dynamo={dynamo}", x, y)
    export(timm.create_model("resnet50.a1_in1k", pretrained=True), x, command.folder / "model.onnx")
    checked_gradients(command, "ResNet-50", x, y)


def test_text_models_at_another_length_than_the_exports(command):
    sentences = [
        "The series ends after as many terms as the network has layers on its longest path.",
        "A short one.",
        "Each sweep applies one block-diagonal.",
    ]
    for name, kind, output in (
        ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, "last_hidden_state"),
        ("distilbert/distilgpt2", transformers.AutoModelForCausalLM, "logits"),
    ):
        module = kind.from_pretrained(name).eval()
        module.config.use_cache = False
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        batch = dict(tokenizer(sentences, padding=True, return_tensors="pt"))
        example = {key: tensor[:2, :7] for key, tensor in batch.items()}
        export(module, example, command.folder / "model.onnx", lengths={"length": 1})
        save_file(batch, command.folder / "x")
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
        np.save(command.folder / "y.npy", target.numpy())
        report = command.run(
            f"grad model.onnx --input x --target y.npy --loss {flag} --output {output} --out g"
        )
        got = load_file(command.folder / "g")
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


def write_images(folder, part, count):
    images = gzip.decompress((FASHION / f"{part}-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((FASHION / f"{part}-labels-idx1-ubyte.gz").read_bytes())[8:]
    for number in range(count):
        path = folder / part / f"class-{labels[number]}" / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.frombytes("L", (28, 28), images[784 * number : 784 * (number + 1)]).save(path)


def test_tuning_the_end_of_a_resnet(command):
    folder = command.folder
    export(
        timm.create_model("resnet18.a1_in1k", pretrained=True), torch.randn(2, 3, 224, 224), folder / "base"
    )
    for part in ("train", "t10k"):
        write_images(folder, part, 1000)
    scaling = f"--image-mean {','.join(map(str, MEAN))} --image-std {','.join(map(str, STD))}"
    train = f"train base --input train --loss cross-entropy --new-head --image-size 64 --batch 32 {scaling}"
    report = command.run(f"{train} --test-input t10k --train-last 3 --epochs 5 --out tuned")
    accuracy = report["test_accuracy"]
    expect(accuracy > 0.78, f"the test accuracy on {report['device']} is {accuracy:.1%}")

    files = (onnx.load(folder / name).graph.initializer for name in ("base", "tuned"))
    base, tuned = ({t.name: onnx.numpy_helper.to_array(t) for t in tensors} for tensors in files)
    changed = [name for name in base if not np.array_equal(base[name], tuned[name])]
    expect(changed == [name for name in base if name.startswith(("layer4.1.", "fc."))], f"changed: {changed}")

    last, full = (
        command.run(f"bench tuned --batch 32 --steps 3 {flags}")["results"][0]
        for flags in ("--train-last 3", "")
    )
    print(f"A step takes {last['step_ms']:.0f} ms, and {full['step_ms']:.0f} for all layers")
    sizes = [report["device_bytes"] for report in (last, full)]
    expect(sizes[0] <= 0.6 * sizes[1], f"the device holds {sizes[0]} bytes, and {sizes[1]} for all layers")
