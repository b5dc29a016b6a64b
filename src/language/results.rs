//! The files that fine-tuning writes, and its figures.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::model::ModelForm;
use super::task::ChatTask;
use super::{gguf, merge};
use crate::base::{self, Error};
use crate::data::make_folder;
use crate::data::messages::typed;
use crate::data::{is_same_path, require_writable};
use crate::fit::Run;
use crate::fit::examples::Examples;
use crate::model::Model;
use crate::model::peft;

/// A finished run, as the command reports it. Each loss is a mean over trained tokens, for the adapters that are saved.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct ChatSummary {
    /// The tokens of one epoch, with no padding.
    pub tokens: u64,
    /// Those of them that the loss is taken on.
    pub trained_tokens: u64,
    /// See [`Run::tokens_per_second`].
    pub tokens_per_second: Option<f64>,
    /// The loss during the epoch.
    pub loss: f64,
    /// The exponential of the loss on the test data, or else on the validation data, or else during the epoch.
    pub perplexity: f64,
    /// The loss after the epoch, on the conversations that are held out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub validation_loss: Option<f64>,
    /// Likewise on the test data.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test_loss: Option<f64>,
    /// The share of its trained tokens that the model finds likeliest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test_accuracy: Option<f64>,
    /// The folder of the adapters.
    pub adapters: PathBuf,
    /// The merged model's folder or file, if there is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub merged: Option<PathBuf>,
}

fn adapter_files(folder: &Path) -> [PathBuf; 3] {
    [peft::WEIGHTS_FILE, peft::CONFIG_FILE, "adapter.gguf"].map(|name| folder.join(name))
}

impl ChatTask {
    /// transformers would add adapters that lie beside a model to it, so those of a merged one lie apart.
    fn adapter_folder(&self) -> PathBuf {
        if self.options.merge { self.options.out.join("adapters") } else { self.options.out.clone() }
    }

    fn unfinished_folder(&self) -> PathBuf {
        self.options.out.join("partial")
    }

    /// Checks that these reports can be written, and would replace nothing that the task reads or writes.
    pub fn require_writable<'a>(&self, reports: impl IntoIterator<Item = &'a PathBuf>) -> base::Result<()> {
        let mut taken = [self.inputs(), self.outputs()].concat();
        for path in reports {
            require_writable(path, &taken)?;
            if taken.iter().any(|other| is_same_path(path, other)) {
                return Err(Error::Usage(format!("{} is named for two of the run's files", path.display())));
            }
            taken.push(path.clone());
        }
        Ok(())
    }

    /// All that the task reads.
    fn inputs(&self) -> Vec<PathBuf> {
        let chats = [&self.options.input].into_iter().chain(&self.options.test_input);
        chats.cloned().chain(self.source.paths()).collect()
    }

    /// All that its run writes.
    fn outputs(&self) -> Vec<PathBuf> {
        let merged = merge::files(&self.source.contents.form, &self.options.out).into_iter();
        let merged = merged.filter(|_| self.options.merge).map(|(_, target)| target);
        merged.chain(adapter_files(&self.adapter_folder())).chain([self.options.checkpoint()]).collect()
    }

    /// Makes the folder, and checks that the results will neither fail nor replace what must stay.
    pub(super) fn claim_folder(&self) -> Result<()> {
        let out = &self.options.out;
        let name = out.display();
        let refuse = |why: &str| Error::Usage(format!("--out {name} {why}; choose another folder"));
        let own = match &self.source.contents.form {
            ModelForm::Folder { folder, .. } => folder,
            ModelForm::Gguf(file) => &file.path,
        };
        ensure!(!same_file::is_same_file(own, out).unwrap_or(false), refuse("is the model itself"));
        ensure!(out.is_dir() || !out.exists(), refuse("is a file"));
        let [weights, ..] = adapter_files(&self.adapter_folder());

        if self.options.merge {
            ensure!(
                !adapter_files(out)[1].exists(),
                refuse("holds adapters, which would be added to the model")
            );
            let outputs = self.outputs();
            let is_other = merge::model_files(out).any(|path| !weights.exists() || !outputs.contains(&path));
            ensure!(!is_other, refuse("holds another model"));
        } else {
            ensure!(!out.join("config.json").exists(), refuse("holds a model"));
        }
        ensure!(
            !self.options.resume || self.options.checkpoint().exists() || !weights.exists(),
            "there is no run in {name} to resume, and a fresh start would replace its adapters; to train those further, \
             give them as --adapters, or leave out --resume to start afresh"
        );
        make_folder(&self.adapter_folder())?;
        let inputs = self.inputs();
        Ok(self.outputs().iter().try_for_each(|path| require_writable(path, &inputs))?)
    }

    fn write_adapters(&self, model: &Model, folder: &Path) -> Result<()> {
        make_folder(folder)?;
        let about = [("task_type", "CAUSAL_LM"), ("base_model_name_or_path", &self.source.to_string())];
        model.save_adapters_about(folder, &about)?;
        gguf::write_adapters(&adapter_files(folder)[2], &self.source.contents.decoder, model)
    }

    /// Writes the adapters of a run that has been stopped, beside any finished ones. Returns their folder.
    pub fn save_unfinished(&self, run: &mut Run) -> base::Result<PathBuf> {
        let folder = self.unfinished_folder();
        self.write_adapters(&run.model()?, &folder).map(|()| folder).map_err(typed)
    }

    /// Writes the results of a finished run, and then removes its checkpoint.
    pub fn save(&self, run: &mut Run) -> base::Result<ChatSummary> {
        let checkpoint = self.options.checkpoint();
        let unsaved =
            format!("the results are not saved, but --resume can do that from {}", checkpoint.display());
        let summary = self.write(run).context(unsaved).map_err(typed)?;
        for stale in adapter_files(&self.unfinished_folder()).into_iter().chain([checkpoint]) {
            fs::remove_file(stale).ok();
        }
        fs::remove_dir(self.unfinished_folder()).ok();
        Ok(summary)
    }

    fn write(&self, run: &mut Run) -> Result<ChatSummary> {
        let model = run.model()?;
        let epoch = run.best_epoch().or(run.history().last()).context("no epoch was run")?;
        self.write_adapters(&model, &self.adapter_folder())?;
        let merged =
            self.options.merge.then(|| merge::write(&self.source.contents, &model, &self.options.out));
        let tokens = self.training.tokens(&Vec::from_iter(0..self.training.count())).unwrap_or_default();
        Ok(ChatSummary {
            tokens: tokens.all,
            trained_tokens: tokens.trained,
            tokens_per_second: run.tokens_per_second(),
            loss: epoch.loss,
            perplexity: epoch.test_loss.or(epoch.validation_loss).unwrap_or(epoch.loss).exp(),
            validation_loss: epoch.validation_loss,
            test_loss: epoch.test_loss,
            test_accuracy: epoch.test_accuracy,
            adapters: self.adapter_folder(),
            merged: merged.transpose()?,
        })
    }
}
