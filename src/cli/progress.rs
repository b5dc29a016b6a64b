//! Shows a run on standard error: a bar on a terminal, and plain lines elsewhere.

use std::fmt::Display;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};
use nilgrad::Device;
use nilgrad::fit::{Epoch, Run, RunProgress};

use crate::processes;
use crate::report::to_stderr;
use crate::text::{counted, figure};

/// Without a terminal, a long epoch gets a line this often.
const SILENCE: Duration = Duration::from_secs(30);
/// An epoch that ends this long after the last line always gets one.
const PAUSE: Duration = Duration::from_secs(1);

/// Says what is about to be trained, on some `examples` and with others `held` out. Returns the part on the run's size.
pub fn announce(model: &dyn Display, device: &Device, run: &Run, examples: &str, held: usize) -> String {
    let held = if held > 0 { format!(" and {held} held out") } else { String::new() };
    let epochs = run.planned_epochs();
    let steps = counted(run.planned_steps() as usize / epochs, "step");
    let size = format!("{examples}{held}, {} of {steps}", counted(epochs, "epoch"));
    let count = processes::count();
    let others = if count > 1 { format!(", as the first of {count} processes") } else { String::new() };
    to_stderr(format_args!("Training {model} on {}{others}: {size}", device.info()));
    size
}

pub struct RunDisplay {
    bar: ProgressBar,
    epochs: usize,
    /// Of epochs that follow each other quickly, one in so many gets a line.
    spacing: usize,
    /// The step at which this process took over, and when.
    start: (u64, Instant),
    last_line: Instant,
}

impl RunDisplay {
    pub fn new(epochs: usize, spacing: usize, done: u64, steps: u64) -> Result<Self> {
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {msg}")?;
        let bar = ProgressBar::new(steps).with_style(style).with_finish(ProgressFinish::AndClear);
        let now = Instant::now();
        Ok(Self { bar: bar.with_position(done), epochs, spacing, start: (done, now), last_line: now })
    }

    pub fn show(&mut self, progress: &RunProgress) {
        match &progress.finished {
            Some(epoch) => self.finish_epoch(epoch),
            None => self.advance(progress),
        }
    }

    fn advance(&mut self, progress: &RunProgress) {
        let RunProgress { epoch, steps: done, loss, learning_rate: rate, .. } = *progress;
        let pace = self.start.1.elapsed().div_f64((done - self.start.0).max(1) as f64);
        let steps = self.bar.length().unwrap_or(done);
        let left = HumanDuration(pace.mul_f64(steps.saturating_sub(done) as f64));
        let place = self.place(epoch);
        let speed = progress.tokens_per_second.map(|speed| format!("{} tokens/s  ", figure(speed)));
        let state =
            format!("loss {}  rate {rate:.1e}  {}{left:#} left", loss_text(loss), speed.unwrap_or_default());
        if self.bar.is_hidden() && self.last_line.elapsed() > SILENCE {
            self.line(&format!("{place}  step {done}/{steps}  {state}"));
        }
        self.bar.set_position(done);
        self.bar.set_prefix(place);
        self.bar.set_message(state);
    }

    fn finish_epoch(&mut self, epoch: &Epoch) {
        let is_due = epoch.epoch.is_multiple_of(self.spacing) || epoch.epoch == self.epochs;
        if !is_due && self.last_line.elapsed() < PAUSE {
            return;
        }
        let mut parts = vec![self.place(epoch.epoch), format!("loss {}", loss_text(epoch.loss))];
        let sets = [
            ("validation", epoch.validation_loss, epoch.validation_accuracy),
            ("test", epoch.test_loss, epoch.test_accuracy),
        ];
        for (set, loss, accuracy) in sets {
            parts.extend(loss.map(|loss| format!("{set} loss {}", loss_text(loss))));
            parts.extend(accuracy.map(|share| format!("{set} accuracy {:.2}%", 100.0 * share)));
        }
        parts.push(format!("rate {:.1e}", epoch.learning_rate));
        parts.extend((epoch.skipped_steps > 0).then(|| format!("skipped steps {}", epoch.skipped_steps)));
        parts.push(format!("{} s", figure(self.start.1.elapsed().as_secs_f64())));
        self.line(&parts.join("  "));
    }

    fn place(&self, epoch: usize) -> String {
        format!("epoch {epoch:>0$}/{1}", self.epochs.to_string().len(), self.epochs)
    }

    fn line(&mut self, line: &str) {
        self.bar.suspend(|| to_stderr(line));
        self.last_line = Instant::now();
    }
}

/// Four decimals, or an exponent where those would say too little or too much.
pub fn loss_text(loss: f64) -> String {
    if (0.01..1e5).contains(&loss) { format!("{loss:.4}") } else { format!("{loss:.3e}") }
}
