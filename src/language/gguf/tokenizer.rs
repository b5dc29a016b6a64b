//! Makes a `tokenizer.json` of the vocabulary in a file's notes.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use crate::language::vocabulary::TextCodec;

/// The kinds of token that are found in a text as a whole. The first two are special.
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;

/// How each family's own `tokenizer.json` splits a text into words. Llama 3 takes up to three digits together, and Qwen one.
fn words_pattern(digits: &str) -> String {
    format!(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
}

/// Likewise Mistral's Tekken, which also splits where a capital follows a small letter.
fn tekken_pattern() -> String {
    let [lead, capital, small] =
        [r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"];
    let rest = r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    format!("{lead}{capital}*{small}+|{lead}{capital}+{small}*|{rest}")
}

pub(super) fn codec(notes: &Map<String, Value>) -> Result<TextCodec> {
    let note = |key: &str| notes.get(&format!("tokenizer.ggml.{key}")).unwrap_or(&Value::Null);
    let tokens =
        note("tokens").as_array().and_then(|all| all.iter().map(Value::as_str).collect::<Option<Vec<_>>>());
    let tokens = tokens.context("it has no tokenizer")?;
    let numbers = HashMap::<&str, usize>::from_iter(tokens.iter().copied().zip(0..));
    let is_pieces = note("model") == "llama";
    let mut tokenizer = match note("model").as_str() {
        Some("gpt2") => of_bytes(note("pre"), note("merges"))?,
        Some("llama") => of_pieces(&tokens, &numbers, note("scores"), note("add_space_prefix") != false)?,
        _ => bail!("its tokenizer {} is not supported", note("model")),
    };
    tokenizer["model"]["type"] = "BPE".into();
    tokenizer["model"]["vocab"] = json!(numbers);

    let added = |(id, content): (usize, &&str)| {
        let kind = note("token_type")[id].as_u64().filter(|kind| (UNKNOWN..=USER_DEFINED).contains(kind))?;
        let flags =
            ["single_word", "lstrip", "rstrip", "normalized"].map(|flag| (flag.to_owned(), false.into()));
        let mut token = Map::from_iter(flags);
        token.extend(
            [("id", json!(id)), ("content", json!(content)), ("special", json!(kind <= CONTROL))]
                .map(|(key, value)| (key.to_owned(), value)),
        );
        Some(Value::from(token))
    };
    tokenizer["added_tokens"] = tokens.iter().enumerate().filter_map(added).collect();

    let id = |role: &str| note(&format!("{role}_token_id")).as_u64().filter(|&id| id < tokens.len() as u64);
    let roles = [("bos", "bos"), ("eos", "eos"), ("unknown", "unk"), ("padding", "pad")];
    let special =
        |(role, name): (&str, &str)| Some((format!("{name}_token"), tokens[id(role)? as usize].into()));
    let ends = ["eos", "eot", "eom"].into_iter().filter_map(id).map(|id| id as u32).collect();
    let template = notes.get("tokenizer.chat_template").and_then(Value::as_str).map(str::to_owned);
    let specials = roles.into_iter().filter_map(special).collect();
    let mut codec = TextCodec::new(&tokenizer.to_string(), template, specials, ends)?;
    let opens =
        note("add_bos_token").as_bool().unwrap_or(is_pieces || tokenizer["model"]["ignore_merges"] == true);
    codec.opening.extend(id("bos").filter(|_| opens).map(|id| id as u32));
    Ok(codec)
}

/// GPT-2's kind, whose tokens are bytes that have been merged within words.
fn of_bytes(splitter: &Value, merges: &Value) -> Result<Value> {
    let bytes = |splits: bool| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits });
    let by = |pattern: String| {
        let split = json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
        vec![split, bytes(false)]
    };
    let (steps, takes_whole_words) = match splitter.as_str().unwrap_or_default() {
        "gpt-2" => (vec![bytes(true)], false),
        "smollm" => (vec![json!({ "type": "Digits", "individual_digits": true }), bytes(true)], false),
        "llama-bpe" | "llama3" | "llama-v3" => (by(words_pattern("{1,3}")), true),
        "qwen2" | "deepseek-r1-qwen" => (by(words_pattern("")), false),
        "tekken" => (by(tekken_pattern()), true),
        _ => bail!("its setting tokenizer.ggml.pre = {splitter} is not supported"),
    };
    ensure!(merges.is_array(), "its tokenizer has no merges");
    Ok(json!({
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
        "decoder": bytes(true),
        "model": { "merges": merges, "ignore_merges": takes_whole_words },
    }))
}

/// SentencePiece's kind. It merges the neighbours that make the token with the highest score, so each way to make a
/// token is a merge, in that order.
fn of_pieces(
    tokens: &[&str],
    numbers: &HashMap<&str, usize>,
    scores: &Value,
    adds_space: bool,
) -> Result<Value> {
    let scores = scores.as_array().and_then(|all| all.iter().map(Value::as_f64).collect::<Option<Vec<_>>>());
    let scores =
        scores.filter(|scores| scores.len() == tokens.len()).context("its tokenizer has no scores")?;
    let mut order = Vec::from_iter(0..tokens.len());
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let halves = order
        .into_iter()
        .map(|id| tokens[id])
        .flat_map(|token| token.char_indices().skip(1).take(256).map(move |(at, _)| token.split_at(at)));
    let merges = Vec::from_iter(halves.filter(|(a, b)| numbers.contains_key(a) && numbers.contains_key(b)));
    let replace = |from, to| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let mut normalizers = vec![replace(" ", "▁")];
    let mut decoders = vec![replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
    if adds_space {
        normalizers.push(json!({ "type": "Prepend", "prepend": "▁" }));
        decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    Ok(json!({
        "normalizer": { "type": "Sequence", "normalizers": normalizers },
        "decoder": { "type": "Sequence", "decoders": decoders },
        "model": { "merges": merges, "byte_fallback": true },
    }))
}
