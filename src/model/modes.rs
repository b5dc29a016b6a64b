//! A model on its way into training mode, and back.

use std::sync::Arc;

use super::{Model, Selection};
use crate::base::{Array, Result};
use crate::graph::Mode;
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

    /// Which of batch norm and dropout the file has.
    fn moody_layers(&self) -> Vec<&'static str> {
        let (nodes, kinds) = (self.nodes(), [("BatchNormalization", "batch norm"), ("Dropout", "dropout")]);
        kinds
            .into_iter()
            .filter(|(op, _)| nodes.iter().any(|node| node.is(op)))
            .map(|(_, name)| name)
            .collect()
    }

    /// What a user who trains in this mode may not expect of the file.
    pub fn mode_notices(&self, mode: Mode) -> Vec<String> {
        const EXPORT: &str = "scripts/export_torch.py with training=True keeps";
        let (layers, mut notices) = (self.moody_layers(), Vec::new());
        if mode == Mode::Eval && !layers.is_empty() {
            let layers = layers.join(" and ");
            notices.push(format!(
                "the model has {layers}, run here as in PyTorch's eval(); for train(), give --mode train"
            ));
        }
        if self.nodes().into_iter().any(has_folded_batch_norm) {
            notices.push(format!(
                "the export seems to have folded batch norm into the weights, so no mode can use the batch's statistics; {EXPORT} it"
            ));
        }
        if mode == Mode::Train && !layers.contains(&"dropout") {
            notices.push(match layers.is_empty() {
                true => format!("the model has no dropout or batch norm, so --mode train changes nothing; if the export has removed them, {EXPORT} them"),
                false => format!("the model has no dropout; an export in eval() mode removes it, and {EXPORT} it"),
            });
        }
        notices
    }

    /// The same model with a graph that can run in this mode.
    pub(crate) fn in_mode(&self, mode: Mode) -> Result<Self> {
        if mode == self.facts.selection.mode || self.moody_layers().is_empty() {
            return Ok(self.clone());
        }
        let mut proto = ModelProto::clone(&self.proto);
        modes::separate_statistics(&mut proto)?;
        self.reimported(proto, Selection { mode, ..self.facts.selection.clone() })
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
        match self.facts.selection.mode {
            Mode::Eval => Ok(model),
            Mode::Train => {
                let selection = Selection { mode: Mode::Eval, ..self.facts.selection.clone() };
                model.reimported(ModelProto::clone(&model.proto), selection)
            }
        }
    }
}
