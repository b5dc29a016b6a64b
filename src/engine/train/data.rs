//! A data set that a trainer keeps, so that a step needs only the numbers of its rows.

use super::Trainer;
use crate::backend::executable::Executable;
use crate::backend::selection::ChosenRows;
use crate::base::{Array, Arrays, Error, Result};
use crate::engine::variants::{Key, Variant};
use crate::program::Location;

/// With no memory limit, a data set of up to this many bytes stays on the device.
const DATA_ROOM: usize = 1 << 30;

#[derive(Clone)]
pub(super) struct Loaded {
    inputs: Arrays,
    targets: Arrays,
    rows: usize,
    /// The variant that was given a copy on the device.
    holder: Option<Key>,
}

impl Trainer {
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
            let (batch, limit) = (self.variants.batch(inputs, targets)?, self.variants.options.memory_limit);
            let is_alone = self.membership.is_none();
            let Variant { key, code, executable, .. } =
                self.select(Key::of(&batch), &batch.inputs, batch.rows)?;
            let ports = &code.system.ports;
            let all =
                ports.inputs.iter().chain(&ports.targets).zip(batch.inputs.iter().chain(&batch.targets));
            // The device gathers rows, and does not count labels.
            let all_count_alike =
                is_alone && batch.goals.iter().all(|goal| !ports.criterion.counts_labels(goal.form));
            let is_plain =
                all.clone().all(|(port, _)| port.batched) && (ports.scales.is_none() || all_count_alike);
            if let (Executable::Gpu(player), true) = (executable, is_plain && key.graph.fixed_batch.is_none())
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
        self.step_on_selection(rows.len(), |_| ChosenRows::Listed(rows))
    }

    /// Queues a step on `count` rows of the loaded data, drawn at random with replacement. The same `seed` draws the same
    /// rows on any device, so give each step its own. Where the device holds the data, it also draws them.
    pub fn step_on_sample(&mut self, count: usize, seed: u64) -> Result<()> {
        self.step_on_selection(count, |rows| ChosenRows::drawn(seed, count, rows))
    }

    fn step_on_selection<'a>(&mut self, count: usize, among: impl Fn(usize) -> ChosenRows<'a>) -> Result<()> {
        let data = self.data.clone().ok_or_else(|| Error::Options("no data has been loaded".to_owned()))?;
        let selection = among(data.rows);
        let is_valid = count > 0
            && !matches!(selection, ChosenRows::Listed(rows) if rows.iter().any(|&row| row >= data.rows));
        let found = data
            .holder
            .as_ref()
            .filter(|_| is_valid)
            .map_or(Ok(false), |key| self.variants.switch_to(key))?;
        if !found
            || !matches!(&self.variants.current().executable, Executable::Gpu(player) if player.holds_tables())
        {
            let rows = &selection.rows();
            return self.step_named(
                &self.model.select_rows(&data.inputs, rows)?,
                &data.targets.select_rows(rows, |_| true)?,
            );
        }
        self.step_in_pieces(count, None, |executable, code, piece| {
            let ports = &code.system.ports;
            executable.write_all(ports.place(piece))?;
            if let Some(slot) = ports.scales {
                executable.write(Location::start(slot), &vec![1.0; ports.forms.len()])?;
            }
            match executable {
                Executable::Gpu(player) => player.gather(selection.part(piece.first, piece.rows.here)),
                Executable::Cpu(_) => unreachable!("only a GPU holds data"),
            }
        })
    }
}
