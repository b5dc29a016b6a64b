//! What a model's inputs and outputs are like, and how arrays are matched with them.

// Part of what is here serves only `data` and `fit`.
#![cfg_attr(not(feature = "fit"), allow(dead_code))]

use super::Model;
use crate::base::{Array, Arrays, Result};

impl Model {
    /// Whether the main input has open lengths.
    pub(crate) fn input_has_lengths(&self) -> bool {
        self.facts.signature.inputs[self.graph.main_input()].has_lengths()
    }

    /// Whether those are still a trial's, so that its shape says nothing of the data.
    pub(crate) fn input_is_open(&self) -> bool {
        self.input_has_lengths() && self.facts.selection.lengths.is_empty()
    }

    /// Whether the file has, whichever are kept.
    pub(crate) fn has_several_outputs(&self) -> bool {
        self.proto.graph.iter().any(|graph| graph.output.len() > 1)
    }

    /// Whether a batch is computed as a whole, and not row by row.
    pub(crate) fn mixes_rows(&self) -> bool {
        self.facts.summary.batch_reason.is_some()
    }

    /// Whether a batch is one example with parts of several lengths, such as a graph with its edges.
    pub(crate) fn is_indivisible(&self) -> bool {
        let inputs = self.facts.signature.inputs.iter().zip(&self.facts.summary.inputs);
        self.mixes_rows()
            && inputs.into_iter().any(|(declared, input)| !input.has_rows && !declared.dims.is_empty())
    }

    pub(crate) fn has_rows(&self, input: &str) -> bool {
        self.facts.summary.inputs.iter().all(|port| port.name != input || port.has_rows)
    }

    /// The number of examples in these inputs.
    pub(crate) fn rows_in(&self, inputs: &Arrays) -> Result<usize> {
        Ok(self.arrange(inputs)?[self.graph.main_input()].rows())
    }

    /// The examples with these numbers.
    pub(crate) fn select_rows(&self, inputs: &Arrays, rows: &[usize]) -> Result<Arrays> {
        inputs.select_rows(rows, |name| self.has_rows(name))
    }

    /// The arrays in the order of the model's inputs.
    pub(crate) fn arrange(&self, inputs: &Arrays) -> Result<Vec<Array>> {
        inputs.for_inputs(&self.facts.signature.names())
    }

    /// The shapes that arranged arrays stand for.
    pub(crate) fn shapes_of(&self, inputs: &[Array]) -> Result<Vec<Vec<usize>>> {
        self.facts.signature.shapes_of(inputs)
    }
}
