//! Gives adapters to the layers that some options choose.

use crate::base::Result;
use crate::engine::options::Options;
use crate::model::{Model, Tables};

impl Options {
    /// Gives the weights that these options would train [adapters](Model::add_adapters), and then chooses those in
    /// their place. Embeddings get one only where [`parameters`](Self::parameters) names them.
    pub fn train_adapters(&mut self, model: &mut Model, rank: usize, alpha: f64, seed: u64) -> Result<()> {
        self.adapt(model, (rank, alpha), seed, Tables::None, &[])
    }

    /// The same, where some parameters are trained `whole`. `tables` are those that get adapters unasked.
    pub(crate) fn adapt(
        &mut self,
        model: &mut Model,
        size: (usize, f64),
        seed: u64,
        tables: Tables,
        whole: &[String],
    ) -> Result<()> {
        let graph = model.any_graph()?;
        let chosen = self.wanted(graph)?.into_iter().map(|number| graph.parameters[number].name.clone());
        let chosen = Vec::from_iter(chosen.filter(|name| !whole.contains(name)));
        let tables = if self.parameters.is_empty() { tables } else { Tables::All };
        let adapters = model.adapt(|name| chosen.iter().any(|own| own == name), tables, size, seed)?;
        self.parameters = [&adapters, whole].concat();
        self.last_layers = None;
        Ok(())
    }
}
