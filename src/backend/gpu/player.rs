//! Plays a plan. Buffers, pipelines and bind groups are made once; a step only records dispatches.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use rayon::prelude::*;
use wgpu::BufferUsages as Usage;

use super::encode::{DispatchId, Timestamps, Workgroups};
use super::frame::Frame;
use super::mirror::Mirror;
use super::pipelines::{bind_group, layout};
use super::readback::Staging;
use super::resident::Resident;
use super::{DeferredWrites, Gpu, Recorded};
use crate::backend::plan::{Dispatch, MIRROR_WIDTH, Plan};
use crate::backend::selection::ChosenRows;
use crate::base::{Array, Error, Result};
use crate::program::{Location, Rows, SlotId};

/// Uniform bindings start at multiples of this on every device.
const UNIFORM_ALIGNMENT: usize = 256;
/// Windows resets a GPU that one submission keeps busy for two seconds. A slow GPU does this
/// many operations in a fraction of that.
pub(super) const SUBMISSION_COST: f64 = 2e10;
/// The bytes of the shaders' `Run`.
const RUN: usize = 32;
/// The host runs at most this many submissions ahead of the device, since each holds memory.
const IN_FLIGHT: usize = 8;

pub(crate) struct Player {
    pub gpu: Gpu,
    pub plan: Plan,
    pub buffers: Vec<wgpu::Buffer>,
    /// The shaders' `Run`.
    pub(super) run: wgpu::Buffer,
    offsets: wgpu::Buffer,
    pub(super) mirror: Option<Mirror>,
    pub(super) pipelines: Vec<wgpu::ComputePipeline>,
    pub(super) bind_groups: Vec<Vec<wgpu::BindGroup>>,
    /// For each module its layout, and for each dispatch its bytes of `offsets`.
    layouts: Vec<wgpu::BindGroupLayout>,
    table_ranges: Vec<Range<usize>>,
    /// What `run` holds, where that is known: the rows, and the first workgroup.
    in_run: Option<(Rows, usize)>,
    /// Work that is recorded and not yet submitted, and how much.
    recorded: Option<wgpu::CommandEncoder>,
    recorded_cost: f64,
    /// The latest submissions.
    in_flight: VecDeque<wgpu::SubmissionIndex>,
    staging: Staging,
    resident: Option<Resident>,
    /// Once an app has recorded.
    pub(super) frame: Option<Frame>,
    pub recorded_for_app: Recorded,
    pub(super) deferred: Arc<Mutex<DeferredWrites>>,
}

impl Player {
    /// The slots in `held` use those buffers, and keep what is in them.
    pub fn new(
        gpu: &Gpu,
        plan: Plan,
        contents: &[(Location, Array)],
        held: &HashMap<SlotId, wgpu::Buffer>,
        deferred: Arc<Mutex<DeferredWrites>>,
    ) -> Result<Self> {
        let mut table: Vec<u8> = Vec::new();
        let mut table_ranges = Vec::new();
        for dispatch in plan.phases.iter().flatten() {
            let start = table.len();
            table.extend_from_slice(bytemuck::cast_slice(&dispatch.offsets));
            table_ranges.push(start..table.len().next_multiple_of(16));
            table.resize(table.len().next_multiple_of(UNIFORM_ALIGNMENT), 0);
        }
        let (buffers, run, offsets, mirror) = gpu.guarded(|| {
            let storage = Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST;
            let buffer = |(slot, &len): (SlotId, &usize)| {
                held.get(&slot).cloned().unwrap_or_else(|| gpu.buffer("nilgrad tensors", 4 * len, storage))
            };
            let buffers: Vec<_> = plan.buffers.iter().enumerate().map(buffer).collect();
            let uniform = |bytes| gpu.buffer("nilgrad settings", bytes, Usage::UNIFORM | Usage::COPY_DST);
            let mirror =
                Some(plan.mirror_lines()).filter(|&lines| lines > 0).map(|lines| Mirror::new(gpu, lines));
            (buffers, uniform(RUN), uniform(table.len()), mirror)
        })?;

        let layouts =
            gpu.guarded(|| Vec::from_iter(plan.modules.iter().map(|module| layout(gpu, module))))?;
        // Error scopes belong to a thread, so each kernel has its own.
        let pipelines = plan.modules.par_iter().zip(&layouts).with_max_len(1);
        let pipelines = pipelines.map(|(module, layout)| gpu.pipelines.get(gpu, module, layout));
        let pipelines = pipelines.collect::<Result<_>>()?;
        gpu.compiled.as_ref().and_then(|compiled| compiled.save());

        gpu.guarded(|| gpu.queue.write_buffer(&offsets, 0, &table))?;
        let own_contents = contents.iter().filter(|(location, _)| !held.contains_key(&location.slot));
        gpu.upload(own_contents.map(|(at, values)| (&buffers[at.slot], at.offset, values.values())))?;
        let mut player = Self {
            gpu: gpu.clone(),
            plan,
            buffers,
            run,
            offsets,
            mirror,
            pipelines,
            bind_groups: Vec::new(),
            layouts,
            table_ranges,
            in_run: None,
            recorded: None,
            recorded_cost: 0.0,
            in_flight: VecDeque::new(),
            resident: None,
            frame: None,
            recorded_for_app: Recorded::default(),
            deferred,
            staging: Staging::default(),
        };
        player.bind_groups = player.bind()?;
        if gpu.lent {
            player.rehearse()?;
        }
        Ok(player)
    }

    /// A bind group for each dispatch of each phase.
    fn bind(&self) -> Result<Vec<Vec<wgpu::BindGroup>>> {
        let mut table_ranges = self.table_ranges.iter().cloned();
        let mut bind = |dispatch: &Dispatch| {
            let uniforms = [(&self.run, 0..RUN), (&self.offsets, table_ranges.next().unwrap_or_default())];
            let tensors = dispatch.bindings.iter().map(|binding| {
                (&self.buffers[binding.buffer], 4 * binding.range.start..4 * binding.range.end)
            });
            let mirror = self.mirror.as_ref().filter(|_| !dispatch.mirrored.is_empty());
            bind_group(&self.gpu, &self.layouts[dispatch.module], uniforms.into_iter().chain(tensors), mirror)
        };
        self.gpu
            .guarded(|| self.plan.phases.iter().map(|phase| phase.iter().map(&mut bind).collect()).collect())
    }

    /// Lets some slots lie in these buffers from now on. What has been recorded keeps the old ones.
    pub fn rebind(&mut self, buffers: Vec<(SlotId, wgpu::Buffer)>) -> Result<()> {
        if buffers.iter().all(|(slot, buffer)| self.buffers[*slot] == *buffer) {
            return Ok(());
        }
        buffers.into_iter().for_each(|(slot, buffer)| self.buffers[slot] = buffer);
        self.bind_groups = self.bind()?;
        Ok(())
    }

    /// The device memory held, without the buffer through which results are read.
    pub fn bytes(&self) -> usize {
        let buffers = self
            .buffers
            .iter()
            .chain([&self.run, &self.offsets])
            .chain(self.frame.iter().flat_map(Frame::buffers))
            .map(|buffer| buffer.size() as usize);
        let mirror = 4 * MIRROR_WIDTH * self.plan.mirror_lines();
        buffers.chain([mirror]).chain(self.resident.as_ref().map(|resident| resident.bytes)).sum()
    }

    /// `location` counts words.
    pub fn write(&mut self, location: Location, values: &[impl bytemuck::Pod]) -> Result<()> {
        self.recorded_for_app.outdate();
        self.settle()?;
        self.submit()?;
        self.gpu.upload([(&self.buffers[location.slot], location.offset, values)])
    }

    pub async fn read(&mut self, location: Location, len: usize) -> Result<Vec<f32>> {
        self.settle()?;
        self.recorded_cost = 0.0;
        let encoder = self.recorded.take().unwrap_or_else(|| self.gpu.encoder());
        self.staging.read(&self.gpu, encoder, &self.buffers[location.slot], location.offset, len).await
    }

    /// Queues some phases. They are submitted by the next read or write at the latest.
    pub fn run(&mut self, phases: Range<usize>, rows: Rows) -> Result<()> {
        self.recorded_for_app = Recorded::default();
        self.settle()?;
        // An app's commands change the row count too, whenever it submits them.
        if self.frame.is_some() {
            self.in_run = None;
        }
        self.set_run(rows, 0)?;
        for phase in self.plan.cycles.order(phases, rows.labels) {
            let mut first = 0;
            while first < self.plan.phases[phase].len() {
                first += match self.fitting(phase, first) {
                    (0, _) => self.queue_alone(phase, first, rows, None).map(|()| 1)?,
                    (count, cost) => {
                        let steps = Vec::from_iter((first..first + count).map(|number| (phase, number)));
                        self.queue(&steps, rows.here, Workgroups::ForRows, None);
                        self.spend(cost).map(|()| count)?
                    }
                };
            }
        }
        Ok(())
    }

    /// How many of a phase's dispatches from `first` on go whole into the present submission, and their cost.
    fn fitting(&self, phase: usize, first: usize) -> (usize, f64) {
        let mut count = 0;
        let mut total = 0.0;
        for cost in self.plan.phases[phase][first..].iter().map(Dispatch::cost) {
            if cost > self.gpu.longest_dispatch || self.recorded_cost + total >= SUBMISSION_COST {
                break;
            }
            count += 1;
            total += cost;
        }
        (count, total)
    }

    /// Queues a dispatch in a pass of its own. A long one runs in parts, each of which is a submission.
    pub(super) fn queue_alone(
        &mut self,
        phase: usize,
        number: usize,
        rows: Rows,
        timestamps: Option<Timestamps>,
    ) -> Result<()> {
        let dispatch = &self.plan.phases[phase][number];
        let cost = dispatch.cost();
        let parts = dispatch.parts(rows.here, self.plan.target.capacity, self.gpu.longest_dispatch);
        for (at, part) in parts.iter().enumerate() {
            self.set_run(rows, part.start)?;
            let stamps = timestamps.map(|queries| queries.of_piece(at == 0, at + 1 == parts.len()));
            self.queue(&[(phase, number)], rows.here, Workgroups::Exactly(part.len()), stamps);
        }
        self.set_run(rows, 0)?;
        self.spend(cost)
    }

    fn set_run(&mut self, rows: Rows, first_workgroup: usize) -> Result<()> {
        if self.in_run != Some((rows, first_workgroup)) {
            // A write to the queue overtakes commands that are not yet submitted.
            self.submit()?;
            let words = [rows.here, rows.batch, self.plan.target.capacity, rows.batch, first_workgroup];
            let words = words.map(|count| count as u32);
            self.gpu.guarded(|| self.gpu.queue.write_buffer(&self.run, 0, bytemuck::cast_slice(&words)))?;
            self.in_run = Some((rows, first_workgroup));
        }
        Ok(())
    }

    fn queue(
        &mut self,
        steps: &[DispatchId],
        rows: usize,
        workgroups: Workgroups,
        timestamps: Option<Timestamps>,
    ) {
        let mut encoder = self.recorded.take().unwrap_or_else(|| self.gpu.encoder());
        self.encode(&mut encoder, steps, rows, workgroups, timestamps);
        self.recorded = Some(encoder);
    }

    /// Counts work that has been recorded, and submits once there is enough.
    fn spend(&mut self, cost: f64) -> Result<()> {
        self.recorded_cost += cost;
        if self.recorded_cost >= SUBMISSION_COST { self.submit() } else { Ok(()) }
    }

    pub fn submit(&mut self) -> Result<()> {
        self.recorded_cost = 0.0;
        let Some(encoder) = self.recorded.take() else { return Ok(()) };
        self.in_flight.push_back(self.gpu.submit(encoder, None)?.0);
        let oldest = if self.in_flight.len() > IN_FLIGHT { self.in_flight.pop_front() } else { None };
        oldest.map_or(Ok(()), |submission| self.gpu.wait(submission))
    }

    /// Keeps tables on the device for [`Player::gather`], if they fit, and says whether they did.
    /// Each is the slot that its rows go to, the length of a row, and all the rows.
    pub fn hold(&mut self, tables: &[(SlotId, usize, &[f32])], room: usize) -> Result<bool> {
        self.resident = None;
        if self.bytes() + tables.iter().map(|table| size_of_val(table.2)).sum::<usize>() > room {
            return Ok(false);
        }
        let tables: Vec<_> =
            tables.iter().map(|&(slot, len, values)| (&self.buffers[slot], len, values)).collect();
        match Resident::new(&self.gpu, self.plan.target.capacity, &tables) {
            Err(Error::OutOfMemory(_)) => {}
            made => self.resident = Some(made?),
        }
        Ok(self.resident.is_some())
    }

    pub fn holds_tables(&self) -> bool {
        self.resident.is_some()
    }

    /// Fills the held tables' slots with these rows.
    pub fn gather(&mut self, rows: ChosenRows) -> Result<()> {
        self.submit()?;
        self.recorded =
            self.resident.as_ref().map(|resident| resident.gather(&self.gpu, rows)).transpose()?;
        Ok(())
    }
}
