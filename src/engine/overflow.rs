//! Finds where a NaN or an infinity first appears, by watching each instruction of the reference.

use crate::backend::reference::Interpreter;
use crate::base::Result;
use crate::base::wait::blocking;
use crate::engine::runner::{self, Job, Machine};
use crate::program::{Location, Program, Rows, Stages, TensorId};

struct Watcher {
    reference: Interpreter<f32>,
    capacity: usize,
    /// A mask shuts attention off by −∞, or by the least number. Without one, −∞ is a fault too.
    has_masks: bool,
    first: Option<TensorId>,
}

impl Machine for Watcher {
    type Number = f32;

    fn capacity(&self) -> usize {
        self.capacity
    }

    fn write(&mut self, location: Location, values: &[f32]) -> Result<()> {
        self.reference.write(location, values);
        Ok(())
    }

    async fn execute(&mut self, stages: Stages, rows: Rows) -> Result<()> {
        let is_bad = |&value: &f32| !(value.is_finite() || self.has_masks && value == f32::NEG_INFINITY);
        self.reference.run_watched(stages, rows, |reference, tensor| {
            if self.first.is_none_or(|first| tensor < first)
                && reference.tensor_mut(tensor, rows.here).iter().any(is_bad)
            {
                self.first = Some(tensor);
            }
        });
        Ok(())
    }

    async fn read(&mut self, places: &[(Location, usize)]) -> Result<Vec<Vec<f32>>> {
        Ok(self.reference.read_all(places))
    }
}

/// The first tensor of `program` that is not finite for some piece of a job.
pub(crate) fn first_non_finite(program: &Program, capacity: usize, job: &Job) -> Result<Option<TensorId>> {
    let has_masks =
        program.contents.iter().any(|(_, array)| array.values().iter().any(|&value| value <= f32::MIN));
    let mut watcher =
        Watcher { reference: Interpreter::new(program.clone(), capacity)?, capacity, has_masks, first: None };
    blocking(runner::queue(&mut watcher, job))?;
    Ok(watcher.first)
}
