"""Hugging Face's habits with a wrapped model. Nothing is downloaded."""

import copy

import peft
import pytest
import torch
import transformers as hf

from compare import assert_close
from nilgrad.torch import wrap

SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def adapted_llama():
    torch.manual_seed(0)
    return peft.get_peft_model(
        hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL)), peft.LoraConfig(task_type="CAUSAL_LM")
    )


def test_the_trainer_trains_evaluates_saves_and_resumes_with_pytorchs_losses(tmp_path):
    data = [{"input_ids": ids, "labels": ids, "note": "unused"} for ids in torch.randint(50, (20, 6))]

    def figures(how, folder):
        def trainer():
            arguments = hf.TrainingArguments(folder, learning_rate=0.03, logging_steps=1, save_steps=4)
            return hf.Trainer(how(adapted_llama()), arguments, train_dataset=data, eval_dataset=data)

        first = trainer()
        first.train()
        first.save_model(folder / "saved")
        resumed = trainer()
        resumed.train(resume_from_checkpoint=str(folder / "checkpoint-4"))
        losses = [
            entry["loss"] for run in (first, resumed) for entry in run.state.log_history if "loss" in entry
        ]
        saved = peft.load_peft_weights(folder / "saved")
        return [*losses, first.evaluate()["eval_loss"], resumed.evaluate()["eval_loss"]], saved

    want, weights = figures(lambda module: module, tmp_path / "plain")
    got, saved = figures(lambda module: wrap(module, device="cpu"), tmp_path / "wrapped")
    assert len(want) == 20 and got == pytest.approx(want, rel=1e-4)
    torch.testing.assert_close(saved, weights, rtol=1e-2, atol=1e-3)


def test_the_cache_comes_back_and_generate_works():
    module = adapted_llama().eval()
    fast = wrap(module, device="cpu")
    ids = torch.randint(50, (2, 5))
    logits = []
    for net in (fast, module):
        cache = net(ids[:, :4]).past_key_values
        logits.append(net(ids[:, 4:], past_key_values=cache).logits)
    torch.testing.assert_close(*logits)
    assert torch.equal(*(net.generate(ids, max_new_tokens=3, do_sample=False) for net in (fast, module)))


@pytest.mark.parametrize("layerdrop", [0.0, 0.5])
def test_whisper_trains_in_train_mode(layerdrop):
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in [("layers", 2), ("attention_heads", 2), ("ffn_dim", 16), ("layerdrop", layerdrop)]
    }
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1)
    config = hf.WhisperConfig(
        vocab_size=50, d_model=16, num_mel_bins=8, max_source_positions=10, **sizes, **tokens
    )
    module = hf.WhisperForConditionalGeneration(config).train()
    batch = {
        "input_features": torch.randn(2, 8, 20),
        "labels": torch.randint(2, 50, (2, 5)),
        "use_cache": False,
    }
    gradients = []
    for net in (wrap(copy.deepcopy(module), device="cpu"), module):
        torch.manual_seed(1)
        for _ in range(3):
            net(**batch).loss.backward()
        gradients.append({name: x.grad for name, x in net.named_parameters() if x.grad is not None})
    assert_close(*gradients)
