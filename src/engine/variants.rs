//! The programs that one solver, trainer or predictor has compiled: one for each set of lengths and each form of
//! target. They share one store, so a new one costs no copy of the weights.

use std::sync::Arc;

use crate::backend::executable::Executable;
use crate::backend::store::Store;
use crate::base::limits::MAX_VARIANTS;
use crate::base::wait::blocking;
use crate::base::{Array, Arrays, Error, Result};
use crate::engine::guards::Guards;
use crate::engine::key::Key;
use crate::engine::options::Options;
use crate::graph::Graph;
use crate::model::Model;
use crate::system::batch::Batch;

/// Without a memory limit, the bytes that variants which are not in use may keep, the first one apart.
const SPARE_ROOM: usize = 2 << 30;

/// A kind of program.
pub(crate) trait Compile: Sized {
    /// What it depends on, beside the options and the key.
    type Setup;

    fn compile(variants: &Variants<Self>, options: &Options, key: &Key) -> Result<(Self, Executable)>;
}

pub(crate) struct Variant<T> {
    pub key: Key,
    pub code: T,
    pub executable: Executable,
    guards: Option<Guards>,
}

pub(crate) struct Variants<T: Compile> {
    /// `None` for a bare graph, which has no other lengths.
    pub model: Option<Model>,
    pub store: Store,
    pub options: Options,
    pub setup: T::Setup,
    /// The first stays, since an app may have recorded with it. The others follow in the order of their last use.
    list: Vec<Variant<T>>,
    current: usize,
}

impl<T: Compile> Variants<T> {
    pub fn new(
        model: Option<Model>,
        store: Store,
        options: &Options,
        setup: T::Setup,
        key: Key,
    ) -> Result<Self> {
        options.validate()?;
        let mut variants =
            Self { model, store, options: options.clone(), setup, list: Vec::new(), current: 0 };
        variants.add(variants.suited(key))?;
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

    #[cfg(test)]
    pub fn all(&self) -> &[Variant<T>] {
        &self.list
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
    pub fn select(&mut self, key: Key, inputs: &[Array], rows: usize) -> Result<&mut Variant<T>> {
        let key = self.suited(key);
        if self.current().executable.is_stale() {
            self.renew()?;
        }
        if !self.switch_to(&key)? {
            self.switch_to_first()?;
            let room = if self.options.memory_limit.is_some() { 0 } else { SPARE_ROOM };
            let spare = |list: &[Variant<T>]| {
                list[1..].iter().map(|variant| variant.executable.bytes()).sum::<usize>()
            };
            while self.list.len() >= MAX_VARIANTS || spare(&self.list) > room {
                self.list.remove(1);
            }
            self.add(key)?;
        }
        let variant = self.current_mut();
        // These run on the CPU path, and so never wait.
        variant.guards.iter_mut().try_for_each(|guards| blocking(guards.check(inputs, rows)))?;
        Ok(variant)
    }

    /// Fails if one of these outputs holds a NaN that an index out of range has caused.
    pub async fn explain_nan(&self, outputs: &[Array], inputs: &[Array], rows: usize) -> Result<()> {
        // With no early exit, the usual case runs in SIMD.
        let has_nan =
            |output: &Array| output.values().iter().fold(false, |found, value| found | value.is_nan());
        if outputs.iter().any(has_nan) { self.blame_indices(inputs, rows).await } else { Ok(()) }
    }

    /// For a result that is not finite: fails if the cause is an index out of range.
    pub async fn blame_indices(&self, inputs: &[Array], rows: usize) -> Result<()> {
        let Variant { key, executable, .. } = self.current();
        let guards = Guards::all(&key.graph, &self.store, executable.capacity(), self.options.constraints())?;
        let Some(mut guards) = guards else { return Ok(()) };
        guards.check(inputs, rows).await
    }

    /// Compiles the first again and drops the others, for when some weight has moved.
    pub fn renew(&mut self) -> Result<()> {
        let stale = std::mem::take(&mut self.list);
        self.add(stale[0].key.clone()).inspect_err(|_| self.list = stale)
    }

    /// While the device refuses the memory, it tries smaller plans.
    fn compiled(&self, key: &Key) -> Result<(T, Executable)> {
        let has_first_lengths = self.first().is_none_or(|first| Arc::ptr_eq(&first.key.graph, &key.graph));
        let options =
            Options { specialize: self.options.specialize && has_first_lengths, ..self.options.clone() };
        let mut refusal = None;
        loop {
            let ceiling = self.store.ceiling();
            match T::compile(self, &options, key) {
                Err(error @ Error::OutOfMemory(_)) if self.store.ceiling() != ceiling => {
                    refusal = Some(error)
                }
                Err(error @ (Error::Limit(_) | Error::TooManyRows { .. })) => {
                    return Err(refusal.unwrap_or(error));
                }
                other => return other,
            }
        }
    }

    fn add(&mut self, key: Key) -> Result<()> {
        let (code, executable) = self.compiled(&key)?;
        let guards = Guards::on_host(&key.graph, executable.capacity())?;
        self.current = self.list.len();
        self.list.push(Variant { key, code, executable, guards });
        Ok(())
    }
}
