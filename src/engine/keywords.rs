//! Settings by name, for bindings to other languages. The names are those of the fields, so each option is stated once.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::base::{Error, Result};
use crate::engine::options::Options;
use crate::optimizer::settings::{Optimizer, Training};
use crate::system::loss::Loss;

/// The options that a predictor reads.
const OF_INFERENCE: [&str; 8] =
    ["batch", "kernels_for", "fusion", "specialize", "precision", "quantize", "memory_limit", "normals"];

/// A JSON object with fields of [`Options`] and [`Training`], in which `null` leaves the default. `lr` stands for the
/// learning rate, and `eikonal` for the weight of that loss. With no `loss`, a target is ∂loss/∂output.
///
/// A key that nothing reads is an error.
#[derive(Debug)]
pub struct Keywords(Map<String, Value>);

impl Keywords {
    /// Reads the object.
    pub fn new(json: &str) -> Result<Self> {
        let mut given: Map<_, _> =
            serde_json::from_str(json).map_err(|cause| wrong("the settings", cause))?;
        given.retain(|_, value| !value.is_null());
        Ok(Self(given))
    }

    /// The same, with those keys of another object that it lacks.
    pub fn or(self, defaults: &str) -> Result<Self> {
        let mut all = Self::new(defaults)?;
        all.0.extend(self.0);
        Ok(all)
    }

    /// Whether a key is given, and has not been taken.
    pub fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// For a solver or an audit.
    pub fn options(mut self) -> Result<Options> {
        let options = self.take_options()?;
        self.finish(options)
    }

    /// For a predictor.
    pub fn inference(mut self) -> Result<Options> {
        self.0.retain(|key, value| key != "mode" || value != "eval");
        match self.0.keys().find(|key| !OF_INFERENCE.contains(&key.as_str())) {
            Some(key) => {
                Err(Error::Usage(format!("a Predictor only runs the model as in eval(), and takes no {key}")))
            }
            None => self.options(),
        }
    }

    /// For a trainer.
    pub fn options_and_training(mut self) -> Result<(Options, Training)> {
        let both = (self.take_options()?, self.take_training()?);
        self.finish(both)
    }

    /// The same, where the options come apart.
    pub fn training(mut self) -> Result<Training> {
        let training = self.take_training()?;
        self.finish(training)
    }

    fn take_options(&mut self) -> Result<Options> {
        let loss = match self.0.contains_key("loss") {
            true => self.take::<String>("loss")?.parse()?,
            false => Loss::OutputGradient,
        };
        let usual = Options::new(loss, self.take("batch")?);
        self.take_fields(usual)
    }

    fn take_training(&mut self) -> Result<Training> {
        let usual = Training::new(self.take("optimizer")?, self.take("lr")?);
        let (foreign, rule) = match usual.optimizer {
            Optimizer::Sgd => (&["betas", "epsilon"][..], "betas and epsilon go with adam or adamw"),
            Optimizer::Adam | Optimizer::AdamW => (&["momentum"][..], "momentum goes with sgd"),
        };
        if foreign.iter().any(|&key| self.0.contains_key(key)) {
            return Err(Error::Usage(rule.to_owned()));
        }
        self.take_fields(usual)
    }

    /// Takes out a key that must be there.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        let value = self
            .0
            .shift_remove(key)
            .ok_or_else(|| Error::Usage(format!("the setting `{key}` is missing")))?;
        serde_json::from_value(value).map_err(|cause| wrong(&format!("the setting `{key}`"), cause))
    }

    /// Takes out the keys that are fields of these settings. It sets one at a time, so that an error can name it.
    pub fn take_fields<T: Serialize + DeserializeOwned>(&mut self, mut settings: T) -> Result<T> {
        let mut fields = fields_of(&settings);
        for key in Vec::from_iter(fields.keys().cloned()) {
            let Some(value) = self.0.shift_remove(&key) else { continue };
            fields[&key] = value;
            settings = serde_json::from_value(fields.clone().into())
                .map_err(|cause| wrong(&format!("the setting `{key}`"), cause))?;
        }
        Ok(settings)
    }

    fn finish<T>(self, settings: T) -> Result<T> {
        self.0.keys().next().map_or(Ok(settings), |key| {
            Err(Error::Usage(format!("unknown field `{key}` among the settings")))
        })
    }
}

/// Each field of some settings under its name.
pub(crate) fn fields_of(settings: &impl Serialize) -> Map<String, Value> {
    let Value::Object(fields) = serde_json::json!(settings) else { unreachable!("settings are a struct") };
    fields
}

fn wrong(what: &str, cause: serde_json::Error) -> Error {
    Error::Usage(format!("{what}: {cause}"))
}
