//! The programs that one solver, trainer or predictor has compiled: one for each set of lengths and each form of
//! target. They share one store, so a new one costs no copy of the weights.

use std::sync::Arc;

use crate::backend::executable::Executable;
use crate::backend::store::Store;
use crate::base::limits::MAX_VARIANTS;
use crate::base::wait::blocking;
use crate::base::{Array, Arrays, Result};
use crate::engine::guards::Guards;
use crate::engine::options::Options;
use crate::graph::Graph;
use crate::model::Model;
use crate::system::batch::Batch;
use crate::system::directions::Along;
use crate::system::loss::{Form, Goal};

/// Without a memory limit, the bytes that variants which are not in use may keep, the first one apart.
const SPARE_ROOM: usize = 2 << 30;

/// What tells one variant from another.
#[derive(Clone, Debug)]
pub(crate) struct Key {
    pub graph: Arc<Graph>,
    pub goals: Vec<Goal>,
    pub along: Along,
    /// Whether the goals' axis of the classes is one of two that no target has chosen between.
    pub is_guess: bool,
}

impl Key {
    pub fn new(graph: Arc<Graph>, goals: Vec<Goal>) -> Self {
        Self { graph, goals, along: Along::default(), is_guess: false }
    }

    /// For a model at its own lengths, before any data has been seen.
    pub fn usual(model: &Model, options: &Options) -> Result<Self> {
        options.validate()?;
        let graph = model.graph(options.batch)?;
        let criterion = options.criterion();
        let goals = criterion.usual_goals(&graph)?;
        let is_guess = !criterion.forms(&graph, &graph.outputs[goals[0].output])?.has_default;
        Ok(Self { is_guess, ..Self::new(graph, goals) })
    }

    pub fn of(batch: &Batch) -> Self {
        Self { along: batch.along.clone(), ..Self::new(batch.graph.clone(), batch.goals.clone()) }
    }

    /// The same, ready for labels that are ignored. It serves a batch with none just as well.
    pub fn ignoring_labels(mut self) -> Self {
        for goal in &mut self.goals {
            if let Form::Classes { ignores, .. } = &mut goal.form {
                *ignores = true;
            }
        }
        self
    }

    fn matches(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.graph, &other.graph) && self.goals == other.goals && self.along == other.along
    }
}

impl Model {
    /// This model in the options' mode and at the lengths of some data, and that data as a batch.
    pub(crate) fn batch(
        &self,
        options: &Options,
        inputs: &Arrays,
        targets: &Arrays,
    ) -> Result<(Self, Batch)> {
        let (model, inputs) = (self.in_mode(options.mode)?.bound_to(inputs)?, self.arrange(inputs)?);
        let graph = model.graph_for(&model.shapes_of(&inputs)?)?;
        Ok((model, options.accept(graph, inputs, targets)?))
    }
}

pub(crate) struct Variant<T> {
    pub key: Key,
    pub code: T,
    pub executable: Executable,
    guards: Option<Guards>,
}

pub(crate) struct Variants<T> {
    /// `None` for a bare graph, which has no other lengths.
    model: Option<Model>,
    pub store: Store,
    pub options: Options,
    /// The first stays, since an app may have recorded with it. The others follow in the order of their last use.
    list: Vec<Variant<T>>,
    current: usize,
}

impl<T> Variants<T> {
    pub fn new(
        model: Option<Model>,
        store: Store,
        options: &Options,
        key: Key,
        compile: impl FnOnce(&Self, &Key) -> Result<(T, Executable)>,
    ) -> Result<Self> {
        options.validate()?;
        let mut variants = Self { model, store, options: options.clone(), list: Vec::new(), current: 0 };
        variants.add(variants.suited(key), compile)?;
        Ok(variants)
    }

    /// Whether an app can record with the variant that is being compiled.
    pub fn will_record(&self) -> bool {
        self.list.is_empty() && self.store.device.is_lent()
    }

    /// On an app's device, labels may come from its buffers, where the host cannot see which are ignored.
    fn suited(&self, key: Key) -> Key {
        if self.store.device.is_lent() { key.ignoring_labels() } else { key }
    }

    pub fn current(&self) -> &Variant<T> {
        &self.list[self.current]
    }

    pub fn current_mut(&mut self) -> &mut Variant<T> {
        &mut self.list[self.current]
    }

    /// `None` only while the first is being compiled.
    pub fn first(&self) -> Option<&Variant<T>> {
        self.list.first()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Variant<T>> {
        self.list.iter_mut()
    }

    /// The graph for these inputs, and their arrays in its order.
    pub fn graph_for(&self, inputs: &Arrays) -> Result<(Arc<Graph>, Vec<Array>)> {
        let first = &self.list[0].key.graph;
        let inputs = inputs.for_inputs(&first.input_names())?;
        let Some(model) = &self.model else { return Ok((first.clone(), inputs)) };
        let shapes = model.shapes_of(&inputs)?;
        let known = self.list.iter().map(|variant| &variant.key.graph).find(|graph| graph.serves(&shapes));
        Ok((known.cloned().map_or_else(|| model.graph_for(&shapes), Ok)?, inputs))
    }

    pub fn batch(&self, inputs: &Arrays, targets: &Arrays) -> Result<Batch> {
        let (graph, inputs) = self.graph_for(inputs)?;
        self.options.accept(graph, inputs, targets)
    }

    /// Makes the variant with this key the current one, if there is one.
    pub fn switch_to(&mut self, key: &Key) -> Result<bool> {
        let Some(found) = self.list.iter().position(|variant| variant.key.matches(key)) else {
            return Ok(false);
        };
        if found != self.current {
            // What one has queued may change the weights that the next reads.
            self.current_mut().executable.submit()?;
            self.current = if found == 0 { 0 } else { self.list.len() - 1 };
            self.list[found..=self.current].rotate_left(1);
        }
        Ok(true)
    }

    pub fn switch_to_first(&mut self) -> Result<&mut Variant<T>> {
        self.switch_to(&self.list[0].key.clone())?;
        Ok(self.current_mut())
    }

    /// Makes the variant with this key the current one, compiling it if need be, and checks the inputs' indices.
    pub fn select(
        &mut self,
        key: Key,
        (inputs, rows): (&[Array], usize),
        compile: impl FnOnce(&Self, &Key) -> Result<(T, Executable)>,
    ) -> Result<&mut Variant<T>> {
        let key = self.suited(key);
        if !self.switch_to(&key)? {
            self.switch_to_first()?;
            let room = if self.options.memory_limit.is_some() { 0 } else { SPARE_ROOM };
            let spare = |list: &[Variant<T>]| {
                list[1..].iter().map(|variant| variant.executable.bytes()).sum::<usize>()
            };
            while self.list.len() >= MAX_VARIANTS || spare(&self.list) > room {
                self.list.remove(1);
            }
            self.add(key, compile)?;
        }
        let variant = self.current_mut();
        // These run on the CPU path, and so never wait.
        variant.guards.iter_mut().try_for_each(|guards| blocking(guards.check(inputs, rows)))?;
        Ok(variant)
    }

    /// For a result that is not finite: fails if the cause is an index out of range.
    pub async fn blame_indices(&self, inputs: &[Array], rows: usize) -> Result<()> {
        let Variant { key, executable, .. } = self.current();
        let guards = Guards::all(&key.graph, &self.store, executable.capacity(), self.options.constraints())?;
        let Some(mut guards) = guards else { return Ok(()) };
        guards.check(inputs, rows).await
    }

    fn add(&mut self, key: Key, compile: impl FnOnce(&Self, &Key) -> Result<(T, Executable)>) -> Result<()> {
        let (code, executable) = compile(self, &key)?;
        let guards = Guards::on_host(&key.graph, executable.capacity())?;
        self.current = self.list.len();
        self.list.push(Variant { key, code, executable, guards });
        Ok(())
    }
}
