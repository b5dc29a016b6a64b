//! Low-rank adapters on a model: adding, merging, saving and loading them. [`crate::graph::adapters`] has the method.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use wildmatch::WildMatch;

use super::peft::{self, SavedAdapter, Scales};
use super::{Model, Selection};
use crate::base::{Array, Error, Result};
use crate::graph::adapters::Adapter;
use crate::graph::layer::{Layer, LayerKind};
use crate::graph::{Op, Parameter};
use crate::model::initial::uniform;
use crate::model::onnx::proto::{ModelProto, TensorProto};

/// Which embeddings can get adapters.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tables {
    All,
    /// Those that a product uses too. A run with version 2 of the notes has adapters on these.
    #[cfg_attr(not(feature = "fit"), allow(dead_code))]
    Tied,
    None,
}

fn is_table(layer: Layer) -> bool {
    matches!(layer.kind, LayerKind::Embedding | LayerKind::Grid)
}

impl Model {
    /// Gives weights low-rank adapters (LoRA): each W then acts as W + (alpha / rank) · B A. B starts at 0, so the
    /// model computes what it did. For `fc.weight`, the new parameters are `fc.lora_A.weight` and `fc.lora_B.weight`;
    /// it returns their names, for [`Options::parameters`](crate::Options::parameters).
    ///
    /// `patterns` choose among the weights of products, convolutions and embeddings, with `*` and `?`. With none,
    /// all are taken but the embeddings and whatever is tied to one. A weight that has an adapter of this rank keeps it. After an error the model is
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
        self.adapt(
            is_chosen,
            if patterns.is_empty() { Tables::None } else { Tables::All },
            (rank, alpha),
            seed,
        )
    }

    pub(crate) fn adapt(
        &mut self,
        is_chosen: impl Fn(&str) -> bool,
        tables: Tables,
        (rank, alpha): (usize, f64),
        seed: u64,
    ) -> Result<Vec<String>> {
        if rank == 0 || !(1e-30..1e30).contains(&alpha) {
            return Err(Error::Options(
                "an adapter needs a rank of 1 or more, and an alpha above 0".to_owned(),
            ));
        }
        let mut chosen = self.adaptable(tables);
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
            let factors = self.factors(&adapter).unwrap_or_else(|| {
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

    /// Writes the adapters under peft's names, with batch norm's statistics, which training mode changes too.
    /// [`load_weights`](Self::load_weights) adds them to the model that they were made for.
    ///
    /// A `path` with no extension is a folder, which peft loads. Any other is a single safetensors file.
    pub fn save_adapters(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_adapters_about(path.as_ref(), &[])
    }

    /// The same, with more entries in peft's config.
    pub(crate) fn save_adapters_about(&self, path: &Path, about: &[(&str, &str)]) -> Result<()> {
        self.require_savable_adapters(path)?;
        let [tables, others] = [true, false].map(|tables| self.weights_of(tables));
        let all = self.adapters().map(|(adapter, factors)| SavedAdapter {
            adapter,
            factors,
            is_table: tables.contains(&*adapter.weight) && !others.contains(&*adapter.weight),
        });
        peft::write(path, &Vec::from_iter(all), &self.statistics()?, about)
    }

    /// The files that [`save_adapters`](Self::save_adapters) writes for this path.
    pub fn adapter_files(path: impl AsRef<Path>) -> Vec<PathBuf> {
        let (weights, config) = peft::files_at(path.as_ref());
        [weights].into_iter().chain(config).collect()
    }

    /// Fails if [`save_adapters`](Self::save_adapters) would refuse: there are none, or peft would drop one of a folder's.
    pub fn require_savable_adapters(&self, path: impl AsRef<Path>) -> Result<()> {
        let adapters = &self.facts.selection.adapters;
        if adapters.is_empty() {
            return Err(Error::Options("the model has no adapters".to_owned()));
        }
        let [tables, others] = [true, false].map(|tables| self.weights_of(tables));
        for Adapter { weight, .. } in adapters.iter().filter(|_| peft::files_at(path.as_ref()).1.is_some()) {
            let cause = if tables.contains(&**weight) && others.contains(&**weight) {
                "is tied to an embedding"
            } else if !weight.ends_with(".weight") {
                "is no module's weight"
            } else {
                continue;
            };
            return Err(Error::Options(format!(
                "peft would drop the adapter of \"{weight}\", which {cause}; leave that out, or save the adapters as \
                 FILE.safetensors, which nilgrad loads"
            )));
        }
        Ok(())
    }

    /// Takes the adapters out of a file's tensors, and says whether there were any.
    pub(super) fn take_adapters(&mut self, tensors: &mut Vec<TensorProto>, scales: &Scales) -> Result<bool> {
        let mut adapters = Vec::new();
        let has_any = tensors.iter().any(|tensor| tensor.name.contains(".lora_"));
        for (weight, transposed) in if has_any { self.adaptable(Tables::All) } else { Vec::new() } {
            let names = Adapter::names(&weight);
            let [Some(a), Some(b)] =
                names.each_ref().map(|name| tensors.iter().find(|tensor| tensor.name == *name))
            else {
                continue;
            };
            let [a, b] = [a.to_array()?, b.to_array()?];
            let rank = a.rows();
            if rank == 0 {
                return Err(Error::Data(format!("the adapter of \"{weight}\" is empty")));
            }
            let scale = scales.of(&weight, rank)?;
            adapters.push((Adapter { weight, rank, scale, transposed }, [a, b]));
            tensors.retain(|tensor| !names.contains(&tensor.name));
        }
        let found = !adapters.is_empty();
        if found { self.set_adapters(adapters).map(|()| true) } else { Ok(false) }
    }

    /// The file's parameters, with the adapters merged into them one by one.
    pub(super) fn merged_parameters(&self) -> impl Iterator<Item = Parameter> {
        let adapters = &self.facts.selection.adapters;
        let factors =
            HashSet::<_>::from_iter(adapters.iter().flat_map(|adapter| Adapter::names(&adapter.weight)));
        let own = self.graph.parameters.iter().filter(move |parameter| !factors.contains(&parameter.name));
        own.map(|Parameter { name, values }| {
            let values = match adapters.iter().find(|adapter| adapter.weight == *name) {
                Some(adapter) => {
                    adapter.merged(values, Adapter::names(name).each_ref().map(|name| self.known(name)))
                }
                None => values.clone(),
            };
            Parameter { name: name.clone(), values }
        })
    }

    /// Each adapter, with its A and B.
    pub(crate) fn adapters(&self) -> impl Iterator<Item = (&Adapter, [&Array; 2])> {
        let all = self.facts.selection.adapters.iter();
        all.map(|adapter| (adapter, Adapter::names(&adapter.weight).map(|name| self.known(&name))))
    }

    fn known(&self, name: &str) -> &Array {
        self.parameter(name).expect("an adapter and its weight are parameters")
    }

    /// If its weight has an adapter already: the A and B with which this one does the same.
    fn factors(&self, new: &Adapter) -> Option<[Array; 2]> {
        let old = self.facts.selection.adapters.iter().find(|old| old.weight == new.weight)?;
        let [a, b] = Adapter::names(&new.weight).map(|name| self.parameter(&name));
        Some([a?.clone(), scaled(b?, old.scale / new.scale)])
    }

    /// The parameters that look-ups use, or those that other layers do.
    fn weights_of(&self, tables: bool) -> HashSet<&str> {
        let graph = &self.graph;
        let layers = (0..graph.nodes.len()).filter_map(|node| graph.layer(node));
        let sources =
            layers.filter(|&layer| is_table(layer) == tables).flat_map(|layer| graph.ancestors(layer.weight));
        let parameters =
            sources.map(|node| &graph.nodes[node]).filter(|node| matches!(node.op, Op::Parameter(_)));
        parameters.map(|node| &*node.name).collect()
    }

    /// Adds or replaces adapters, each with its A and B.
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
            changed.set_parameter(&b_name, b)?;
        }
        *self = changed;
        Ok(())
    }

    /// The file's matrices and filters that layers use, each with whether its inputs lie along its first axis.
    fn adaptable(&self, tables: Tables) -> Vec<(String, bool)> {
        let graph = &self.graph;
        let adapters = &self.facts.selection.adapters;
        let mut found =
            Vec::from_iter(adapters.iter().map(|adapter| (adapter.weight.clone(), adapter.transposed)));
        let factors = Vec::from_iter(adapters.iter().flat_map(|adapter| Adapter::names(&adapter.weight)));
        let layers = (0..graph.nodes.len()).filter_map(|node| graph.layer(node));
        let mut layers = Vec::from_iter(layers.map(|layer| (layer, is_table(layer))));
        let looked_up = self.weights_of(true);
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
                    && (tables == Tables::All || !is_table)
                    && (tables != Tables::None || !looked_up.contains(&*source.name))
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
