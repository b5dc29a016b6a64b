"""Small random language models of each family, as folders and as GGUF files, and what peft makes of them."""

import json
import random
import re

import gguf
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

SPECIALS = ["<unk>", "<s>", "</s>", "<turn>", "<end>"]
TURNS = """{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}
{{ m.content | trim }}<end>
{% endfor %}{% if add_generation_prompt %}<turn>assistant
{% endif %}"""
# As in Qwen3, only the last answer gets thoughts.
THOUGHTS = TURNS.replace(
    "{{ m.content", "{{ '[thoughts] ' if loop.last and m.role == 'assistant' }}{{ m.content"
)
# As in Mistral, an answer has no header, and the system message moves to the last request.
BRACKETS = """<s>{% set system = messages[0].content if messages[0].role == 'system' %}
{%- for m in messages if m.role != 'system' %}{% if m.role == 'user' %}<turn>
{{- system ~ ' ' if system and loop.last }}{{ m.content }}<end>
{%- else %} {{ m.content.strip() }}</s>{% endif %}
{%- endfor %}"""
LLAMA3 = dict(
    rope_type="llama3",
    rope_theta=500.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=32,
)
GEMMA = dict(
    full_attention=dict(rope_type="linear", factor=4.0, rope_theta=1e6),
    sliding_attention=dict(rope_type="default", rope_theta=1e4),
)
# Each with its config, its template, and whether its tokens are SentencePiece's.
FAMILIES = {
    "llama": (dict(rope_parameters=LLAMA3, attention_bias=True, mlp_bias=True), TURNS, False),
    "mistral": (dict(sliding_window=20, head_dim=32), BRACKETS, True),
    "qwen2": (dict(tie_word_embeddings=True), TURNS, False),
    "qwen3": (
        dict(head_dim=32, use_sliding_window=True, sliding_window=24, max_window_layers=3),
        THOUGHTS,
        False,
    ),
    "gemma3_text": (
        dict(head_dim=32, sliding_window=12, query_pre_attn_scalar=32, rope_parameters=GEMMA),
        TURNS,
        True,
    ),
}


def chats(count, seed):
    draw, words = random.Random(seed), "red green blue apple pear plum 12 7 naïve 茶".split()
    made = []
    for _ in range(count):
        messages = [{"role": "system", "content": "Be brief."}] * draw.randint(0, 1)
        for _ in range(draw.randint(1, 3)):
            asked = " ".join(draw.choices(words, k=draw.randint(1, 9)))
            messages += [
                {"role": "user", "content": asked},
                {"role": "assistant", "content": f"Yes, {asked}."},
            ]
        made.append(messages)
    return made


def write_chats(path, conversations):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))


def make_tokenizer(template, has_pieces):
    texts = [message["content"] + " user assistant" for chat in chats(30, 9) for message in chat]
    if has_pieces:
        inner = tokenizers.Tokenizer(models.BPE())
        inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        inner.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=70, show_progress=False))
        learnt = json.loads(inner.to_str())["model"]
        pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
        numbers = {piece: number for number, piece in enumerate(pieces)}
        inner.model = models.BPE(numbers, list(map(tuple, learnt["merges"])), byte_fallback=True)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        inner.decoder = decoders.Sequence(steps)
    else:
        inner = tokenizers.Tokenizer(models.BPE())
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        settings = dict(special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False)
        inner.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=320, **settings))
    inner.add_special_tokens(SPECIALS)
    named = dict(bos_token="<s>", eos_token="</s>", chat_template=template)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **named)


def make(family, folder, dtype=torch.float32, **saving):
    """Saves a model, and returns it in float32 with its tokenizer. Its head runs in blocks."""
    settings, template, has_pieces = FAMILIES[family]
    tokenizer = make_tokenizer(template, has_pieces)
    tokenizer.add_tokens([f"<unused{number}>" for number in range(1024 - len(tokenizer))])
    sizes = dict(hidden_size=64, intermediate_size=96, num_attention_heads=4, num_key_value_heads=2)
    layers = 6 if family == "gemma3_text" else 4 if family == "qwen3" else 2
    ends = dict(bos_token_id=1, eos_token_id=2, pad_token_id=None)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=1024,
        num_hidden_layers=layers,
        max_position_embeddings=512,
        **ends,
        **sizes,
        **settings,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for values in model.parameters():
            values.add_(0.15 * torch.randn_like(values))
    model.to(dtype).save_pretrained(folder, **saving)
    tokenizer.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokenizer


def labelled(tokenizer, messages):
    """The tokens and their labels. An answer's place follows from how the templates here are written."""
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    answers = r"<end>( .*?</s>)" if tokenizer.chat_template == BRACKETS else r"<turn>assistant\n(.*?<end>\n)"
    spans = [match.span(1) for match in re.finditer(answers, text, re.DOTALL)]
    assert len(spans) == sum(message["role"] == "assistant" for message in messages)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    trained = [any(a <= start and end <= b for a, b in spans) for start, end in encoded["offset_mapping"]]
    tokens = torch.tensor([encoded["input_ids"]])
    return tokens, tokens.where(torch.tensor([trained]), -100)


def loss_of(model, tokenizer, conversations):
    """The mean over the trained tokens, with the counts of all tokens and of those."""
    rows = [labelled(tokenizer, messages) for messages in conversations]
    counts = [int((labels != -100).sum()) for _, labels in rows]
    total = sum(
        model(tokens, labels=labels).loss * count
        for (tokens, labels), count in zip(rows, counts, strict=True)
    )
    return total / sum(counts), sum(tokens.numel() for tokens, _ in rows), sum(counts)


def write_gguf(path, model, tokenizer, matrices=gguf.GGMLQuantizationType.F32):
    config = model.config
    name = {"mistral": "llama", "gemma3_text": "gemma3"}.get(config.model_type, config.model_type)
    out = gguf.GGUFWriter(path, name)
    head = model.model.layers[0].self_attn.head_dim
    counts = {
        "block_count": config.num_hidden_layers,
        "context_length": 512,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head,
        "attention.value_length": head,
    }
    for key, count in counts.items():
        out.add_uint32(f"{name}.{key}", count)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    out.add_rope_freq_base(rope["rope_theta"])
    if name == "gemma3":
        out.add_sliding_window(config.sliding_window)
        out.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        out.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, head, 2) / head)
        out.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    add_vocabulary(out, tokenizer)

    architecture = next(number for number, known in gguf.MODEL_ARCH_NAMES.items() if known == name)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for own, values in model.named_parameters():
        values = values.detach() + (name == "gemma3" and "norm" in own)
        if name == "llama" and re.search("[qk]_proj", own):
            values = values.unflatten(0, (-1, 2, head // 2)).transpose(1, 2).flatten(0, 2)
        kind = matrices if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        theirs = names.get_name(own, try_suffixes=(".weight", ".bias"))
        out.add_tensor(theirs, gguf.quants.quantize(values.numpy(), kind), raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def add_vocabulary(out, tokenizer):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    inner = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    kinds = {"<0x": gguf.TokenType.BYTE, "<unu": gguf.TokenType.USER_DEFINED}
    kinds |= dict.fromkeys(SPECIALS, gguf.TokenType.CONTROL)
    out.add_token_list(tokens)
    out.add_token_types([next((kinds[key] for key in kinds if token.startswith(key)), 1) for token in tokens])
    if inner["byte_fallback"]:
        out.add_tokenizer_model("llama")
        out.add_token_scores([-float(number) for number in range(len(tokens))])
    else:
        out.add_tokenizer_model("gpt2")
        out.add_tokenizer_pre("gpt-2")
        out.add_token_merges([" ".join(pair) for pair in inner["merges"]])
    out.add_bos_token_id(1)
    out.add_eos_token_id(2)
    out.add_add_bos_token(False)
    out.add_add_space_prefix(inner["byte_fallback"])
    out.add_chat_template(tokenizer.chat_template)
