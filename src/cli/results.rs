//! The files that a run writes.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use nilgrad::Error::Usage;
use nilgrad::Model;
use nilgrad::data::{has_extension, is_same_path, make_folder, require_writable};
use nilgrad::fit::{Run, Task};

use crate::lock::Lock;
use crate::report::notice;

/// Endings that promise a format which nilgrad does not write a model in.
const FOREIGN: [&str; 8] = ["pt", "pth", "ckpt", "h5", "keras", "npz", "npy", "csv"];

#[derive(Debug, Args)]
pub struct ResultFlags {
    /// The trained model as ONNX or, for FILE.safetensors, its weights as a state_dict. Until that is written,
    /// FILE.checkpoint holds the run
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// With --lora, write the adapters apart too: to a folder that peft and --weights load, or to FILE.safetensors
    #[arg(long, value_name = "PATH", requires = "lora", conflicts_with = "new_head")]
    adapters: Option<PathBuf>,
    /// Write a CSV row for each epoch, with its losses and accuracy: to a new file, or after what a stream has
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
    /// Write a report with the curves and the confusion matrix to this file, which needs no network
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
}

impl ResultFlags {
    pub fn checkpoint(&self) -> PathBuf {
        self.out.with_added_extension("checkpoint")
    }

    /// Where an interrupted run leaves its model, so that a finished one at `out` stays.
    fn unfinished(&self) -> PathBuf {
        let path = self.out.with_extension("partial");
        self.out.extension().map_or(path.clone(), |extension| path.with_added_extension(extension))
    }

    /// Refuses to start afresh where that would lose an earlier run's work unasked.
    pub fn require_fitting_start(&self, resumes: bool, is_forced: bool) -> Result<()> {
        let checkpoint = self.checkpoint();
        ensure!(
            resumes || is_forced || !checkpoint.exists(),
            "{} holds an unfinished run: add --resume to go on with it, or --force to discard it",
            checkpoint.display()
        );
        ensure!(
            !resumes || checkpoint.exists() || !self.out.metadata().is_ok_and(|file| file.len() > 0),
            "there is no {} to resume from, and a fresh start would replace {}; to train that further, give it as \
             the model, or leave out --resume to start afresh",
            checkpoint.display(),
            self.out.display()
        );
        Ok(())
    }

    /// Checks that all can be written, and keeps other runs from them.
    pub fn claim(&self, inputs: &[PathBuf]) -> Result<Lock> {
        require_writable(&self.out, inputs)?;
        ensure!(
            self.out.is_file() || !self.out.exists(),
            "--out must be an ordinary file, since the checkpoint is kept beside it"
        );
        let mut taken = vec![self.out.clone(), self.checkpoint()];
        require_writable(&taken[1], inputs)?;
        let adapter_files = Vec::from_iter(self.adapters.iter().flat_map(Model::adapter_files));
        if let Some(folder) = self.adapters.as_ref().filter(|path| !adapter_files.contains(path)) {
            make_folder(folder)?;
        }
        let reports = [("--log", &self.log), ("--html", &self.html)];
        let reports = reports.into_iter().filter_map(|(flag, path)| Some((flag, path.as_ref()?)));
        for (flag, path) in reports.chain(adapter_files.iter().map(|path| ("--adapters", path))) {
            require_writable(path, inputs)?;
            ensure!(
                !taken.iter().any(|other| is_same_path(path, other)),
                Usage(format!(
                    "{flag} {} is also the model's file, its checkpoint or another output",
                    path.display()
                ))
            );
            taken.push(path.clone());
        }
        ensure!(
            !FOREIGN.iter().any(|ending| has_extension(&self.out, ending)),
            Usage(format!(
                "the name {} promises a format that train does not write; end it in .onnx, or for the weights alone in .safetensors",
                self.out.display()
            ))
        );
        Lock::take(&self.out)
    }

    /// Refuses to start a run whose result would lack its scaling.
    pub fn require_whole_result(&self, task: &Task, resumes: bool) -> Result<()> {
        let has_begun = resumes && self.checkpoint().exists();
        ensure!(
            has_begun || !task.is_scaled() || !has_extension(&self.out, "safetensors"),
            Usage(format!(
                "the model scales this data, and the weights alone in {} would lack that; end --out in .onnx",
                self.out.display()
            ))
        );
        Ok(())
    }

    /// Refuses a run whose adapters could not be saved as asked.
    pub fn require_savable(&self, run: &mut Run) -> Result<()> {
        self.adapters.iter().try_for_each(|path| Ok(run.model()?.require_savable_adapters(path)?))
    }

    fn write(&self, model: &Model, path: &Path) -> nilgrad::Result<()> {
        if !has_extension(&self.out, "safetensors") {
            return model.save(path);
        }
        let summary = model.summary();
        summary.notices.iter().for_each(notice);
        if let Some(tied) = summary.parameters.iter().find(|parameter| parameter.uses > 1) {
            notice(format_args!(
                "{} is used more than once; if the module has it under several names, load with strict=False",
                tied.name
            ));
        }
        model.save_weights(path)
    }

    /// The checkpoint is safe by now, so a failure here only gets a notice.
    pub fn save_unfinished(&self, run: &mut Run) {
        let path = self.unfinished();
        match run.model().and_then(|model| self.write(&model, &path)) {
            Ok(()) => notice(format_args!("{} has the model so far", path.display())),
            Err(error) => notice(format_args!("the model so far is not saved: {error}")),
        }
    }

    /// Writes the model, and then removes what stood in for it. Returns each file with its key in the report.
    pub fn save(&self, model: &Model, was_resumed: bool) -> Result<Vec<(&'static str, &Path)>> {
        let checkpoint = self.checkpoint();
        let unsaved =
            || format!("the model is not saved, but --resume can do that from {}", checkpoint.display());
        self.write(model, &self.out).with_context(unsaved)?;
        self.adapters.iter().try_for_each(|path| model.save_adapters(path)).with_context(unsaved)?;
        for path in [checkpoint].into_iter().chain(was_resumed.then(|| self.unfinished())) {
            if let Some(error) =
                std::fs::remove_file(&path).err().filter(|error| error.kind() != ErrorKind::NotFound)
            {
                notice(format_args!("cannot remove {}: {error}", path.display()));
            }
        }
        Ok([("out", &*self.out)]
            .into_iter()
            .chain(self.adapters.as_deref().map(|path| ("adapters", path)))
            .collect())
    }
}
