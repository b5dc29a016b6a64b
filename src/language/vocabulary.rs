//! From text to a model's tokens, and back.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Result, anyhow};
use serde_json::{Map, Value};
use tokenizers::{PostProcessorWrapper, Tokenizer};

pub(super) struct TextCodec {
    tokenizer: Tokenizer,
    /// The source of the chat template, and the special tokens under the names that it knows them by.
    pub template: Option<String>,
    pub specials: Map<String, Value>,
    /// The tokens that the tokenizer puts before a plain text.
    pub opening: Vec<u32>,
    /// The one that ends a plain text, and all that end an answer.
    pub closing: Option<u32>,
    pub ends: BTreeSet<u32>,
}

fn failure(cause: tokenizers::Error) -> anyhow::Error {
    anyhow!("the tokenizer fails: {cause}")
}

impl TextCodec {
    /// `json` is the text of a `tokenizer.json`.
    pub fn new(
        json: &str,
        template: Option<String>,
        specials: Map<String, Value>,
        ends: Vec<u32>,
    ) -> Result<Self> {
        let mut tokenizer: Tokenizer =
            json.parse().map_err(|cause| anyhow!("its tokenizer is damaged: {cause}"))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(failure)?;
        let probe = tokenizer.encode("a", true).map_err(failure)?;
        let added = probe.get_special_tokens_mask().iter().take_while(|&&is_added| is_added == 1).count();
        // A template writes its own special tokens, and this step would also trim the tokens' places.
        tokenizer.with_post_processor(None::<PostProcessorWrapper>);
        let named = specials.get("eos_token").and_then(|token| tokenizer.token_to_id(token.as_str()?));
        let closing = named.or(ends.first().copied());
        let ends = ends.into_iter().chain(closing).collect();
        Ok(Self { tokenizer, template, specials, opening: probe.get_ids()[..added].to_vec(), closing, ends })
    }

    /// The number of its tokens, added ones apart.
    pub fn plain_count(&self) -> usize {
        self.tokenizer.get_vocab_size(false)
    }

    /// The tokens of a text, each with its bytes there.
    pub fn encode(&self, text: &str) -> Result<Vec<(u32, Range<usize>)>> {
        let encoding = self.tokenizer.encode(text, false).map_err(failure)?;
        let places = encoding.get_offsets().iter().map(|&(start, end)| start..end);
        Ok(encoding.get_ids().iter().copied().zip(places).collect())
    }

    /// Special tokens have no text.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, true).map_err(failure)
    }
}
