//! Low-rank adapters on a model: adding, merging, saving and loading them. [`crate::graph::adapters`] has the method.

use std::path::Path;

use wildmatch::WildMatch;

use super::{Model, Selection};
use crate::base::{Array, Error, Result, safetensors};
use crate::graph::adapters::Adapter;
use crate::graph::layer::LayerKind;
use crate::graph::{Op, Parameter};
use crate::model::initial::uniform;
use crate::model::onnx::proto::{ModelProto, TensorProto};

impl Model {
    /// Gives weights low-rank adapters (LoRA): each W then acts as W + (alpha / rank) · B A. B starts at 0, so the
    /// model computes what it did. For `fc.weight`, the new parameters are `fc.lora_A.weight` and `fc.lora_B.weight`;
    /// it returns their names, for [`Options::parameters`](crate::Options::parameters).
    ///
    /// `patterns` choose among the weights of products, convolutions and embeddings, with `*` and `?`. With none,
    /// all but the embeddings are taken. A weight that has an adapter of this rank keeps it. After an error the model is
    /// unchanged.
    pub fn add_adapters(
        &mut self,
        patterns: &[&str],
        rank: usize,
        alpha: f64,
        seed: u64,
    ) -> Result<Vec<String>> {
        let patterns = Vec::from_iter(patterns.iter().map(|pattern| WildMatch::new(pattern)));
        let is_chosen =
            |name: &str| patterns.is_empty() || patterns.iter().any(|pattern| pattern.matches(name));
        self.adapt(is_chosen, !patterns.is_empty(), (rank, alpha), seed)
    }

    pub(crate) fn adapt(
        &mut self,
        is_chosen: impl Fn(&str) -> bool,
        embeddings: bool,
        (rank, alpha): (usize, f64),
        seed: u64,
    ) -> Result<Vec<String>> {
        if rank == 0 || !(1e-30..1e30).contains(&alpha) {
            return Err(Error::Options(
                "an adapter needs a rank of 1 or more, and an alpha above 0".to_owned(),
            ));
        }
        let mut chosen = self.adaptable(embeddings);
        chosen.retain(|(name, _)| is_chosen(name));
        if chosen.is_empty() {
            return Err(Error::Options(
                "none of the chosen parameters is the weight of a layer, so none can have an adapter"
                    .to_owned(),
            ));
        }
        let mut random = fastrand::Rng::with_seed(seed).fork();
        let mut adapters = Vec::new();
        for (weight, transposed) in chosen {
            let adapter = Adapter { weight, rank, scale: alpha / rank as f64, transposed };
            let shape = self.known(&adapter.weight).shape();
            if rank > shape[0].max(shape[1..].iter().product()) {
                return Err(Error::Options(format!(
                    "the rank {rank} is more than \"{}\", of shape {shape:?}, has room for",
                    adapter.weight
                )));
            }
            let factors = self.factors(&adapter.weight).unwrap_or_else(|| {
                let [a, b] = adapter.shapes(shape);
                let count: usize = a.iter().product();
                let drawn = uniform(&mut random, count, (rank as f32 / count as f32).sqrt());
                [Array::from_fn(a, |at| drawn[at]), Array::from_fn(b, |_| 0.0)]
            });
            adapters.push((adapter, factors));
        }
        let names = adapters.iter().flat_map(|(adapter, _)| Adapter::names(&adapter.weight)).collect();
        self.set_adapters(adapters)?;
        Ok(names)
    }

    /// Writes the adapters as safetensors, with batch norm's statistics, which training mode changes too.
    /// B has its scale in it, so a weight changes by B A.
    /// [`load_weights`](Self::load_weights) adds them to the model that they were made for.
    pub fn save_adapters(&self, path: impl AsRef<Path>) -> Result<()> {
        let adapters = &self.facts.selection.adapters;
        if adapters.is_empty() {
            return Err(Error::Options("the model has no adapters".to_owned()));
        }
        let named = |adapter: &Adapter| {
            Adapter::names(&adapter.weight)
                .into_iter()
                .zip(self.factors(&adapter.weight).into_iter().flatten())
        };
        let all = Vec::from_iter(adapters.iter().flat_map(named).chain(self.statistics()?));
        safetensors::write(path.as_ref(), all.iter().map(|(name, values)| (name, values)))
    }

    /// Takes the adapters out of a file's tensors, and says whether there were any.
    pub(super) fn take_adapters(&mut self, tensors: &mut Vec<TensorProto>) -> Result<bool> {
        let mut adapters = Vec::new();
        let has_any = tensors.iter().any(|tensor| tensor.name.contains(".lora_"));
        for (weight, transposed) in if has_any { self.adaptable(true) } else { Vec::new() } {
            let names = Adapter::names(&weight);
            let [Some(a), Some(b)] =
                names.each_ref().map(|name| tensors.iter().find(|tensor| tensor.name == *name))
            else {
                continue;
            };
            let factors = [a.to_array()?, b.to_array()?];
            adapters.push((Adapter { weight, rank: factors[0].rows(), scale: 1.0, transposed }, factors));
            tensors.retain(|tensor| !names.contains(&tensor.name));
        }
        let found = !adapters.is_empty();
        if found { self.set_adapters(adapters).map(|()| true) } else { Ok(false) }
    }

    /// The file's parameters, with the adapters merged into them.
    pub(super) fn merged_parameters(&self) -> Vec<Parameter> {
        let mut all = self.graph.parameters.clone();
        for adapter in &self.facts.selection.adapters {
            let names = Adapter::names(&adapter.weight);
            all.retain(|parameter| !names.contains(&parameter.name));
            for parameter in all.iter_mut().filter(|parameter| parameter.name == adapter.weight) {
                parameter.values =
                    adapter.merged(&parameter.values, names.each_ref().map(|name| self.known(name)));
            }
        }
        all
    }

    fn known(&self, name: &str) -> &Array {
        self.parameter(name).expect("an adapter and its weight are parameters")
    }

    /// A and scale · B, if the weight has an adapter.
    fn factors(&self, weight: &str) -> Option<[Array; 2]> {
        let adapter = self.facts.selection.adapters.iter().find(|adapter| adapter.weight == weight)?;
        let [a, b] = Adapter::names(weight).map(|name| self.parameter(&name));
        Some([a?.clone(), scaled(b?, adapter.scale)])
    }

    /// Adds or replaces adapters, each with its A and scale · B.
    fn set_adapters(&mut self, new: Vec<(Adapter, [Array; 2])>) -> Result<()> {
        let mut adapters = self.facts.selection.adapters.clone();
        for (adapter, _) in &new {
            if let Some(old) =
                adapters.iter().find(|old| old.weight == adapter.weight && old.rank != adapter.rank)
            {
                return Err(Error::Options(format!(
                    "\"{}\" has an adapter of rank {}, not {}",
                    old.weight, old.rank, adapter.rank
                )));
            }
            adapters.retain(|old| old.weight != adapter.weight);
            adapters.push(adapter.clone());
        }
        let selection = Selection { adapters, ..self.facts.selection.clone() };
        let mut changed = self.reimported(ModelProto::clone(&self.proto), selection)?;
        for (adapter, [a, b]) in new {
            let [a_name, b_name] = Adapter::names(&adapter.weight);
            changed.set_parameter(&a_name, a)?;
            changed.set_parameter(&b_name, scaled(&b, adapter.scale.recip()))?;
        }
        *self = changed;
        Ok(())
    }

    /// The file's matrices and filters that layers use, each with whether its inputs lie along its first axis.
    fn adaptable(&self, embeddings: bool) -> Vec<(String, bool)> {
        let graph = &self.graph;
        let adapters = &self.facts.selection.adapters;
        let mut found =
            Vec::from_iter(adapters.iter().map(|adapter| (adapter.weight.clone(), adapter.transposed)));
        let factors = Vec::from_iter(adapters.iter().flat_map(|adapter| Adapter::names(&adapter.weight)));
        let layers = (0..graph.nodes.len()).filter_map(|node| graph.layer(node));
        let mut layers = Vec::from_iter(
            layers.map(|layer| (layer, matches!(layer.kind, LayerKind::Embedding | LayerKind::Grid))),
        );
        // A table that is tied to a product lies as that has it, whether or not tables are chosen.
        layers.sort_by_key(|&(_, is_table)| is_table);
        for (layer, is_table) in layers {
            let plain = graph.plain_weight(layer);
            for source in graph.ancestors(layer.weight).into_iter().map(|node| &graph.nodes[node]) {
                let is_new =
                    !factors.contains(&source.name) && found.iter().all(|(name, _)| *name != source.name);
                if matches!(source.op, Op::Parameter(_))
                    && source.shape.len() > 1
                    && is_new
                    && (embeddings || !is_table)
                {
                    let transposed = plain.map_or(is_table, |(_, transposed)| transposed);
                    found.push((source.name.clone(), transposed && source.shape.len() == 2));
                }
            }
        }
        found
    }
}

fn scaled(array: &Array, factor: f64) -> Array {
    Array::from_fn(array.shape(), |at| (f64::from(array.values()[at]) * factor) as f32)
}
