//! Records a plan's work into an app's encoder: in pieces where the batch is too large, and for a count of rows that
//! only the device may know.
//!
//! Counts are copied from a table of numbers, since a write to the queue would overtake the steps recorded before.

use std::collections::HashMap;
use std::ops::Range;

use wgpu::{Buffer, BufferSlice, BufferUsages as Usage, CommandEncoder};

use super::encode::{HEAD, Timestamps, Workgroups};
use super::lent::require_fit;
use super::pipelines::{bind_group, compile_plain, counts_source, launch};
use super::windows::{PortShape, PortWindow};
use super::{Gpu, Player, RowView};
use crate::base::{Error, Result};
use crate::program::{Location, SlotId};

/// What recording needs on the device. It is made with the first batch.
pub(super) struct Frame {
    /// The numbers from 0 to `most_rows`, and then each piece's first row as an `f32`.
    numbers: Buffer,
    most_rows: usize,
    /// Where those are more than fit at once: for each slot with rows, its length for one, and room for all.
    whole: HashMap<SlotId, (usize, Buffer)>,
    /// The shader's `Piece`, `terms` and `Counts`.
    counting: [Buffer; 3],
    counter: (wgpu::ComputePipeline, wgpu::BindGroup),
    /// For views: each port's parts, and the graph's rows as their kernels read them.
    windows: HashMap<SlotId, Vec<PortWindow>>,
    viewed_rows: Buffer,
}

/// The work of one call.
pub(crate) struct FrameWork<'a> {
    /// The phases for each piece, and those after the last.
    pub each: Range<usize>,
    pub last: Range<usize>,
    /// The slots that `each` takes rows from, and those in which it leaves rows.
    pub given: Vec<SlotId>,
    pub results: Vec<SlotId>,
    /// The places that are to hold the number of a piece's first row.
    pub first_rows: Vec<Location>,
    pub timestamps: Option<Timestamps<'a>>,
}

impl Gpu {
    /// The kernel of `counts.wgsl`, ready to run.
    pub(super) fn counter(&self) -> Result<&wgpu::ComputePipeline> {
        if let Some(known) = self.counter.get() {
            return Ok(known);
        }
        let mut encoder = self.encoder();
        let pipeline = self.guarded(|| {
            let pipeline = compile_plain(self, "nilgrad counts", &counts_source());
            let buffers = [Usage::UNIFORM, Usage::STORAGE, Usage::STORAGE]
                .map(|usage| self.buffer("nilgrad frame", 32, usage));
            let ranges = buffers.iter().map(|buffer| (buffer, 0..32));
            let bindings = bind_group(self, &pipeline.get_bind_group_layout(0), ranges, None);
            launch(&mut encoder.begin_compute_pass(&Default::default()), &pipeline, &bindings, 0);
            pipeline
        })?;
        self.rehearse(encoder)?;
        Ok(self.counter.get_or_init(|| pipeline))
    }
}

impl Frame {
    fn new(
        Player { gpu, plan, buffers, .. }: &Player,
        most_rows: usize,
        ports: &[PortShape],
    ) -> Result<Self> {
        let firsts = (0..most_rows).step_by(plan.target.capacity).map(|first| (first as f32).to_bits());
        let numbers = Vec::from_iter((0..=most_rows as u32).chain(firsts));
        let dispatches = plan.phases.iter().flatten();
        let count = dispatches.clone().count();
        let mut terms = vec![count as u32 + 1; count + 1];
        for (number, dispatch) in dispatches.enumerate() {
            terms.extend(dispatch.workgroup_terms().flatten().map(|word| word as u32));
            terms[number + 1] = terms.len() as u32;
        }
        let buffer =
            |bytes, usage| gpu.buffer("nilgrad frame", bytes, usage | Usage::COPY_SRC | Usage::COPY_DST);
        let (numbers, counting, whole) = gpu.guarded(|| {
            // `create_buffer_init` would panic on a device that is lost or full.
            let filled = |words: &[u32], usage| {
                let buffer = buffer(4 * words.len(), usage);
                gpu.queue.write_buffer(&buffer, 0, bytemuck::cast_slice(words));
                buffer
            };
            let counts = buffer(HEAD as usize + 12 * count.max(1), Usage::STORAGE | Usage::INDIRECT);
            let staged = ports.iter().filter(|port| port.batched && most_rows > plan.target.capacity);
            let whole = staged
                .map(|port| (port.slot, (port.len(), buffer(4 * port.len() * most_rows, Usage::STORAGE))));
            (
                filled(&numbers, Usage::empty()),
                [buffer(16, Usage::UNIFORM), filled(&terms, Usage::STORAGE), counts],
                HashMap::from_iter(whole),
            )
        })?;
        let pipeline = gpu.counter()?.clone();
        gpu.guarded(|| {
            let ranges = counting.iter().map(|buffer| (buffer, 0..buffer.size() as usize));
            let bindings = bind_group(gpu, &pipeline.get_bind_group_layout(0), ranges, None);
            let viewed_rows = buffer(16, Usage::UNIFORM);
            let windows = HashMap::from_iter(ports.iter().map(|&port| {
                let values = whole.get(&port.slot).map_or(&buffers[port.slot], |(_, whole)| whole);
                (port.slot, PortWindow::all(gpu, port, most_rows, values, &viewed_rows))
            }));
            Self { numbers, most_rows, whole, counting, counter: (pipeline, bindings), windows, viewed_rows }
        })
    }

    pub fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        self.whole.values().map(|(_, buffer)| buffer).chain(&self.counting).chain([&self.numbers])
    }

    /// Writes numbers into a buffer, from the word `first` on.
    fn record_numbers(&self, encoder: &mut CommandEncoder, numbers: &[usize], into: &Buffer, first: usize) {
        for (word, &number) in (first as u64..).zip(numbers) {
            encoder.copy_buffer_to_buffer(&self.numbers, 4 * number as u64, into, 4 * word, 4);
        }
    }
}

impl Player {
    /// Makes room for batches of up to `rows` in these ports. Returns the rows that there is room for, which the size of a
    /// buffer may limit.
    pub fn prepare_frames(&mut self, rows: usize, ports: &[PortShape]) -> Result<usize> {
        if self.frame.is_none() {
            let widest = ports.iter().filter(|port| port.batched).map(|port| port.len()).fold(2, usize::max);
            let fitting = (self.gpu.device.limits().max_buffer_size / 4) as usize / widest;
            self.frame = Some(Frame::new(self, rows.min(fitting).max(self.plan.target.capacity), ports)?);
        }
        Ok(self.most_rows())
    }

    pub fn has_frames(&self) -> bool {
        self.frame.is_some()
    }

    /// The buffer that has a slot's values for the whole batch.
    pub(super) fn whole(&self, slot: SlotId) -> &Buffer {
        let staged = self.frame.as_ref().and_then(|frame| frame.whole.get(&slot));
        staged.map_or(&self.buffers[slot], |(_, buffer)| buffer)
    }

    /// Fills a port from a view, or `writes` it there, for so many rows of the graph.
    pub(super) fn record_view(
        &self,
        encoder: &mut CommandEncoder,
        (view, what): (&RowView, &str),
        port: PortShape,
        graph_rows: usize,
        writes: bool,
    ) -> Result<()> {
        let frame = self.frame.as_ref().expect("the batch has been started");
        let rows = graph_rows * port.rows_each;
        let kernel = view.kernel(&self.gpu, what, [rows, port.width], writes)?;
        let windows = &frame.windows[&port.slot];
        if windows.is_empty() {
            return Err(Error::Limit(format!("the rows of {what} are too long for a view")));
        }
        frame.record_numbers(encoder, &[graph_rows], &frame.viewed_rows, 0);
        for window in windows.iter().filter(|window| window.first < rows) {
            let invocations =
                window.rows.min(rows - window.first) * port.width.div_ceil(view.layout.channels());
            window.launch(encoder, kernel, invocations);
        }
        Ok(())
    }

    /// The most rows of a batch.
    pub(super) fn most_rows(&self) -> usize {
        self.frame.as_ref().map_or(0, |frame| frame.most_rows)
    }

    /// Lets a count on the device limit the batch's rows.
    pub fn record_valid_rows(&mut self, encoder: &mut CommandEncoder, count: BufferSlice) -> Result<()> {
        require_fit(&count, "the count of rows", 1, Usage::COPY_SRC)?;
        let frame = self.frame.as_ref().expect("the batch has been started");
        encoder.copy_buffer_to_buffer(count.buffer(), count.offset(), &frame.counting[0], 0, 4);
        self.recorded_for_app.is_counted = true;
        Ok(())
    }

    /// Records work on the batch that has been started.
    pub fn record(&self, encoder: &mut CommandEncoder, work: &FrameWork, rows: usize) {
        let frame = self.frame.as_ref().expect("the batch has been started");
        let capacity = self.plan.target.capacity;
        let count = rows.div_ceil(capacity);
        // With nothing to do for each piece, the last one stands for the batch.
        let start = if work.each.is_empty() { count - 1 } else { 0 };
        for number in start..count {
            let first = number * capacity;
            let is_last = number + 1 == count;
            let here = capacity.min(rows - first);
            self.record_counts(encoder, frame, [first, here, rows]);
            for location in &work.first_rows {
                frame.record_numbers(
                    encoder,
                    &[frame.most_rows + 1 + number],
                    &self.buffers[location.slot],
                    location.offset,
                );
            }
            let staged = |slot: &SlotId| {
                let (len, whole) = frame.whole.get(slot).filter(|_| !work.each.is_empty())?;
                Some((&self.buffers[*slot], whole, (4 * len * first) as u64, (4 * len * here) as u64))
            };
            for (piece_buffer, whole, offset, bytes) in work.given.iter().filter_map(staged) {
                encoder.copy_buffer_to_buffer(whole, offset, piece_buffer, 0, bytes);
            }
            let phases = self
                .plan
                .cycles
                .order(work.each.clone(), usize::MAX)
                .into_iter()
                .chain(work.last.clone().filter(|_| is_last));
            let steps = phases
                .flat_map(|phase| (0..self.plan.phases[phase].len()).map(move |number| (phase, number)));
            let workgroups = match self.recorded_for_app.is_counted {
                true => Workgroups::Counted(&frame.counting[2]),
                false => Workgroups::ForRows,
            };
            let timestamps = work.timestamps.map(|queries| queries.of_piece(number == start, is_last));
            self.encode(encoder, &Vec::from_iter(steps), here, workgroups, timestamps);
            for (piece_buffer, whole, offset, bytes) in work.results.iter().filter_map(staged) {
                encoder.copy_buffer_to_buffer(piece_buffer, 0, whole, offset, bytes);
            }
        }
    }

    /// Sets the shaders' `Run` for a piece.
    fn record_counts(
        &self,
        encoder: &mut CommandEncoder,
        frame: &Frame,
        piece @ [_, here, rows]: [usize; 3],
    ) {
        frame.record_numbers(encoder, &[here, rows, here, rows], &self.run, 0);
        if self.recorded_for_app.is_counted {
            let [settings, _, counts] = &frame.counting;
            let (pipeline, bindings) = &frame.counter;
            frame.record_numbers(encoder, &piece, settings, 1);
            let dispatches = self.plan.phases.iter().map(Vec::len).sum::<usize>();
            launch(
                &mut encoder.begin_compute_pass(&Default::default()),
                pipeline,
                bindings,
                dispatches / 64 + 1,
            );
            encoder.copy_buffer_to_buffer(counts, 0, &self.run, 0, HEAD);
        }
    }
}
