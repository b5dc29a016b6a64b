//! Fine-tuning and generating. Each tells a Python function what happens, as a kind and its JSON.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use nilgrad::data::{Notices, write_atomically};
use nilgrad::fit::RunOptions;
use nilgrad::language::{ChatOptions, ChatTask, Generation, LanguageModel};
use nilgrad::{Error, Keywords};
use pyo3::prelude::*;
use serde_json::json;

use crate::model::Device;
use crate::work::{json, work};

#[derive(Clone)]
struct Listener {
    function: Arc<Py<PyAny>>,
    /// Set by Ctrl-C, and when the function raises.
    stop: Arc<AtomicBool>,
    raised: Arc<Mutex<Option<PyErr>>>,
}

impl Listener {
    fn tell(&self, kind: &str, event: &impl serde::Serialize) {
        if let Err(error) = Python::attach(|py| self.function.call1(py, (kind, json(event)))) {
            self.stop.store(true, Ordering::Relaxed);
            if let Ok(mut raised) = self.raised.lock() {
                raised.get_or_insert(error);
            }
        }
    }

    fn notices(&self) -> Notices {
        let told = self.clone();
        Notices::new(move |message| told.tell("notice", &message))
    }

    fn load(&self, (model, adapters): (PathBuf, Option<PathBuf>)) -> nilgrad::Result<LanguageModel> {
        let model = LanguageModel::load(model, |download| self.tell("download", &download))?;
        Ok(adapters.into_iter().fold(model, |model, path| model.with_adapters(path)))
    }
}

/// Unlike other work, this is asked to stop on Ctrl-C, and waited for until it has saved its place.
fn stoppable(
    py: Python,
    function: Py<PyAny>,
    task: impl FnOnce(&Listener) -> nilgrad::Result<String> + Send + 'static,
) -> PyResult<String> {
    let listener = Listener { function: Arc::new(function), stop: Arc::default(), raised: Arc::default() };
    let (running, ended) = std::sync::mpsc::channel::<()>();
    let own = listener.clone();
    let outcome = work(py, move || {
        let _running = running;
        task(&own)
    });
    if outcome.is_err() {
        listener.stop.store(true, Ordering::Relaxed);
        work(py, move || Ok(ended.recv().is_ok()))?;
    }
    listener.raised.lock().ok().and_then(|mut raised| raised.take()).map_or(outcome, Err)
}

#[pyfunction]
pub fn finetune(
    py: Python,
    device: Device,
    model: (PathBuf, Option<PathBuf>),
    files: (PathBuf, PathBuf),
    reports: (Option<PathBuf>, Option<PathBuf>, bool),
    settings: String,
    listen: Py<PyAny>,
) -> PyResult<String> {
    stoppable(py, listen, move |listener| {
        let (input, out) = files;
        let (log, html, checks) = reports;
        let mut keywords = Keywords::new(&settings)?;
        let mut chats = keywords.take_fields(ChatOptions::new(input, out))?;
        chats.one_length |= keywords.has("memory_limit");
        let force = keywords.has("force") && keywords.take("force")?;
        let mut plan = keywords.take_fields(RunOptions::default())?;
        (plan.log, plan.force) = (log, force);
        let model = listener.load(model)?;
        let notices = listener.notices();
        let task = ChatTask::load(&model, &chats, &notices)?;
        task.require_writable(plan.log.iter().chain(&html))?;
        let usual = task.training();
        let defaults = json!({ "batch": 1, "optimizer": usual.optimizer, "lr": usual.learning_rate, "clip_norm": usual.clip_norm });
        let (options, training) = keywords.or(&defaults.to_string())?.options_and_training()?;
        let check = checks.then(|| task.check(&device.0, &options, &plan)).transpose()?;
        if let Some(failed) = check.as_ref().filter(|check| !check.passed) {
            return Err(Error::Device(format!("the check against f64 failed: {}", json(failed))));
        }

        let mut run = task.start(&device.0, &options, &training, &plan, &notices, None)?;
        let steps = run.planned_steps();
        let outcome = run.finish(&listener.stop, |progress| listener.tell("progress", &(progress, steps)));
        if let Err(Error::Interrupted(_)) = outcome {
            task.save_unfinished(&mut run)?;
        }
        outcome?;
        let mut report = json!(task.save(&mut run)?);
        report["history"] = json!(run.history());
        report["steps"] = json!(run.steps());
        report["check"] = json!(check);
        let page = || run.html(&model.to_string(), &[device.0.info().to_string()], &[]);
        html.iter().try_for_each(|path| write_atomically(path, page().as_bytes()))?;
        Ok(report.to_string())
    })
}

#[pyfunction]
pub fn generate(
    py: Python,
    device: Device,
    model: (PathBuf, Option<PathBuf>),
    prompt: String,
    settings: String,
    listen: Py<PyAny>,
) -> PyResult<String> {
    stoppable(py, listen, move |listener| {
        let mut keywords = Keywords::new(&settings)?.or(r#"{"batch": 1}"#)?;
        let generation = keywords.take_fields(Generation::new(prompt))?;
        let options = keywords.inference()?;
        let answer = listener.load(model)?.generate(&device.0, &options, &generation, |piece| {
            listener.tell("text", &piece);
            if listener.stop.load(Ordering::Relaxed) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        Ok(answer?.text)
    })
}

#[pyfunction]
pub fn audit_chats(
    py: Python,
    device: Device,
    model: (PathBuf, Option<PathBuf>),
    chats: (PathBuf, Option<PathBuf>),
    settings: String,
    listen: Py<PyAny>,
) -> PyResult<String> {
    stoppable(py, listen, move |listener| {
        let options = Keywords::new(&settings)?.or(r#"{"batch": 1, "loss": "cross-entropy"}"#)?.options()?;
        let model = listener.load(model)?;
        let rows = model.audit_rows(
            &device.0,
            &options,
            (&chats.0, chats.1.as_deref()),
            &listener.notices(),
            |_, _| (),
        )?;
        Ok(crate::rows::columns(&rows.audit))
    })
}
