//! A trainer's program: the step, the update, and inference with its loss.

use std::collections::BTreeSet;
use std::ops::Range;

use wildmatch::WildMatch;

use super::Training;
use super::buckets::{self, Bucket};
use super::running::Observed;
use super::scoring::Scoring;
use super::sparse::{self, Touched};
use super::update::{Counter, Findings, Update};
use crate::backend::executable::Executable;
use crate::base::text::quoted;
use crate::base::{Error, Result};
use crate::engine::predictor::Inference;
use crate::engine::variants::{Key, Variants};
use crate::graph::NodeId;
use crate::model::Model;
use crate::program::{Location, Program, Rows, View, Writer};
use crate::system::System;
use crate::system::labels::LabelCount;
use crate::system::ports::{Piece, pieces};
use crate::system::totals::Totals;

/// A training program, and where its parts are.
pub(crate) struct TrainingProgram {
    pub(super) program: Program,
    pub system: System,
    /// Where a batch needs several pieces, or gradients are added up over several batches.
    pub totals: Option<Totals>,
    /// The tables that have no gradient in a bank.
    pub touched: Vec<NodeId>,
    /// In a team: all that is summed, and the places among that of batch norm's statistics.
    pub(super) buckets: Vec<Bucket>,
    pub(super) observed: Vec<(Location, usize)>,
    /// The phases for each piece, and for the end of a batch.
    pub piece: Range<usize>,
    pub finish: Range<usize>,
    pub(super) update: Update,
    pub inference: Inference,
    pub(super) scoring: Scoring,
    pub label_count: Option<LabelCount>,
}

/// What training keeps for each trained parameter.
#[derive(Clone, Copy)]
pub(super) enum State {
    /// With batch norm's statistics, as the average is too.
    Weights,
    /// The optimizer's running average of this number.
    Moment(usize),
    Average,
}

impl TrainingProgram {
    /// What compiles each of a trainer's variants.
    pub(super) fn compiler(
        model: &Model,
        training: &Training,
        in_team: bool,
    ) -> impl FnOnce(&Variants<Self>, &Key) -> Result<(Self, Executable)> {
        move |variants, key| {
            let Variants { store, options, .. } = variants;
            let code = Self::new(model, variants, key, training, [false, in_team])?;
            if variants.first().is_some_and(|first| first.code.trained_names().ne(code.trained_names())) {
                return Err(Error::Model(
                    "which parameters get gradients depends on the lengths; choose those that always do"
                        .to_owned(),
                ));
            }
            let rows = key.graph.rows_for(options.batch);
            let constraints = options.constraints();
            let bind = |code: Self| {
                Executable::new(store, &code.program, rows, constraints).map(|bound| (code, bound))
            };
            let in_pieces = || Self::new(model, variants, key, training, [true, in_team]);
            let capacity = Executable::capacity_for(&store.device, &code.program, rows, constraints);
            let bound = match capacity {
                Ok(capacity) if capacity == rows => return bind(code),
                Ok(capacity) => {
                    code.system.require_statistics(rows, capacity).and_then(|()| bind(in_pieces()?))
                }
                Err(error) => Err(error),
            };
            match (bound, options.memory_limit) {
                (Err(Error::Limit(why)), Some(limit)) => {
                    let need = code.least_need(&in_pieces()?, variants, rows).filter(|&need| need > limit);
                    let exact = |need| format!("a step needs {need} bytes, but the memory limit is {limit}");
                    Err(Error::Limit(need.map_or(why, exact)))
                }
                (bound, _) => bound,
            }
        }
    }

    /// The least memory limit for a step of `rows` rows. Pieces need room for the sums of their gradients, so the
    /// whole batch at once can need less than one row does.
    fn least_need(
        &self,
        in_pieces: &Self,
        Variants { store, options, .. }: &Variants<Self>,
        rows: usize,
    ) -> Option<usize> {
        let need = |code: &Self, rows| {
            Executable::bytes_for(&store.device, &code.program, rows, options.constraints())
        };
        let can_be_cut = self.system.require_statistics(rows, 1).is_ok();
        need(self, rows).into_iter().chain(need(in_pieces, 1).filter(|_| can_be_cut)).min()
    }

    fn new(
        model: &Model,
        variants: &Variants<Self>,
        key: &Key,
        training: &Training,
        [in_pieces, in_team]: [bool; 2],
    ) -> Result<Self> {
        let (mut w, limit) = (Writer::new(), variants.store.device.binding_limit());
        let mut system = variants.options.system(&mut w, key, limit)?;
        if system.gradients.is_empty() {
            return Err(Error::Options(
                "there is nothing to train: no chosen parameter gets a gradient".to_owned(),
            ));
        }
        let names = Vec::from_iter(system.trained.iter().map(|(node, _)| &*system.graph.nodes[*node].name));
        for group in &training.groups {
            if !names.iter().any(|name| WildMatch::new(&group.pattern).matches(name)) {
                return Err(Error::Options(format!(
                    "no trained parameter matches the group \"{}\"; they are {}",
                    group.pattern,
                    quoted(names)
                )));
            }
        }
        if training.accumulate {
            system.require_one_kind_of_loss()?;
        }
        let forward = system.step(&mut w);
        let (is_summed, span) = (in_pieces || training.accumulate, variants.store.device.span());
        let mut buckets = if in_team { team_buckets(&system, training)? } else { Vec::new() };
        // Otherwise a later phase still changes the gradients, or the sweeps repeat.
        if in_team && !is_summed && system.scale.is_none() && system.sweeps.repeats.is_none() {
            system.cuts = buckets::cut_sweeps(&mut w.program, &mut buckets);
        }
        let tables = if training.sparse { sparse::tables(&system.graph) } else { Vec::new() };
        // Sums, a team and the loss scale work on whole banks.
        let apart = if is_summed || in_team || system.scale.is_some() { &[] } else { &tables[..] };
        let rows = key.graph.rows_for(variants.options.batch);
        let for_norm = training.clip_norm.is_some();
        let touched = Vec::from_iter(
            apart.iter().filter_map(|&node| Touched::new(&mut w, &system, node, rows, for_norm)),
        );
        w.next_phase();
        let observed = Observed::keep(&mut w, &system, &forward);
        let totals = is_summed.then(|| Totals::write(&mut w, &system, span, training.accumulate));
        let (piece, statistics) = (0..w.program.phases.len(), observed.places(&w.program));
        buckets
            .last_mut()
            .into_iter()
            .for_each(|last| last.places.extend(statistics.iter().chain(&[(system.loss, 1)])));
        for (location, _) in buckets.iter_mut().flat_map(|bucket| &mut bucket.places) {
            location.slot = totals.as_ref().map_or(location.slot, |totals| totals.slot(location.slot));
        }
        // A phase between the two, which a recorder runs after each batch, gives the next one masks of its own.
        if let Some(noise) = system.ports.noise.filter(|_| training.accumulate) {
            w.next_phase();
            noise.advance(&mut w, &View::counting(&[], 1, 0));
        }
        let first_of_update = w.program.phases.len();
        let constrained = BTreeSet::from_iter(model.orthogonal_weights()?);
        let trained =
            system.wanted.iter().filter(|wanted| wanted.gradient.is_some()).map(|wanted| wanted.node);
        let orthogonal: Vec<NodeId> =
            trained.filter(|&node| constrained.contains(&system.graph.nodes[node].name)).collect();
        let findings =
            Findings { totals: totals.as_ref(), observed: &observed, tables: &tables, touched: &touched };
        let update = Update::write(&mut w, &system, training, findings, &orthogonal, span);
        let finish = first_of_update..w.program.phases.len();
        let weights = system.weights.moved(&system.graph, update.averages.iter().copied());
        let (inference, scoring) = Scoring::write(&mut w, &system, weights, variants.options.normal_loss)?;
        let label_count = variants.will_record().then(|| LabelCount::write(&mut w, &system)).flatten();
        Ok(Self {
            program: w.program.pruned(&[]),
            system,
            totals,
            touched: touched.iter().map(|table| table.node).collect(),
            buckets,
            observed: statistics,
            piece,
            finish,
            update,
            inference,
            scoring,
            label_count,
        })
    }

    /// Runs the phases before `end` on each piece of a batch. Returns the rows of the last.
    pub(super) fn run_pieces(
        &self,
        executable: &mut Executable,
        rows: usize,
        end: usize,
        feed: impl Fn(&mut Executable, &Self, &Piece) -> Result<()>,
    ) -> Result<Rows> {
        let capacity = executable.capacity();
        self.system.require_statistics(rows, capacity)?;
        if rows > capacity && self.totals.is_none() {
            return Err(Error::Options(format!(
                "the step has {rows} rows, but the trainer was made for a batch of {capacity}"
            )));
        }
        let mut last = Rows::all(rows);
        for piece in pieces(rows, capacity) {
            feed(executable, self, &piece)?;
            self.totals
                .iter()
                .try_for_each(|totals| executable.write(totals.first_row, &[piece.first as f32]))?;
            executable.run(0..end, piece.rows)?;
            last = piece.rows;
        }
        Ok(last)
    }

    pub(super) fn trained_names(&self) -> impl Iterator<Item = &String> {
        self.system.trained.iter().map(|(node, _)| &self.system.graph.nodes[*node].name)
    }

    /// The node and the place of each tensor of one kind.
    pub(super) fn places(&self, state: State) -> Vec<(NodeId, Location)> {
        let (System { graph, weights, trained, .. }, Update { moments, averages, .. }) =
            (&self.system, &self.update);
        match state {
            State::Weights => {
                let nodes = trained.iter().map(|(node, _)| *node).chain(graph.statistics());
                nodes.filter_map(|node| Some((node, weights.locations[node]?))).collect()
            }
            State::Moment(order) => {
                trained.iter().map(|(node, own)| (*node, own.within(&moments[order]))).collect()
            }
            State::Average => averages.clone(),
        }
    }

    /// Where new values of a parameter go: among the weights, and into their average.
    pub fn writable(&self, node: NodeId) -> Result<Vec<Location>> {
        let places = self.places(State::Weights).into_iter().chain(self.places(State::Average));
        let own = Vec::from_iter(places.filter(|(own, _)| *own == node).map(|(_, location)| location));
        let frozen = || {
            Error::Options(format!(
                "\"{}\" is not trained, and so keeps its values",
                self.system.graph.nodes[node].name
            ))
        };
        if own.is_empty() { Err(frozen()) } else { Ok(own) }
    }

    /// The places and lengths of what the optimizer remembers, which is all 0 at first.
    pub fn memory(&self) -> Vec<(Location, usize)> {
        let slots = self
            .update
            .moments
            .iter()
            .flatten()
            .copied()
            .chain(self.totals.as_ref().and_then(|totals| totals.rows));
        let slots = slots.map(|slot| (Location::start(slot), self.program.slots[slot].len));
        slots.chain([(self.counter(Counter::Updates), 1)]).collect()
    }

    pub(super) fn counter(&self, which: Counter) -> Location {
        Location { slot: self.update.counters, offset: which as usize }
    }
}

fn team_buckets(system: &System, training: &Training) -> Result<Vec<Bucket>> {
    let graph = &system.graph;
    if graph.fixed_batch.is_some() || graph.outputs.iter().any(|output| !graph.nodes[output.node].batched) {
        return Err(Error::Model(
            "the model mixes the rows of a batch, so several processes cannot share one".to_owned(),
        ));
    }
    if training.accumulate {
        return Err(Error::Options("a team adds no gradients up over several batches".to_owned()));
    }
    system.require_one_kind_of_loss()?;
    Ok(buckets::of(system))
}
