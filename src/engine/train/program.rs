//! A trainer's program: the step, the update, and inference with its loss.

use std::collections::BTreeSet;

use wildmatch::WildMatch;

use super::scoring::Scoring;
use crate::backend::device::span_within;
use crate::backend::executable::Executable;
use crate::backend::sizing::{Constraints, Fitted, Misfit};
use crate::base::text::quoted;
use crate::base::{Error, Result};
use crate::engine::inference::Inference;
use crate::engine::key::Key;
use crate::engine::options::Options;
use crate::engine::variants::{Compile, Variants};
use crate::graph::NodeId;
use crate::model::Model;
use crate::optimizer::buckets::{self, Bucket};
use crate::optimizer::decision::Counter;
use crate::optimizer::running::Observed;
use crate::optimizer::settings::Training;
use crate::optimizer::sparse::{self, Touched};
use crate::optimizer::update::{Findings, Update};
use crate::program::banks::Placement;
use crate::program::{Location, Program, Stage, View, Writer};
use crate::system::System;
use crate::system::labels::LabelCount;
use crate::system::totals::Totals;

pub(crate) struct TrainingProgram {
    pub program: Program,
    pub system: System,
    pub(super) arrangement: Arrangement,
    pub totals: Option<Totals>,
    /// The tables that have no gradient in a bank.
    pub touched: Vec<NodeId>,
    /// In a team: all that is summed, and the places among that of batch norm's statistics.
    pub(super) buckets: Vec<Bucket>,
    pub(super) observed: Vec<(Location, usize)>,
    pub(super) update: Update,
    /// There is none beside a head in blocks, whose logits it would hold whole.
    pub inference: Option<Inference>,
    pub(super) scoring: Scoring,
    pub label_count: Option<LabelCount>,
}

#[derive(Clone)]
pub(crate) struct TrainerSetup {
    pub training: Training,
    pub in_team: bool,
}

/// How the features of training go together in one program.
pub(super) struct Arrangement {
    /// Whether the gradients are added up on the device, over a batch's pieces or over several batches.
    is_summed: bool,
    /// Whether the sparse update visits only the entries that a batch has touched.
    follows_touches: bool,
    /// Whether a team sums the first gradients while the later sweeps run.
    pub overlaps: bool,
    /// Each of those two that is wanted and cannot be had, with the cause.
    pub fallbacks: Vec<String>,
}

impl Arrangement {
    fn new(system: &System, TrainerSetup { training, in_team }: &TrainerSetup, in_pieces: bool) -> Self {
        let is_sparse = training.sparse && !sparse::tables(&system.graph).is_empty();
        // Each of these changes whole banks of gradients after the sweeps.
        let later_change = (training.accumulate.then_some("gradients are added up over several batches"))
            .or(in_pieces.then_some("the batch runs in pieces"))
            .or(system.scale.map(|_| "mixed precision scales the gradients"));
        let against_touches = later_change.or(in_team.then_some("a team sums whole gradients"));
        let against_overlap = later_change.or(system.sweeps.repeats.map(|_| "the series repeats one sweep"));
        let fallbacks = [
            (is_sparse, against_touches, "the sparse update passes over whole tables"),
            (*in_team, against_overlap, "the sums across the processes wait for the last sweep"),
        ];
        let fallbacks = fallbacks.into_iter().filter(|&(is_wanted, ..)| is_wanted);
        Self {
            is_summed: in_pieces || training.accumulate,
            follows_touches: training.sparse && against_touches.is_none(),
            overlaps: *in_team && against_overlap.is_none(),
            fallbacks: fallbacks
                .filter_map(|(_, cause, what)| Some(format!("{what}, since {}", cause?)))
                .collect(),
        }
    }
}

/// Each output that has a target, with the terms of a row where several means are added up.
pub(crate) type Outline = Vec<(usize, Option<usize>)>;

/// What training keeps for each trained parameter.
#[derive(Clone, Copy)]
pub(super) enum State {
    /// With batch norm's statistics, as the average is too.
    Weights,
    /// The optimizer's running average of this number.
    Moment(usize),
    Average,
}

impl Compile for TrainingProgram {
    type Setup = TrainerSetup;

    fn compile(variants: &Variants<Self>, options: &Options, key: &Key) -> Result<(Self, Executable)> {
        let Variants { store, setup, model, .. } = variants;
        let blueprint = Blueprint {
            model: model.as_ref().expect("a trainer has a model"),
            key,
            options,
            setup,
            held: &store.weights.placement(),
            binding_limit: store.device.binding_limit(),
            will_record: variants.will_record(),
            is_on_host: store.device.gpu.is_none(),
        };
        let (code, prepared) = Self::fitted(&blueprint, |program, rows, constraints| {
            Executable::prepare(store, program, rows, constraints)
        })?;
        if variants.first().is_some_and(|first| first.code.trained_names().ne(code.trained_names())) {
            return Err(Error::Model(
                "which parameters get gradients depends on the lengths; choose those that always do"
                    .to_owned(),
            ));
        }
        Executable::bind(store, &code.program, prepared).map(|executable| (code, executable))
    }
}

/// All that a trainer's program follows from.
pub(crate) struct Blueprint<'a> {
    pub model: &'a Model,
    pub key: &'a Key,
    pub options: &'a Options,
    pub setup: &'a TrainerSetup,
    pub held: &'a Placement,
    pub binding_limit: usize,
    pub will_record: bool,
    /// Whether it is for the CPU path.
    pub is_on_host: bool,
}

impl TrainingProgram {
    /// The program for whole batches or, if `fit` has no room for those, the one for pieces.
    pub fn fitted<T>(
        blueprint: &Blueprint,
        fit: impl Fn(&Program, usize, Constraints) -> Result<Fitted<T>, Misfit>,
    ) -> Result<(Self, Fitted<T>)> {
        let rows = blueprint.key.graph.rows_for(blueprint.options.batch);
        let constraints = blueprint.options.constraints();
        let whole = Self::new(blueprint, false)?;
        match fit(&whole.program, rows, constraints) {
            Ok(fitted) if fitted.footprint.rows == rows => return Ok((whole, fitted)),
            Ok(fitted) => whole.system.require_statistics(rows, fitted.footprint.rows)?,
            Err(misfit) if rows == 1 || whole.program.needs_whole_batch || misfit.need().is_none() => {
                return Err(misfit.into());
            }
            Err(_) => {}
        }
        let in_pieces = Self::new(blueprint, true)?;
        let misfit = match fit(&in_pieces.program, rows, constraints) {
            Ok(fitted) => return Ok((in_pieces, fitted)),
            Err(misfit) => misfit,
        };
        // Pieces need room for the sums of their gradients, so the whole batch at once can need less than one row does.
        match fit(&whole.program, rows, Constraints { at_once: true, ..constraints }) {
            Ok(fitted) if fitted.footprint.rows == rows => Ok((whole, fitted)),
            Err(other) if other.need().is_some_and(|need| Some(need) < misfit.need()) => Err(other.into()),
            _ => Err(misfit.into()),
        }
    }

    /// Writes the stages in their order.
    fn new(blueprint: &Blueprint, in_pieces: bool) -> Result<Self> {
        let &Blueprint { model, key, options, setup, held, binding_limit, will_record, is_on_host } =
            blueprint;
        let training = &setup.training;
        let span = span_within(binding_limit);
        let mut w = Writer::new();
        let system = key.system(&mut w, options, binding_limit, held)?;
        require_trainable(&system, setup)?;
        let arrangement = Arrangement::new(&system, setup, in_pieces);

        let forward = system.step(&mut w);
        let mut buckets = if setup.in_team { buckets::of(&system) } else { Vec::new() };
        if arrangement.overlaps {
            buckets::cut_sweeps(&mut w.program, &buckets);
        }
        let tables = if training.sparse { sparse::tables(&system.graph) } else { Vec::new() };
        let rows = key.graph.rows_for(options.batch);
        let for_norm = training.clip_norm.is_some();
        let touch = |&table: &NodeId| Touched::new(&mut w, &system, table, rows, for_norm, is_on_host);
        let touched = Vec::from_iter(tables.iter().filter(|_| arrangement.follows_touches).filter_map(touch));

        w.begin(Stage::Sum);
        let mut observed = Observed::keep(&mut w, &system, &forward);
        let statistics = observed.places(&w.program);
        let totals = arrangement.is_summed.then(|| Totals::write(&mut w, &system, span, training.accumulate));
        if let Some(last) = buckets.last_mut() {
            last.places.extend(statistics.iter().chain(&[(system.loss, 1)]));
        }
        for (location, _) in buckets.iter_mut().flat_map(|bucket| &mut bucket.places) {
            location.slot = totals.as_ref().map_or(location.slot, |totals| totals.slot(location.slot));
        }

        // As in PyTorch, each batch draws masks of its own and moves batch norm's statistics.
        if training.accumulate {
            w.begin(Stage::NextBatch);
            system.ports.noise.iter().for_each(|noise| noise.advance(&mut w, &View::counting(&[], 1, 0)));
            let loss = w.load(system.loss, &[]);
            let is_sound = w.map(&[&loss], |v| v[0].finite() * v[0].batch_rows().above(0.0));
            std::mem::take(&mut observed).update(&mut w, &system, &is_sound);
        }

        let orthogonal = nodes_with_gradients(&system, BTreeSet::from_iter(model.orthogonal_weights()?));
        let findings =
            Findings { totals: totals.as_ref(), observed: &observed, tables: &tables, touched: &touched };
        let update = Update::write(&mut w, &system, training, findings, &orthogonal, span);

        let weights = system.weights.moved(&system.graph, update.averages.iter().copied());
        let (inference, scoring) =
            Scoring::write(&mut w, &system, weights, options.normal_loss, will_record)?;
        let label_count = will_record.then(|| LabelCount::write(&mut w, &system)).flatten();
        Ok(Self {
            program: w.program.pruned(&[]),
            system,
            arrangement,
            totals,
            touched: touched.iter().map(|table| table.node).collect(),
            buckets,
            observed: statistics,
            update,
            inference,
            scoring,
            label_count,
        })
    }

    pub(super) fn trained_names(&self) -> impl Iterator<Item = &String> {
        self.system.trained.iter().map(|(node, _)| &self.system.graph.nodes[*node].name)
    }

    /// What batches must have in common for one weight each to turn their means into that of all.
    pub(super) fn outline(&self, key: &Key) -> Outline {
        let terms =
            key.goals.iter().zip(&self.system.ports.targets).map(|(goal, port)| goal.form.terms(&port.dims));
        let terms = terms.map(|terms| self.system.has_several_means().then_some(terms));
        key.goals.iter().map(|goal| goal.output).zip(terms).collect()
    }

    /// The node and the place of each tensor of one kind.
    pub(super) fn places(&self, state: State) -> Vec<(NodeId, Location)> {
        let System { graph, weights, trained, .. } = &self.system;
        let Update { moments, averages, .. } = &self.update;
        match state {
            State::Weights => {
                let nodes = trained.iter().map(|(node, _)| *node).chain(graph.statistics());
                nodes.filter_map(|node| Some((node, weights.locations[node]?))).collect()
            }
            State::Moment(order) => {
                trained.iter().map(|(node, stretch)| (*node, stretch.within(&moments[order]))).collect()
            }
            State::Average => averages.clone(),
        }
    }

    /// Where new values of a parameter go: among the weights, and into their average.
    pub fn writable(&self, node: NodeId) -> Result<Vec<Location>> {
        let places = self.places(State::Weights).into_iter().chain(self.places(State::Average));
        let found =
            Vec::from_iter(places.filter(|&(stored, _)| stored == node).map(|(_, location)| location));
        let frozen = || {
            Error::Options(format!(
                "\"{}\" is not trained, and so keeps its values",
                self.system.graph.nodes[node].name
            ))
        };
        if found.is_empty() { Err(frozen()) } else { Ok(found) }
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

fn nodes_with_gradients(system: &System, names: BTreeSet<String>) -> Vec<NodeId> {
    let nodes = system.wanted.iter().filter(|wanted| wanted.gradient.is_some()).map(|wanted| wanted.node);
    nodes.filter(|&node| names.contains(&system.graph.nodes[node].name)).collect()
}

fn require_trainable(system: &System, TrainerSetup { training, in_team }: &TrainerSetup) -> Result<()> {
    let graph = &system.graph;
    if system.gradients.is_empty() {
        return Err(Error::Options(
            "there is nothing to train: no chosen parameter gets a gradient".to_owned(),
        ));
    }
    let names = Vec::from_iter(system.trained.iter().map(|&(node, _)| &*graph.nodes[node].name));
    for group in &training.groups {
        if !names.iter().any(|name| WildMatch::new(&group.pattern).matches(name)) {
            return Err(Error::Options(format!(
                "no trained parameter matches the group \"{}\"; they are {}",
                group.pattern,
                quoted(names)
            )));
        }
    }
    let mixes_rows =
        graph.fixed_batch.is_some() || graph.outputs.iter().any(|output| !graph.nodes[output.node].batched);
    if *in_team && mixes_rows {
        return Err(Error::Model(
            "the model mixes the rows of a batch, so several processes cannot share one".to_owned(),
        ));
    }
    if *in_team && training.accumulate {
        return Err(Error::Options("a team adds no gradients up over several batches".to_owned()));
    }
    if *in_team || training.accumulate { system.require_one_kind_of_loss() } else { Ok(()) }
}
