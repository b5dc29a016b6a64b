//! Generates an answer a token at a time, with a cache of keys and values.

use std::ops::ControlFlow;

use anyhow::{Result, ensure};

use super::model::LanguageModel;
use super::network::{LENGTH, LOGITS, PAST, POSITIONS, TOKENS, cache_names};
use super::template::today;
use super::turns::TurnReader;
use crate::backend::device::Device;
use crate::base::numbers::argmax;
use crate::base::{self, Array, Arrays, Error};
use crate::data::messages::typed;
use crate::engine::options::Options;
use crate::engine::predictor::Predictor;

/// A prompt is read so many tokens at a time.
const CHUNK: usize = 64;
/// The cache has room for this many tokens at first, and then doubles. Each size is compiled for.
const LEAST_ROOM: usize = 256;

/// What to ask a [`LanguageModel`].
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Generation {
    /// A user's turn. A model with no chat template goes on with it as a text.
    pub prompt: String,
    /// A system message to come before it.
    pub system: Option<String>,
    /// The most tokens of the answer; 256 by default.
    pub max_tokens: usize,
    /// At 0, which is the default, each token is the likeliest. Otherwise it is drawn from the softmax of the logits over this.
    pub temperature: f64,
    /// Seeds those draws.
    pub seed: u64,
}

impl Generation {
    /// The defaults.
    pub fn new(prompt: impl Into<String>) -> Self {
        Self { prompt: prompt.into(), system: None, max_tokens: 256, temperature: 0.0, seed: 0 }
    }
}

/// What a model has generated.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Answer {
    /// The answer alone.
    pub text: String,
    /// Its tokens.
    pub tokens: usize,
    /// Those of the prompt, with its template.
    pub prompt_tokens: usize,
    /// Whether the model has ended its turn. Otherwise a limit has.
    pub finished: bool,
}

impl LanguageModel {
    /// Answers a prompt, with those of the `options` that a [`Predictor`] takes. `report` gets the text as it comes, and
    /// can stop it.
    pub fn generate(
        &self,
        device: &Device,
        options: &Options,
        generation: &Generation,
        mut report: impl FnMut(&str) -> ControlFlow<()>,
    ) -> base::Result<Answer> {
        self.answer(device, options, generation, &mut report).map_err(typed)
    }

    fn answer(
        &self,
        device: &Device,
        options: &Options,
        generation: &Generation,
        report: &mut dyn FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Answer> {
        let &Generation { max_tokens, temperature, seed, .. } = generation;
        ensure!(
            (0.0..1e30).contains(&temperature),
            Error::Usage("the temperature must be 0 or more".to_owned())
        );
        let codec = &self.contents.codec;
        let context = self.contents.decoder.context;
        let reader = TurnReader::new(&self.contents, today())?;
        let end_of_turn = reader.end_of_turn()?;
        let prompt = reader.prompt(generation.system.as_deref(), &generation.prompt)?;
        let Some((&last, earlier)) = prompt.split_last() else { anyhow::bail!("the prompt is empty") };
        ensure!(
            prompt.len() < context,
            "the prompt has {} tokens, and the model takes {context}",
            prompt.len()
        );
        let most = max_tokens.min(context - prompt.len());

        let mut reading = Continuation::new(self, device, options, prompt.len() + most)?;
        earlier.chunks(CHUNK).try_for_each(|chunk| reading.read(chunk, CHUNK).map(drop))?;
        let mut random = fastrand::Rng::with_seed(seed);
        let mut tokens = Vec::new();
        let mut shown = 0;
        let mut finished = false;
        while tokens.len() < most {
            let logits = reading.read(&[tokens.last().copied().unwrap_or(last)], 1)?;
            logits.require_finite("the model's output")?;
            let token = choose(logits.values(), temperature, &mut random) as u32;
            finished = codec.ends.contains(&token) || end_of_turn == Some(token);
            if finished {
                break;
            }
            tokens.push(token);
            // A character may take several tokens.
            let text = codec.decode(&tokens)?;
            let piece = text.trim_end_matches(char::REPLACEMENT_CHARACTER).get(shown..).unwrap_or_default();
            shown += piece.len();
            if report(piece).is_break() {
                break;
            }
        }
        let text = codec.decode(&tokens)?;
        let _ = text.get(shown..).filter(|rest| !rest.is_empty()).map(report);
        Ok(Answer { text, tokens: tokens.len(), prompt_tokens: prompt.len(), finished })
    }
}

fn choose(logits: &[f32], temperature: f64, random: &mut fastrand::Rng) -> usize {
    let likeliest = argmax(logits.iter().copied());
    if temperature == 0.0 {
        return likeliest;
    }
    let weights = || logits.iter().map(|&logit| (f64::from(logit - logits[likeliest]) / temperature).exp());
    let mut left = random.f64() * weights().sum::<f64>();
    let drawn = weights().position(|weight| {
        left -= weight;
        left < 0.0
    });
    drawn.unwrap_or(likeliest)
}

/// A model that has read some tokens.
pub(super) struct Continuation {
    predictor: Predictor,
    /// For each layer, their keys and values.
    caches: Vec<Vec<f32>>,
    /// The shape of one token's part of that.
    entry: [usize; 3],
    count: usize,
}

impl Continuation {
    /// For up to `longest` tokens in all.
    pub fn new(source: &LanguageModel, device: &Device, options: &Options, longest: usize) -> Result<Self> {
        let decoder = &source.contents.decoder;
        let mut model = source.network(longest, true)?;
        model.set_lengths([(LENGTH, 1), (PAST, LEAST_ROOM)])?;
        Ok(Self {
            predictor: Predictor::with_options(device, &model, &Options { batch: 1, ..options.clone() })?,
            caches: vec![Vec::new(); decoder.windows.len()],
            entry: [2, decoder.key_heads, decoder.head_width],
            count: 0,
        })
    }

    /// Reads more tokens, padded to `length`, and gives the logits at the end of that. The earlier ones lie at the end of
    /// their input, where the positions say how many there are.
    pub fn read(&mut self, tokens: &[u32], length: usize) -> Result<Array> {
        let room = self.count.next_power_of_two().max(LEAST_ROOM);
        let size: usize = self.entry.iter().product();
        let token = |at: usize| tokens.get(at).map_or(0.0, |&token| token as f32);
        let position = |at: usize| if at < tokens.len() { (self.count + at) as f32 } else { 0.0 };
        let mut inputs = vec![
            (TOKENS.to_owned(), Array::from_fn([1, length], token)),
            (POSITIONS.to_owned(), Array::from_fn([1, length], position)),
        ];
        for (layer, cache) in self.caches.iter().enumerate() {
            let mut values = vec![0.0; room * size - cache.len()];
            values.extend_from_slice(cache);
            let [name, _] = cache_names(layer);
            inputs.push((name, Array::new([&[1, room], &self.entry[..]].concat(), values)?));
        }
        let outputs = self.predictor.predict_named(&Arrays::from_iter(inputs))?;
        let output = |name: &str| outputs.get(name).expect("the network has it");
        for (layer, cache) in self.caches.iter_mut().enumerate() {
            cache.extend_from_slice(&output(&cache_names(layer)[1]).values()[..tokens.len() * size]);
        }
        self.count += tokens.len();
        Ok(output(LOGITS).clone())
    }
}
