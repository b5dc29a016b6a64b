"""Fine-tuning and generating, against transformers and peft."""

import functools
import http.server
import json
import shutil
import subprocess
import threading

import gguf
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import decoders
import nilgrad
from compare import assert_close

CHATS, TESTS = decoders.chats(6, 0), decoders.chats(3, 1)
PROMPT = "red apple 12"


@pytest.fixture(autouse=True)
def files(command, tmp_path, monkeypatch):
    """The command has been found before the folder changes."""
    monkeypatch.chdir(tmp_path)
    decoders.write_chats(tmp_path / "chats.jsonl", CHATS)
    decoders.write_chats(tmp_path / "test.jsonl", TESTS)


def with_random_adapters(model):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear"))
    for name, values in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(values, std=0.05)
    model.save_pretrained("start")
    return model


def answer(model, tokenizer):
    messages = [{"role": "user", "content": PROMPT * 12}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ends = [2] if tokenizer.chat_template == decoders.BRACKETS else [2, 4]
    tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False, eos_token_id=ends, pad_token_id=0)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


STEP = "--input chats.jsonl --test-input test.jsonl --adapters start --lora-alpha 6 --out tuned --epochs 1"
STEP += " --optimizer sgd --momentum 0 --lr 1 --lr-schedule constant --clip 1e9"


def assert_steps_like_peft(command, source, model, tokenizer, device):
    model = with_random_adapters(model)
    loss, tokens, trained = decoders.loss_of(model, tokenizer, CHATS)
    loss.backward()
    report = command.run(f"finetune {source} {STEP}", device)
    assert (report["tokens"], report["trained_tokens"], report["steps"]) == (tokens, trained, 1)
    assert report["loss"] == pytest.approx(loss.item(), 1e-5)
    before, after = (load_file(f"{folder}/adapter_model.safetensors") for folder in ["start", "tuned"])
    want = {name.replace(".default", ""): x.grad for name, x in model.named_parameters() if x.requires_grad}
    assert_close({name: before[name] - after[name] for name in after}, want)

    tuned = peft.PeftModel.from_pretrained(model.unload(), "tuned")
    assert report["test_loss"] == pytest.approx(decoders.loss_of(tuned, tokenizer, TESTS)[0].item(), 1e-4)
    given = nilgrad.generate(source, PROMPT * 12, adapters="tuned", max_tokens=12, device=device)
    assert given == answer(tuned, tokenizer)


@pytest.mark.parametrize("family", decoders.FAMILIES)
def test_a_step_and_an_answer_are_those_of_peft(family, command):
    model, tokenizer = decoders.make(family, "model", torch.bfloat16, max_shard_size="200kB")
    assert_steps_like_peft(command, "model", model, tokenizer, "gpu" if family == "mistral" else "cpu")


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3_text"])
def test_so_they_are_from_gguf(family, command):
    model, tokenizer = decoders.make(family, "model")
    decoders.write_gguf("model.gguf", model, tokenizer)
    assert_steps_like_peft(command, "model.gguf", model, tokenizer, "cpu")


@pytest.mark.parametrize("source", ["model", "model.gguf"])
def test_a_merged_model_has_the_loss_of_its_adapters(source, command):
    model, tokenizer = decoders.make("llama", "model", max_shard_size="200kB")
    decoders.write_gguf("model.gguf", model, tokenizer, gguf.GGMLQuantizationType.Q4_0)
    report = nilgrad.finetune(
        source,
        "chats.jsonl",
        "tuned",
        test_input="test.jsonl",
        epochs=4,
        lr=0.01,
        merge=True,
        check=True,
        device="cpu",
    )
    assert report.check.passed and report.history[-1].loss < report.history[0].loss - 0.5
    again = command.run(f"finetune {report.merged} --input test.jsonl --out other --epochs 1", "cpu")
    assert again["loss"] == pytest.approx(report.test_loss, 1e-4 if source == "model" else 2e-3)
    if source == "model":
        merged = transformers.AutoModelForCausalLM.from_pretrained("tuned")
        assert decoders.loss_of(merged, tokenizer, TESTS)[0].item() == pytest.approx(report.test_loss, 1e-4)


def test_a_stopped_run_resumes_to_the_same_bits(tmp_path, monkeypatch):
    decoders.make("qwen2", "model")
    run = functools.partial(
        nilgrad.finetune, "model", "chats.jsonl", batch=2, epochs=30, validation=0.2, device="cpu"
    )
    whole = run("whole", verbose=False)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(nilgrad._language._Listener, "_say", interrupt)
        run("broken")
    with pytest.raises(ValueError, match="holds an unfinished run"):
        run("broken")
    with pytest.warns(match="resuming from .* after step 1"):
        assert run("broken", resume=True, verbose=False).history == whole.history
    for name in ["adapter_model.safetensors", "adapter.gguf"]:
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert len(list((tmp_path / "broken").iterdir())) == 3
    assert whole.validation_loss == min(epoch.validation_loss for epoch in whole.history)


def test_a_seed_decides_the_draws_and_the_text_comes_in_pieces():
    decoders.make("llama", "model")
    pieces = []
    draw = functools.partial(nilgrad.generate, "model", PROMPT, temperature=1.0, max_tokens=300, device="cpu")
    first = draw(seed=1, on_text=pieces.append)
    assert first == "".join(pieces) == draw(seed=1) != draw(seed=2) and len(pieces) > 5


def test_what_would_be_wrong_or_lost_is_refused(tmp_path):
    decoders.make("llama", "model")
    run = functools.partial(nilgrad.finetune, device="cpu", epochs=1, verbose=False)
    cases = [
        (dict(out="model"), "is the model itself"),
        (dict(out="tuned", length=40), r"longer than --length 40, and line \d has \d+ tokens"),
        (dict(out="tuned", parameters="*embed*"), "only the layers' matrices"),
        (dict(out="tuned", html="tuned/adapter.gguf"), "two of the run's files"),
    ]
    for settings, cause in cases:
        with pytest.raises(ValueError, match=cause):
            run("model", "chats.jsonl", **settings)
    (tmp_path / "tuned/tokenizer.model").touch()
    with pytest.raises(ValueError, match="holds another model"):
        run("model", "chats.jsonl", "tuned", merge=True)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": "{}"}}]}
    decoders.write_chats(tmp_path / "calls.jsonl", [[CHATS[0][-2], call]])
    with pytest.raises(ValueError, match=r'line 1: .* would leave out its call of "add"'):
        run("model", "calls.jsonl", "tuned")
    config = json.loads((tmp_path / "model/config.json").read_text())
    changes = [
        (dict(model_type="phi3"), 'the family "phi3"'),
        (dict(rope_parameters=dict(rope_type="yarn")), 'rope_type = "yarn"'),
        (dict(hidden_act="relu"), 'hidden_act = "relu"'),
        (dict(attention_dropout=0.1), "attention_dropout = 0.1"),
        (dict(mlp_bias=False), 'its tensors "model.layers.0.mlp.down_proj.bias"'),
        (dict(num_hidden_layers=3), "is missing"),
    ]
    for change, cause in changes:
        (tmp_path / "model/config.json").write_text(json.dumps(config | change))
        with pytest.raises(ValueError, match=cause):
            run("model", "chats.jsonl", "tuned")


def test_inspect_needs_only_the_config_and_plans_what_finetune_takes(command, tmp_path):
    decoders.make("llama", "model")
    (tmp_path / "alone").mkdir()
    shutil.copy("model/config.json", "alone")
    decoders.write_chats(tmp_path / "long.jsonl", [[*CHATS[0], *CHATS[1], *CHATS[2]]])
    flags = "--quantize q4_0 --kernels-for discrete"
    report = command.run(f"finetune model --input long.jsonl --out tuned --epochs 1 {flags}", "gpu")
    plan = json.loads(command.call(*f"inspect alone --dim length={report['tokens']} {flags} --json".split()))
    assert plan["device_bytes"] == pytest.approx(report["device_bytes"], 0.15)


def test_a_model_comes_from_the_hub_once_and_then_from_its_cache(command, tmp_path, monkeypatch):
    decoders.make("llama", "served/owner/name/resolve/abc123")
    shutil.copytree("served/owner/name/resolve/abc123", "served/owner/name/resolve/main")
    asked = []

    class Hub(http.server.SimpleHTTPRequestHandler):
        def end_headers(self):
            asked.append((self.command, self.headers["Authorization"]))
            if self.path.startswith("/owner/name/"):
                self.send_header("X-Repo-Commit", "abc123")
            super().end_headers()

    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Hub, directory=tmp_path / "served")
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in dict(
        HF_ENDPOINT=address, HF_HUB_CACHE="cache", HF_TOKEN="made-up", NO_PROXY="*"
    ).items():
        monkeypatch.setenv(name, value)
    want = nilgrad.generate("served/owner/name/resolve/main", "a", max_tokens=3, device="cpu")
    words = "generate owner/name --prompt a --max-tokens 3"
    assert command.run(words, "cpu")["text"] == want and ("GET", "Bearer made-up") in asked
    assert (tmp_path / "cache/models--owner--name/snapshots/abc123/model.safetensors").exists()
    asked.clear()
    assert command.run(words, "cpu")["text"] == want and asked == [("HEAD", "Bearer made-up")]
    missing = subprocess.run([command.binary, "inspect", "owner/other"], capture_output=True, text=True)
    assert "answers 404 for config.json" in missing.stderr
    server.shutdown()
    server.server_close()
    assert command.run(words, "cpu")["text"] == want


def test_tools_reach_the_template_as_in_transformers(tmp_path):
    _, tokenizer = decoders.make("qwen2", "model")
    calls = "{% if tools is iterable and tools | length %}{{ tools | tojson(indent=2) }}{% endif %}"
    calls += "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<end>"
    tokenizer.chat_template = decoders.TURNS.replace("<end>", calls)
    tokenizer.save_pretrained("model")

    def chat(arguments):
        call = {"function": {"name": "brew", "arguments": arguments}}
        return [CHATS[0][-2], {"role": "assistant", "content": "", "tool_calls": [call]}]

    arguments, tools = {"kind": "<茶>", "cups": [1, 2]}, [{"name": "brew", "about": "it's hot"}]
    lines = [{"messages": chat(json.dumps(arguments)), "tools": tools}, {"messages": CHATS[0]}]
    (tmp_path / "calls.jsonl").write_text("\n".join(map(json.dumps, lines)))
    want = [
        tokenizer.apply_chat_template(chat(arguments), tools=tools),
        tokenizer.apply_chat_template(CHATS[0]),
    ]
    report = nilgrad.finetune("model", "calls.jsonl", "tuned", epochs=1, device="cpu")
    assert report.tokens == sum(len(encoded["input_ids"]) for encoded in want)
