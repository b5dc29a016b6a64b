//! Checkpoints: all that a trainer needs to go on with the same bits.
//!
//! It is a safetensors file of `f32` tensors, which `docs/training.md` lists. The metadata's entry
//! `nilgrad.checkpoint` is [`Header`] as JSON.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hasher;
use std::path::Path;
use std::sync::atomic::Ordering;

use safetensors::tensor::{Dtype, SafeTensors, TensorView};

use super::program::{State, TrainingProgram};
use super::trainer::Trainer;
use crate::base::file::read_at_most;
use crate::base::limits::MAX_FILE_BYTES;
use crate::base::wait::blocking;
use crate::base::{Array, Error, Result};
use crate::engine::key::Key;
use crate::engine::options::Options;
use crate::engine::variants::{Variant, Variants};
use crate::graph::{Mode, NodeId};
use crate::model::Model;
use crate::optimizer::decision::{COUNTERS, Counter};
use crate::optimizer::settings::Optimizer;
use crate::program::Location;
use crate::system::classes::OutputReading;
use crate::system::scaling::MOST_HALVINGS;

const KEY: &str = "nilgrad.checkpoint";
const VERSION: u64 = 3;
const BEST: &str = "best";

#[derive(serde::Serialize, serde::Deserialize)]
struct Header {
    version: u64,
    optimizer: Optimizer,
    steps: u32,
    updates: u32,
    skipped: u32,
    /// The halvings of the loss scale in mixed precision, in 1,024ths.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    halvings: Option<u32>,
    /// Dropout's count of masks, where several batches make a step. Since version 3.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    masks: Option<u32>,
    /// Since version 3.
    #[serde(default)]
    rules: Option<RunRules>,
    notes: String,
    checksum: String,
}

/// What a run keeps to its end, whatever the defaults have become.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
struct RunRules {
    mode: Mode,
    logits: OutputReading,
}

impl Header {
    /// 64-bit FNV-1a, in hexadecimal, of the counts as little-endian `u32`, any rules as JSON, the notes,
    /// and each tensor's name and bytes in the order of the names.
    fn checksum_with<'a>(&self, tensors: impl Iterator<Item = (&'a str, &'a [u8])>) -> String {
        let mut hasher = fnv::FnvHasher::default();
        hasher.write([self.steps, self.updates, self.skipped].map(u32::to_le_bytes).as_flattened());
        self.halvings.iter().chain(&self.masks).for_each(|count| hasher.write(&count.to_le_bytes()));
        self.rules.iter().for_each(|rules| hasher.write(serde_json::json!(rules).to_string().as_bytes()));
        hasher.write(self.notes.as_bytes());
        for (name, bytes) in tensors.collect::<BTreeMap<_, _>>() {
            hasher.write(name.as_bytes());
            hasher.write(bytes);
        }
        format!("{:016x}", hasher.finish())
    }
}

impl Trainer {
    /// Each kind of tensor in a checkpoint, with its name there.
    fn stored_kinds(&self) -> Vec<(String, State)> {
        let moments = (0..self.training().moments())
            .map(|order| (format!("moment{}", order + 1), State::Moment(order)));
        let average = self.training().average.map(|_| ("average".to_owned(), State::Average));
        std::iter::once(("weights".to_owned(), State::Weights)).chain(moments).chain(average).collect()
    }

    /// Saves the trained weights, the optimizer's state and the step count, with `notes` of the
    /// caller's own, such as its place in the data. A failure leaves an existing file as it was.
    pub fn save_checkpoint(&mut self, path: impl AsRef<Path>, notes: &str) -> Result<()> {
        if self.waiting.is_some() {
            return Err(Error::Options(
                "a checkpoint holds no accumulated gradients; take their step first".to_owned(),
            ));
        }
        let mut tensors: Vec<(String, Vec<usize>, Vec<u8>)> = Vec::new();
        for (kind, state) in self
            .stored_kinds()
            .into_iter()
            .map(|(kind, state)| (kind, Some(state)))
            .chain([(BEST.to_owned(), None)])
        {
            for (name, values) in
                state.map_or(Ok(self.best.clone()), |state| blocking(self.read_state(state)))?
            {
                values.require_finite(&format!("\"{name}\" ({kind})"))?;
                let bytes = values.values().iter().flat_map(|value| value.to_le_bytes()).collect();
                tensors.push((format!("{kind}/{name}"), values.shape().to_vec(), bytes));
            }
        }
        let rules = RunRules { mode: self.model.mode(), logits: self.variants.options.reading };
        let accumulates = self.training().accumulate;
        let Variant { code, executable, .. } = self.variants.current_mut();
        let counters = blocking(executable.read(Location::start(code.update.counters), COUNTERS))?;
        let [steps, updates, skipped] =
            [Counter::Steps, Counter::Updates, Counter::Skipped].map(|which| counters[which as usize] as u32);
        let halvings =
            code.system.scale.map(|scale| blocking(executable.read(scale.halvings, 1))).transpose()?;
        let noise = code.system.ports.noise.filter(|_| accumulates);
        let masks = noise.map(|noise| blocking(executable.read(noise.step, 1))).transpose()?;
        let mut header = Header {
            version: VERSION,
            optimizer: self.training().optimizer,
            steps,
            updates,
            skipped,
            halvings: halvings.map(|value| (value[0] * 1024.0) as u32),
            masks: masks.map(|value| value[0] as u32),
            rules: Some(rules),
            notes: notes.to_owned(),
            checksum: String::new(),
        };
        header.checksum =
            header.checksum_with(tensors.iter().map(|(name, _, bytes)| (&name[..], &bytes[..])));
        let encode = || -> Result<Vec<u8>, Box<dyn std::error::Error>> {
            let views = tensors
                .iter()
                .map(|(name, shape, bytes)| Ok((name, TensorView::new(Dtype::F32, shape.clone(), bytes)?)));
            let views: Vec<_> = views.collect::<Result<_, safetensors::SafeTensorError>>()?;
            Ok(safetensors::serialize(
                views,
                Some(HashMap::from([(KEY.to_owned(), serde_json::to_string(&header)?)])),
            )?)
        };
        let bytes =
            encode().map_err(|cause| Error::Format(format!("the checkpoint cannot be written: {cause}")))?;
        crate::base::file::write_atomically(path.as_ref(), &bytes)
    }

    /// Goes back to a checkpoint of the same model, parameters and optimizer, and returns its
    /// notes. It may come from another device. With [`Mode::Auto`], training goes on in the mode that it began in.
    /// After an error the trainer is unchanged.
    pub fn load_checkpoint(&mut self, path: impl AsRef<Path>) -> Result<String> {
        let path = path.as_ref();
        let bytes = read_at_most(path, |_| MAX_FILE_BYTES)?;
        let (header, file) =
            parse(&bytes).map_err(|why| Error::Format(format!("{}: {why}", path.display())))?;
        let misfit = |why: String| Error::Options(format!("{} is from another run: {why}", path.display()));
        if header.optimizer != self.training().optimizer {
            return Err(misfit(format!(
                "its optimizer is {:?}, not {:?}",
                header.optimizer,
                self.training().optimizer
            )));
        }
        let mut writes: Vec<(Location, Vec<f32>)> = Vec::new();
        let rules = header.rules.unwrap_or_else(|| self.rules_before_version_3(&file));
        let recompiled = self.compiled_for(rules, misfit)?;
        let code = &recompiled.as_ref().map_or(&self.variants, |(_, variants)| variants).current().code;
        let tensor = |kind: &str, node: NodeId| {
            let node = &code.system.graph.nodes[node];
            let name = format!("{kind}/{}", node.name);
            let tensor = file.tensor(&name).map_err(|_| misfit(format!("it lacks \"{name}\"")))?;
            if tensor.shape() != node.shape || tensor.dtype() != Dtype::F32 {
                let dtype = tensor.dtype();
                let shape = tensor.shape();
                return Err(misfit(format!("\"{name}\" is {dtype} {shape:?}, not F32 {:?}", node.shape)));
            }
            let elements = tensor.data().as_chunks().0;
            Ok((node.name.clone(), Array::from_fn(&node.shape[..], |at| f32::from_le_bytes(elements[at]))))
        };
        for (kind, state) in self.stored_kinds() {
            for (node, location) in code.places(state) {
                writes.push((location, tensor(&kind, node)?.1.values().to_vec()));
            }
        }
        let has_best = file.names().iter().any(|name| name.starts_with(BEST));
        let best = code.places(State::Weights).into_iter().filter(|_| has_best);
        let best = best.map(|(node, _)| tensor(BEST, node)).collect::<Result<Vec<_>>>()?;
        if file.len() != writes.len() + best.len() {
            return Err(misfit(format!("it has {} tensors, but this run has {}", file.len(), writes.len())));
        }
        let counters = [header.steps, header.updates, header.skipped, 0, 0, 0].map(|count| count as f32);
        writes.push((code.counter(Counter::Steps), counters.to_vec()));
        let halvings = (header.halvings.unwrap_or(0) as f32 / 1024.0).min(MOST_HALVINGS);
        writes.extend(code.system.scale.map(|scale| (scale.halvings, vec![halvings])));
        let masks = header.masks.unwrap_or(header.steps) as f32;
        writes.extend(code.system.ports.noise.map(|noise| (noise.step, vec![masks])));
        let summed_rows = code.totals.as_ref().and_then(|totals| totals.rows);
        writes.extend(summed_rows.map(|slot| (Location::start(slot), vec![0.0])));
        if let Some(compiled) = recompiled {
            self.variants.current_mut().executable.submit()?;
            (self.model, self.variants) = compiled;
            self.reload_data()?;
        }
        self.variants.current_mut().executable.set_all(writes)?;
        self.best = best;
        self.waiting = None;
        Ok(header.notes)
    }

    /// Such a file names no rules. Only training mode stored statistics, and the default was `Eval`.
    fn rules_before_version_3(&self, file: &SafeTensors) -> RunRules {
        let weights = file.names().into_iter().filter_map(|name| name.strip_prefix("weights/"));
        let has_statistics = weights.into_iter().any(|name| self.model.parameter(name).is_none());
        let mode = match self.variants.options.mode {
            Mode::Auto if has_statistics => Mode::Train,
            Mode::Auto => Mode::Eval,
            chosen => chosen,
        };
        RunRules { mode, logits: OutputReading::Literal }
    }

    /// This trainer's model and program under other rules; `None` if it follows those already.
    fn compiled_for(
        &self,
        rules: RunRules,
        misfit: impl Fn(String) -> Error,
    ) -> Result<Option<(Model, Variants<TrainingProgram>)>> {
        let Variants { store, options: chosen, setup, .. } = &self.variants;
        let model = match rules.mode == self.model.mode() {
            true => self.model.clone(),
            false => Options { mode: rules.mode, ..chosen.clone() }.training_form(&self.model)?,
        };
        let changes_mode = model.mode() != self.model.mode();
        // A predictor that follows this trainer would not see the statistics of another mode.
        let is_followed = self.has_followers.load(Ordering::Relaxed) && model.mode() != Mode::Eval;
        if changes_mode && (chosen.mode != Mode::Auto || is_followed) {
            return Err(misfit(format!("its mode is {}, not {}", rules.mode, chosen.mode)));
        }
        if !changes_mode && (rules.logits == chosen.reading || !chosen.loss.classifies()) {
            return Ok(None);
        }
        let options = Options { reading: rules.logits, ..chosen.clone() };
        let key = Key::usual(&model, &options)?;
        let variants = Variants::new(Some(model.clone()), store.clone(), &options, setup.clone(), key)?;
        Ok(Some((model, variants)))
    }
}

/// A checkpoint's notes, before there is a trainer to load it.
#[cfg(feature = "fit")]
pub(crate) fn notes_of(path: &Path) -> Option<String> {
    Some(parse(&read_at_most(path, |_| MAX_FILE_BYTES).ok()?).ok()?.0.notes)
}

fn parse(bytes: &[u8]) -> Result<(Header, SafeTensors<'_>), String> {
    let damaged = |cause: &dyn std::fmt::Display| format!("it is damaged, or no checkpoint ({cause})");
    let (_, metadata) = SafeTensors::read_metadata(bytes).map_err(|cause| damaged(&cause))?;
    let text = metadata
        .metadata()
        .as_ref()
        .and_then(|entries| entries.get(KEY))
        .ok_or("it is no nilgrad checkpoint")?;
    let json: serde_json::Value = serde_json::from_str(text).map_err(|cause| damaged(&cause))?;
    if !json["version"].as_u64().is_some_and(|version| (1..=VERSION).contains(&version)) {
        return Err(format!(
            "its format is version {}, and this nilgrad reads versions 1 to {VERSION}",
            json["version"]
        ));
    }
    let header: Header = serde_json::from_value(json).map_err(|cause| damaged(&cause))?;
    if header.rules.is_some() != (header.version >= 3) {
        return Err(damaged(&"its rules do not suit its version"));
    }
    let file = SafeTensors::deserialize(bytes).map_err(|cause| damaged(&cause))?;
    if header.checksum_with(file.iter().map(|(name, tensor)| (name, tensor.data()))) != header.checksum {
        return Err(damaged(&"its checksum is wrong"));
    }
    Ok((header, file))
}
