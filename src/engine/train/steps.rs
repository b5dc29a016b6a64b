//! A trainer's steps: on a batch from the host, or on rows of a data set that it keeps.

use super::trainer::{Loaded, Trainer};
use crate::backend::selection::ChosenRows;
use crate::base::wait::blocking;
use crate::base::{Array, Arrays, Error, Result};
use crate::engine::key::Key;
use crate::engine::runner::{self, Job};
use crate::engine::variants::Variant;
use crate::program::{Location, Stage, Stages};
use crate::system::batch::Batch;

/// With no memory limit, a data set of up to this many bytes stays on the device.
const DATA_ROOM: usize = 1 << 30;

/// Where a step's rows come from.
#[derive(Clone, Copy)]
enum StepRows<'a> {
    Host(&'a Batch),
    /// So many of the data that the device holds.
    Device(ChosenRows<'a>, usize),
    /// This process has no share of its team's batch.
    None,
}

impl Trainer {
    /// Sends a batch to the device and queues a step on it, and on any that have been [accumulated](Self::accumulate).
    pub fn step(&mut self, input: &Array, target: &Array) -> Result<()> {
        self.step_named(&input.into(), &target.into())
    }

    /// The same for several inputs or outputs. The loss is the sum over the outputs that have a target.
    pub fn step_named(&mut self, inputs: &Arrays, targets: &Arrays) -> Result<()> {
        self.queue_batch(inputs, targets, Stage::Update)
    }

    /// Queues a batch's gradients, which the next step applies as if its own batch had these rows too. The batches may
    /// have different lengths. Batch norm takes each by itself, as in PyTorch. It needs [`Training::accumulate`](crate::Training::accumulate).
    pub fn accumulate(&mut self, inputs: impl Into<Arrays>, targets: impl Into<Arrays>) -> Result<()> {
        self.queue_batch(&inputs.into(), &targets.into(), Stage::NextBatch)
    }

    /// Takes part in a team's step of which this process has no rows.
    pub fn step_without_rows(&mut self) -> Result<()> {
        if self.membership.is_none() {
            return Err(Error::Options("only a trainer in a team can step without rows".to_owned()));
        }
        self.queue(StepRows::None, Stage::Update)
    }

    /// Checks a data set, and keeps it for [`Trainer::step_on`]: on the device, if it fits.
    pub fn load_data(&mut self, inputs: &Array, targets: &Array) -> Result<()> {
        self.load_named_data(&inputs.into(), &targets.into())
    }

    /// The same for several inputs or outputs. An input with no row for each example goes into every step whole.
    pub fn load_named_data(&mut self, inputs: &Arrays, targets: &Arrays) -> Result<()> {
        self.data = None;
        let mut data = Loaded {
            inputs: inputs.clone(),
            targets: targets.clone(),
            rows: self.model.rows_in(inputs)?,
            holder: None,
        };
        if self.model.mixes_rows() {
            // The graph's row is a whole batch, so batches are put together and checked one by one.
            if let Some((_, target)) = targets.iter().find(|(_, target)| target.rows() != data.rows) {
                return Err(Error::Data(format!(
                    "there are {} inputs, but {} targets",
                    data.rows,
                    target.rows()
                )));
            }
        } else {
            let batch = self.variants.batch(inputs, targets)?;
            let limit = self.variants.options.memory_limit;
            let is_alone = self.membership.is_none();
            let Variant { key, code, executable, .. } =
                self.variants.select(Key::of(&batch), &batch.inputs, batch.rows)?;
            let ports = &code.system.ports;
            let all =
                ports.inputs.iter().chain(&ports.targets).zip(batch.inputs.iter().chain(&batch.targets));
            // The device gathers rows, and does not count labels.
            let all_count_alike =
                is_alone && batch.goals.iter().all(|goal| !ports.criterion.counts_labels(goal.form));
            let is_plain =
                all.clone().all(|(port, _)| port.batched) && (ports.scales.is_none() || all_count_alike);
            if let Some(player) =
                executable.player_mut().filter(|_| is_plain && key.graph.fixed_batch.is_none())
            {
                let tables = Vec::from_iter(all.map(|(port, array)| (port.slot, port.len(), array.values())));
                data.holder =
                    player.hold(&tables, limit.unwrap_or(player.bytes() + DATA_ROOM))?.then(|| key.clone());
            }
        }
        self.data = Some(data);
        Ok(())
    }

    /// Loads the data again, for a program that has been compiled anew.
    pub(super) fn reload_data(&mut self) -> Result<()> {
        self.data.take().map_or(Ok(()), |data| self.load_named_data(&data.inputs, &data.targets))
    }

    /// Queues a step on the rows of the loaded data that have these numbers.
    pub fn step_on(&mut self, rows: &[usize]) -> Result<()> {
        self.queue_selection(rows.len(), |_| ChosenRows::Listed(rows), Stage::Update)
    }

    /// Likewise [accumulates](Self::accumulate) their gradients.
    pub fn accumulate_on(&mut self, rows: &[usize]) -> Result<()> {
        self.queue_selection(rows.len(), |_| ChosenRows::Listed(rows), Stage::NextBatch)
    }

    /// Queues a step on `count` rows of the loaded data, drawn at random with replacement. The same `seed` draws the same
    /// rows on any device, so give each step its own. Where the device holds the data, it also draws them.
    pub fn step_on_sample(&mut self, count: usize, seed: u64) -> Result<()> {
        self.queue_selection(count, |rows| ChosenRows::drawn(seed, count, rows), Stage::Update)
    }

    fn queue_selection<'a>(
        &mut self,
        count: usize,
        among: impl Fn(usize) -> ChosenRows<'a>,
        ending: Stage,
    ) -> Result<()> {
        let data = self.data.clone().ok_or_else(|| Error::Options("no data has been loaded".to_owned()))?;
        let chosen = among(data.rows);
        let is_valid = count > 0
            && !matches!(chosen, ChosenRows::Listed(rows) if rows.iter().any(|&row| row >= data.rows));
        if let Some(holder) = data.holder.as_ref().filter(|_| is_valid)
            && self.variants.switch_to(holder)?
            && self.variants.current().executable.player().is_some_and(|player| player.holds_tables())
        {
            return self.queue(StepRows::Device(chosen, count), ending);
        }
        let rows = chosen.rows();
        self.queue_batch(
            &self.model.select_rows(&data.inputs, &rows)?,
            &data.targets.select_rows(&rows, |_| true)?,
            ending,
        )
    }

    fn queue_batch(&mut self, inputs: &Arrays, targets: &Arrays, ending: Stage) -> Result<()> {
        let batch = self.variants.batch(inputs, targets)?;
        // In a team another share may ignore labels where this one ignores none, which changes what its mean divides by.
        let key = if self.membership.is_some() { Key::of(&batch).ignoring_labels() } else { Key::of(&batch) };
        self.variants.select(key, &batch.inputs, batch.rows)?;
        self.queue(StepRows::Host(&batch), ending)
    }

    /// Queues the gradients of some rows on the present variant, and then the update or the turn to the next batch.
    fn queue(&mut self, source: StepRows, ending: Stage) -> Result<()> {
        if self.training().accumulate {
            self.require_summable(source)?;
        } else if ending == Stage::NextBatch {
            return Err(Error::Options(
                "to add gradients up over several batches, make the trainer with the setting accumulate"
                    .to_owned(),
            ));
        }
        let Variant { key, code, executable, .. } = self.variants.current_mut();
        let ports = &code.system.ports;
        let mut job = match source {
            StepRows::Host(batch) => Job::of_batch(Stages::SUMMED_STEP, ports, batch),
            StepRows::Device(chosen, count) => {
                Job { chosen: Some(chosen), ..Job::new(Stages::SUMMED_STEP, count) }
                    .setting(ports.scales.map(Location::start), vec![1.0; ports.forms.len()])
                    .numbering_rows(ports)
            }
            StepRows::None => Job::new(Stages::SUMMED_STEP, 0),
        };
        let rows = job.rows.here;
        let capacity = executable.capacity();
        code.system.require_statistics(rows, capacity)?;
        match &code.totals {
            Some(totals) => job.first_rows.push((totals.first_row, 0)),
            None if rows > capacity => {
                return Err(Error::Options(format!(
                    "the step has {rows} rows, but the trainer was made for a batch of {capacity}"
                )));
            }
            None => {}
        }
        if let Some(membership) = &mut self.membership {
            let batch = if let StepRows::Host(batch) = source { Some(batch) } else { None };
            return membership.step(key, code, executable, job, batch);
        }
        blocking(runner::queue(executable, &Job { ending: Some(Stage::NextBatch.to(ending)), ..job }))?;
        self.waiting = (ending == Stage::NextBatch).then(|| code.outline(key));
        executable.submit()
    }

    /// Fails where the sum of this batch's gradients and the others' would not be the gradient of one large batch.
    fn require_summable(&self, source: StepRows) -> Result<()> {
        let Variant { key, code, .. } = self.variants.current();
        let ports = &code.system.ports;
        let scales = if let StepRows::Host(batch) = source { ports.scales_for(batch) } else { Vec::new() };
        let cause = if self.waiting.as_ref().is_some_and(|waiting| *waiting != code.outline(key)) {
            "they have targets for different outputs, or for several outputs at different lengths"
        } else if code.system.has_several_means() && scales.iter().any(|&scale| scale != 1.0) {
            "the loss has several terms, and labels are ignored or weighted"
        } else if scales.contains(&0.0)
            && ports.criterion.smoothing > 0.0
            && ports.criterion.weights.contains(&0.0)
        {
            "labels are smoothed, and all of this batch's have the weight 0"
        } else {
            return Ok(());
        };
        Err(Error::Data(format!(
            "the batches' gradients cannot be added up, since {cause}; take one larger batch"
        )))
    }
}
