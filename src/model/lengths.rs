//! One model, many graphs: one for each set of lengths and of outputs, and for each batch size where rows mix.

// Part of what is here serves only `data` and `fit`.
#![cfg_attr(not(feature = "fit"), allow(dead_code))]

use std::collections::HashSet;
use std::sync::Arc;

use super::{Model, Selection};
use crate::base::text::quoted;
use crate::base::{Arrays, Error, Result};
use crate::graph::{Graph, Op};
use crate::model::onnx::import::{Import, Imported};

pub(super) fn unbound_message(why: &str) -> String {
    format!("the model's open lengths must come from data, or be set with --dim: at the lengths tried, {why}")
}

impl Model {
    /// Sets lengths that the file leaves open, by their names in [`Summary::lengths`](crate::Summary::lengths).
    ///
    /// They are what a solver, trainer or predictor is first compiled for, and what a
    /// [`Recorder`](crate::Recorder) takes. Arrays of other lengths still work, and are compiled for when they
    /// come. The file stays as it is.
    pub fn set_lengths<'a>(&mut self, lengths: impl IntoIterator<Item = (&'a str, usize)>) -> Result<()> {
        let mut selection = self.facts.selection.clone();
        for (name, len) in lengths {
            self.facts.signature.require_settable(name)?;
            if len == 0 {
                return Err(Error::Options(format!("the length \"{name}\" must be at least 1")));
            }
            selection.lengths.insert(name.to_owned(), len);
        }
        let import = self.import(&selection)?;
        *self = self.with_graph(&import, import.lower_trial(&selection.lengths)?, selection)?;
        Ok(())
    }

    /// Leaves the other outputs out of all that is computed. Saving still writes the whole model.
    pub fn keep_outputs(&mut self, names: &[&str]) -> Result<()> {
        let known = Vec::from_iter(self.facts.summary.outputs.iter().map(|output| &*output.name));
        if let Some(name) =
            names.iter().find(|name| !known.contains(name)).or(names.is_empty().then_some(&""))
        {
            return Err(Error::Options(format!(
                "the model has no output \"{name}\"; it has {}",
                quoted(known)
            )));
        }
        let outputs = names.iter().map(|&name| name.to_owned()).collect();
        let facts = &self.facts;
        let selection = Selection { outputs, ..self.facts.selection.clone() };
        // Without the others, the rows may no longer mix.
        let import = self.import(&selection)?;
        *self = match &facts.unbound {
            None => self.with_graph(&import, import.lower_trial(&facts.summary.lengths)?, selection)?,
            why => Self::assemble(
                &self.proto,
                &import,
                Imported::default(),
                why.clone(),
                facts.copies.clone(),
                selection,
            ),
        };
        Ok(())
    }

    /// The same model, with the lengths that these inputs have.
    pub fn bound_to(&self, inputs: &Arrays) -> Result<Self> {
        let shapes = self.shapes_of(&self.arrange(inputs)?)?;
        let lengths = self.facts.signature.lengths_in(&shapes);
        if self.facts.unbound.is_none() && lengths == self.facts.summary.lengths {
            return Ok(self.clone());
        }
        let import = self.import(&self.facts.selection)?;
        // The arrays may be a whole data set, which is too large for one batch.
        let lowered = import.lower_trial(&lengths).or_else(|_| lower(&import, &shapes))?;
        self.with_graph(&import, lowered, Selection { lengths, ..self.facts.selection.clone() })
    }

    /// The graph for batches of `batch` rows, with the parameters' current values. Unless it has a
    /// [`Graph::fixed_batch`], it is the same for every size.
    pub(crate) fn graph(&self, batch: usize) -> Result<Arc<Graph>> {
        if self.any_graph()?.fixed_batch.is_none_or(|rows| rows == batch) {
            return Ok(self.graph.clone());
        }
        self.graph_for(&self.facts.signature.shapes(batch, &self.facts.summary.lengths))
    }

    /// A graph for some batch, which serves to look at the layers and the parameters.
    pub(crate) fn any_graph(&self) -> Result<&Graph> {
        self.facts.unbound.as_ref().map_or(Ok(&self.graph), |why| Err(Error::Model(unbound_message(why))))
    }

    /// The graph for inputs of these shapes. All of a model's graphs have the same parameters, so that their
    /// programs can share them.
    pub(crate) fn graph_for(&self, shapes: &[Vec<usize>]) -> Result<Arc<Graph>> {
        if self.graph.serves(shapes) {
            return Ok(self.graph.clone());
        }
        let mut graph = lower(&self.import(&self.facts.selection)?, shapes)?.graph;
        self.give_parameters_to(&mut graph)?;
        Ok(Arc::new(graph))
    }

    fn import(&self, selection: &Selection) -> Result<Import<'_>> {
        let mut import = Import::keeping(&self.proto, &selection.outputs)?;
        import.parameters = &self.graph.parameters;
        import.forms = selection.forms.clone();
        import.adapters = selection.adapters.clone();
        Ok(import)
    }

    fn with_graph(&self, import: &Import, mut lowered: Imported, selection: Selection) -> Result<Self> {
        // A trial's lengths may have left a parameter unused, which these need.
        let is_new =
            lowered.graph.parameters.iter().any(|parameter| self.parameter(&parameter.name).is_none());
        if !is_new {
            self.give_parameters_to(&mut lowered.graph)?;
        }
        // Saving writes the outputs that are left out too.
        let earlier_uses = &self.facts.constant_uses;
        lowered.constant_uses.retain(|used| !earlier_uses.contains(used));
        lowered.constant_uses.extend_from_slice(earlier_uses);
        Ok(Self::assemble(&self.proto, import, lowered, None, self.facts.copies.clone(), selection))
    }

    /// Gives another graph of the same file this model's list of parameters.
    fn give_parameters_to(&self, graph: &mut Graph) -> Result<()> {
        let theirs = std::mem::replace(&mut graph.parameters, self.graph.parameters.clone());
        let mut used = HashSet::new();
        for node in &mut graph.nodes {
            let Op::Parameter(index) = node.op else { continue };
            node.op = match self.facts.numbers.get(&node.name) {
                Some(&number) => {
                    used.insert(number);
                    Op::Parameter(number)
                }
                None if node.shape.is_empty() => Op::Constant(theirs[index].values.clone()),
                None => {
                    return Err(Error::Model(format!(
                        "the model uses the weight \"{}\" only at some lengths; set those before it is compiled",
                        node.name
                    )));
                }
            };
        }
        for (number, parameter) in self.graph.parameters.iter().enumerate() {
            if !used.contains(&number) {
                graph.add(&parameter.name, Op::Parameter(number), &[])?;
            }
        }
        Ok(())
    }
}

/// Where the shapes contradict the file, that is the cause of a failure.
fn lower(import: &Import, shapes: &[Vec<usize>]) -> Result<Imported> {
    import.lower_for(shapes).map_err(|error| import.signature.disagreement(shapes).map_or(error, Error::Data))
}
