//! Writes a plan's dispatches into an encoder, which is the player's own or an app's.

use super::Player;
use super::pipelines::launch;
use crate::base::{Error, Result};

/// The bytes before the workgroups in the `Counts` of `counts.wgsl`.
pub(super) const HEAD: u64 = 8;

/// A dispatch, by its phase and its number in that.
pub(super) type DispatchId = (usize, usize);

#[derive(Clone, Copy)]
pub(super) enum Workgroups<'a> {
    ForRows,
    /// A part of one dispatch.
    Exactly(usize),
    /// As many as these `Counts` say, where that depends on the rows.
    Counted(&'a wgpu::Buffer),
}

/// Two queries of a set: for the start of some work, and for its end.
#[derive(Clone, Copy)]
pub(crate) struct Timestamps<'a>(&'a wgpu::QuerySet, [Option<u32>; 2]);

impl<'a> Timestamps<'a> {
    pub fn new(set: &'a wgpu::QuerySet, queries: [u32; 2]) -> Result<Self> {
        if !matches!(set.ty(), wgpu::QueryType::Timestamp) {
            return Err(Error::Options("the query set is not one of timestamps".to_owned()));
        }
        if queries[0] == queries[1] || queries.iter().any(|&query| query >= set.count()) {
            return Err(Error::Options(format!(
                "{queries:?} are not two of the set's {} queries",
                set.count()
            )));
        }
        Ok(Self(set, queries.map(Some)))
    }

    /// Those that a piece of the work writes.
    pub(super) fn of_piece(self, is_first: bool, is_last: bool) -> Self {
        let Self(set, [start, end]) = self;
        Self(set, [start.filter(|_| is_first), end.filter(|_| is_last)])
    }

    fn writes(self) -> Option<wgpu::ComputePassTimestampWrites<'a>> {
        let Self(query_set, [start, end]) = self;
        start.or(end).map(|_| wgpu::ComputePassTimestampWrites {
            query_set,
            beginning_of_pass_write_index: start,
            end_of_pass_write_index: end,
        })
    }
}

impl Player {
    /// Records the steps in one pass, unless copies to the mirror come between them.
    pub(super) fn encode(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        steps: &[DispatchId],
        rows: usize,
        workgroups: Workgroups,
        timestamps: Option<Timestamps>,
    ) {
        let mirrored = |&(phase, number): &DispatchId| &self.plan.phases[phase][number].mirrored;
        let mut passes = Vec::from_iter(steps.chunk_by(|_, next| mirrored(next).is_empty()));
        // With no steps there are still timestamps to write.
        passes.resize(passes.len().max(1), &[]);
        for (number, steps) in passes.iter().enumerate() {
            for tensor in steps.iter().flat_map(mirrored) {
                let mirror = self.mirror.as_ref().expect("a plan that needs a mirror has one");
                mirror.fill(encoder, &self.buffers[tensor.from.slot], tensor, rows);
            }
            let own = timestamps.map(|queries| queries.of_piece(number == 0, number + 1 == passes.len()));
            let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor {
                label: Some("nilgrad"),
                timestamp_writes: own.and_then(Timestamps::writes),
            });
            steps.iter().for_each(|&step| self.dispatch(&mut pass, step, rows, workgroups));
        }
    }

    /// See [`Gpu::rehearse`](super::Gpu::rehearse).
    pub(super) fn rehearse(&self) -> Result<()> {
        let mut encoder = self.gpu.encoder();
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for (phase, dispatches) in self.plan.phases.iter().enumerate() {
            (0..dispatches.len())
                .for_each(|number| self.dispatch(&mut pass, (phase, number), 0, Workgroups::Exactly(0)));
        }
        drop(pass);
        self.gpu.rehearse(encoder)?;
        self.gpu.counter().map(drop)
    }

    fn dispatch(
        &self,
        pass: &mut wgpu::ComputePass,
        (phase, number): DispatchId,
        rows: usize,
        workgroups: Workgroups,
    ) {
        let dispatch = &self.plan.phases[phase][number];
        let (pipeline, bindings) = (&self.pipelines[dispatch.module], &self.bind_groups[phase][number]);
        match workgroups {
            Workgroups::Counted(counts) if dispatch.workgroup_terms().any(|[_, _, share]| share > 0) => {
                let before: usize = self.plan.phases[..phase].iter().map(Vec::len).sum();
                pass.set_pipeline(pipeline);
                pass.set_bind_group(0, bindings, &[]);
                pass.dispatch_workgroups_indirect(counts, HEAD + 12 * (before + number) as u64);
            }
            Workgroups::Exactly(count) => launch(pass, pipeline, bindings, count),
            _ => launch(pass, pipeline, bindings, dispatch.workgroups(rows)),
        }
    }
}
