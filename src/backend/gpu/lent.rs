//! Records a plan into an app's encoder, with copies from and to the app's buffers.

use std::ops::Range;

use wgpu::{BufferSlice, BufferUsages as Usage, CommandEncoder};

use super::Player;
use crate::base::{Error, Result};
use crate::program::Location;

/// What an app has recorded since it last gave an input.
#[derive(Clone, Copy, Default)]
pub(crate) struct Recorded {
    /// The input's rows, as the graph counts them.
    pub rows: Option<usize>,
    /// A bit for each further input that is still to be given.
    pub missing_inputs: u64,
    pub target: bool,
    /// The results that exist.
    pub output: bool,
    pub gradients: bool,
    /// Whether the next phase can go on from the last: from the forward pass, and from the gradients.
    pub fresh_activations: bool,
    pub fresh_gradients: bool,
}

impl Recorded {
    /// For when weights or data change.
    pub fn outdate(&mut self) {
        (self.fresh_activations, self.fresh_gradients) = (false, false);
    }
}

/// Elements of a slot, and their offset within a result.
#[derive(Clone, Copy)]
pub(crate) struct Stretch {
    pub from: Location,
    pub to: usize,
    pub len: usize,
}

/// Checks that `len` elements can be copied from or to an app's range.
pub(super) fn require_fit(range: &BufferSlice, what: &str, len: usize, usage: Usage) -> Result<()> {
    let (offset, needed, found) = (range.offset(), 4 * len as u64, range.size());
    if !range.buffer().usage().contains(usage) {
        let needed = if usage == Usage::COPY_SRC { "COPY_SRC" } else { "COPY_DST" };
        Err(Error::BufferUsage { what: what.to_owned(), needed })
    } else if offset % wgpu::COPY_BUFFER_ALIGNMENT != 0 {
        Err(Error::BufferAlignment { what: what.to_owned(), offset })
    } else if found < needed {
        Err(Error::BufferSize { what: what.to_owned(), needed, found })
    } else {
        Ok(())
    }
}

impl Player {
    /// Sets the shaders' row counts. They are copied from a table of numbers, since a write to the
    /// queue would overtake the steps recorded before.
    pub fn record_rows(&mut self, encoder: &mut CommandEncoder, rows: usize) -> Result<()> {
        let numbers = match self.numbers.take() {
            Some(numbers) => numbers,
            None => {
                let all: Vec<u32> = (0..=self.plan.target.capacity as u32).collect();
                // `create_buffer_init` would panic on a device that is lost or full.
                self.gpu.guarded(|| {
                    let usage = Usage::COPY_SRC | Usage::COPY_DST;
                    let numbers = self.gpu.buffer("nilgrad row counts", 4 * all.len(), usage);
                    self.gpu.queue.write_buffer(&numbers, 0, bytemuck::cast_slice(&all));
                    numbers
                })?
            }
        };
        for word in 0..4 {
            encoder.copy_buffer_to_buffer(&numbers, 4 * rows as u64, &self.run, 4 * word, 4);
        }
        self.numbers = Some(numbers);
        Ok(())
    }

    /// Replaces the count of rows. The one from [`Player::record_rows`] stays as its upper bound.
    pub fn record_valid_rows(&self, encoder: &mut CommandEncoder, count: BufferSlice) -> Result<()> {
        require_fit(&count, "the count of rows", 1, Usage::COPY_SRC)?;
        (0..2).for_each(|word| {
            encoder.copy_buffer_to_buffer(count.buffer(), count.offset(), &self.run, 4 * word, 4)
        });
        Ok(())
    }

    pub fn record_copy_in(
        &self,
        encoder: &mut CommandEncoder,
        from: BufferSlice,
        what: &str,
        to: Location,
        len: usize,
    ) -> Result<()> {
        require_fit(&from, what, len, Usage::COPY_SRC)?;
        encoder.copy_buffer_to_buffer(
            from.buffer(),
            from.offset(),
            &self.buffers[to.slot],
            4 * to.offset as u64,
            4 * len as u64,
        );
        Ok(())
    }

    pub fn record_copy_out(
        &self,
        encoder: &mut CommandEncoder,
        stretches: &[Stretch],
        what: &str,
        into: BufferSlice,
    ) -> Result<()> {
        let len = stretches.iter().map(|stretch| stretch.to + stretch.len).max().unwrap_or(0);
        require_fit(&into, what, len, Usage::COPY_DST)?;
        for &Stretch { from, to, len } in stretches {
            let (source, offset) = (&self.buffers[from.slot], into.offset() + 4 * to as u64);
            encoder.copy_buffer_to_buffer(
                source,
                4 * from.offset as u64,
                into.buffer(),
                offset,
                4 * len as u64,
            );
        }
        Ok(())
    }

    pub fn record(&self, encoder: &mut CommandEncoder, phases: Range<usize>, rows: usize) {
        let descriptor = wgpu::ComputePassDescriptor { label: Some("nilgrad"), timestamp_writes: None };
        let mut pass = encoder.begin_compute_pass(&descriptor);
        self.plan
            .cycle
            .order(phases)
            .for_each(|phase| self.dispatch(&mut pass, phase, 0..self.plan.phases[phase].len(), rows));
    }
}
