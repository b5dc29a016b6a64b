"""Families of `timm` and `transformers` at small sizes, through `wrap`. Nothing is downloaded."""

import pytest
import timm
import torch
import transformers as hf

from compare import assert_like_autograd
from nilgrad.torch import wrap

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGES = {
    "resnet": lambda: timm.create_model("test_resnet", num_classes=5),
    "efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=5),
    "mobilenetv2": lambda: timm.create_model("mobilenetv2_035", num_classes=5).eval(),
    "convnext": lambda: timm.create_model("test_convnext", num_classes=5),
    "vit": lambda: timm.create_model("test_vit", num_classes=5, img_size=64, depth=2),
    "mixer": lambda: timm.models.MlpMixer(5, img_size=64, num_blocks=2, embed_dim=16),
}
TEXT = {
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL, intermediate_size=32)),
    "distilbert": lambda: hf.DistilBertForMaskedLM(hf.DistilBertConfig(**SMALL, hidden_dim=32)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL, use_cache=False)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, intermediate_size=32, use_cache=False)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=50,
            d_model=16,
            d_kv=8,
            d_ff=32,
            num_layers=1,
            num_heads=2,
            use_cache=False,
            decoder_start_token_id=0,
        )
    ),
}


@pytest.mark.parametrize("family", IMAGES)
def test_images(family, device):
    torch.manual_seed(0)
    module = IMAGES[family]()
    print(family, assert_like_autograd(module, wrap(module, device=device), torch.randn(3, 3, 64, 64)))


@pytest.mark.parametrize("family", TEXT)
def test_text(family, device):
    torch.manual_seed(0)
    module = TEXT[family]().eval()
    fast = wrap(module, device=device)
    for rows, length in [(3, 7), (2, 9), (4, 5)]:
        ids, mask = torch.randint(50, (rows, length)), torch.ones(rows, length, dtype=torch.long)
        mask[0, -2:] = 0
        print(family, assert_like_autograd(module, fast, input_ids=ids, attention_mask=mask, labels=ids))
    assert type(fast(input_ids=ids, attention_mask=mask, labels=ids)) is type(
        module(input_ids=ids, labels=ids)
    )
