//! A model on its way into training mode, and back.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Model, Selection};
use crate::base::{Array, Result};
use crate::graph::Mode;
use crate::model::onnx::modes::Forms;
use crate::model::onnx::proto::{ModelProto, NodeProto};
use crate::model::onnx::rewrites::has_folded_batch_norm;
use crate::model::onnx::{modes, weights};

impl Model {
    fn nodes(&self) -> Vec<&NodeProto> {
        let bodies = self.proto.functions.iter().flat_map(|function| &function.node);
        let mut nodes = Vec::from_iter(self.proto.graph.iter().flat_map(|graph| &graph.node).chain(bodies));
        let mut next = 0;
        while let Some(&node) = nodes.get(next) {
            nodes.extend(node.attribute.iter().flat_map(|given| &given.g).flat_map(|body| &body.node));
            next += 1;
        }
        nodes
    }

    fn depends_on_mode(&self) -> bool {
        self.nodes().iter().any(|node| node.is("BatchNormalization") || node.is("Dropout"))
    }

    /// What a user who trains in this mode may not expect of the file.
    pub fn mode_notices(&self, mode: Mode) -> Vec<String> {
        let notice = if mode != Mode::Eval && self.nodes().into_iter().any(has_folded_batch_norm) {
            "the export seems to have folded batch norm into the weights, so it keeps its statistics; \
             nilgrad.torch.export keeps the layers apart"
        } else if mode == Mode::Train && !self.depends_on_mode() {
            "the model has no dropout or batch norm, so training mode changes nothing; \
             if the export has removed them, nilgrad.torch.export keeps them"
        } else {
            return Vec::new();
        };
        vec![notice.to_owned()]
    }

    /// The mode that its graph is made for. It is `Auto` only where some batch norm keeps its statistics in training.
    pub(crate) fn mode(&self) -> Mode {
        match &self.facts.selection.forms {
            Forms::Inference => Mode::Eval,
            Forms::Training { held_norms } if held_norms.is_empty() => Mode::Train,
            Forms::Training { .. } => Mode::Auto,
        }
    }

    /// The same model with a graph that can run in this mode. `Auto` leaves it as it is.
    pub(crate) fn in_mode(&self, mode: Mode) -> Result<Self> {
        match mode {
            Mode::Auto => Ok(self.clone()),
            _ if mode == self.mode() => Ok(self.clone()),
            Mode::Eval => self.with_forms(ModelProto::clone(&self.proto), Forms::Inference),
            Mode::Train => self.in_training(|| Ok(None)),
        }
    }

    /// The same model in training mode. Where `trained` names the parameters that are trained, the batch norms
    /// of the others keep their statistics.
    pub(crate) fn in_training(
        &self,
        trained: impl FnOnce() -> Result<Option<BTreeSet<String>>>,
    ) -> Result<Self> {
        if !self.depends_on_mode() {
            return Ok(self.clone());
        }
        let mut proto = ModelProto::clone(&self.proto);
        modes::inline_norms(&mut proto)?;
        let held_norms = trained()?.map_or(BTreeSet::new(), |trained| {
            let is_weight =
                |name: &str| self.parameter(name).is_some_and(|values| !values.shape().is_empty());
            modes::frozen_norms(&proto, |name| is_weight(name).then(|| trained.contains(name)))
        });
        modes::separate_statistics(&mut proto, &held_norms)?;
        self.with_forms(proto, Forms::Training { held_norms })
    }

    fn with_forms(&self, proto: ModelProto, forms: Forms) -> Result<Self> {
        self.reimported(proto, Selection { forms, ..self.facts.selection.clone() })
    }

    /// The model for inference, with new values of some parameters and statistics.
    pub(crate) fn trained(&self, results: Vec<(String, Array)>) -> Result<Self> {
        let mut model = self.clone();
        for (name, values) in results {
            if self.parameter(&name).is_some() {
                model.set_parameter(&name, values)?;
                continue;
            }
            values.require_finite(&format!("the statistic \"{name}\""))?;
            let graph = Arc::make_mut(&mut model.proto).graph.get_or_insert_default();
            let stored = weights::stored_tensors(graph).remove(&name);
            stored
                .map(|tensor| tensor.store(values.values().iter().map(|&value| value.into())))
                .transpose()?;
        }
        modes::mark_for_inference(Arc::make_mut(&mut model.proto));
        model.in_mode(Mode::Eval)
    }
}
