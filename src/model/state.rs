//! A model's weights apart from its graph, as PyTorch's `state_dict` has them.

use std::collections::BTreeMap;
use std::path::Path;

use super::Model;
use super::peft::{self, Scales};
use crate::base::{Array, Arrays, Error, Result, safetensors};
use crate::graph::Parameter;
use crate::model::onnx::modes::{separate_statistics, statistic_names};
use crate::model::onnx::proto::{ModelProto, TensorProto};
use crate::model::onnx::rewrites::is_made_up;
use crate::model::onnx::weights;

impl Model {
    /// Replaces parameters by the tensors of the same names in a safetensors file; the others stay.
    ///
    /// A PyTorch `state_dict` works: its buffers, such as batch-norm statistics, replace the constants of
    /// their names, and `num_batches_tracked` is ignored. So do adapters from [`save_adapters`](Self::save_adapters) or
    /// from peft, as a file or a folder.
    /// Unknown names and wrong shapes are listed in the error. After any error the model is unchanged.
    pub fn load_weights(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let path = &if path.is_dir() { peft::files_at(path).0 } else { path.to_owned() };
        let (mut tensors, notes) = weights::read(path)?;
        let scales = Scales::read(path, &notes, &mut tensors)?;
        let mut changed = self.clone();
        if !changed.take_adapters(&mut tensors, &scales)? || !tensors.is_empty() {
            changed = changed.with_tensors(path, tensors)?;
        }
        *self = changed.unless_changed(changed.clone())?;
        Ok(())
    }

    fn with_tensors(&self, path: &Path, mut tensors: Vec<TensorProto>) -> Result<Self> {
        let mut proto = ModelProto::clone(&self.proto);
        // Where that cannot be done, the statistics are found by their names in the file alone.
        let is_statistic = |tensor: &TensorProto| {
            statistic_names(&proto).iter().any(|(_, state_name)| *state_name == tensor.name)
        };
        if tensors.iter().any(is_statistic) && separate_statistics(&mut proto, &Default::default()).is_ok() {
            let names = statistic_names(&proto);
            for tensor in &mut tensors {
                names
                    .iter()
                    .find(|(_, state_name)| *state_name == tensor.name)
                    .inspect(|(name, _)| tensor.name.clone_from(name));
            }
        }
        let mut stored = weights::stored_tensors(proto.graph.get_or_insert_default());
        weights::require_match(path, &tensors, &stored)?;
        let (parameters, constants): (Vec<_>, Vec<_>) =
            tensors.iter().partition(|tensor| self.facts.numbers.contains_key(&tensor.name));
        for tensor in &constants {
            let values = tensor.elements(|value| value)?;
            if values.iter().any(|value| value.is_nan()) {
                return Err(Error::Data(format!("{}: \"{}\" holds NaN", path.display(), tensor.name)));
            }
            stored.get_mut(&tensor.name).map(|old| old.store(values.into_iter())).transpose()?;
        }

        // Constants are folded into the graph, so new ones need a new import.
        let mut changed = if constants.is_empty() {
            self.clone()
        } else {
            self.reimported(proto, self.facts.selection.clone())?
        };
        for tensor in parameters {
            changed.set_parameter(&tensor.name, tensor.to_array()?)?;
        }
        Ok(changed)
    }

    /// Batch norm's statistics, under their names in a `state_dict`.
    pub(super) fn statistics(&self) -> Result<BTreeMap<String, Array>> {
        let mut proto = ModelProto::clone(&self.proto);
        let names = statistic_names(&proto);
        let stored = weights::stored_tensors(proto.graph.get_or_insert_default());
        let found = names.into_iter().filter_map(|(name, state_name)| Some((state_name, stored.get(&name)?)));
        found.map(|(name, tensor)| Ok((name, tensor.to_array()?))).collect()
    }

    /// Writes the parameters and batch norm's statistics as safetensors, which PyTorch's `load_state_dict` takes if
    /// the export has kept the module's names. Adapters are merged. A failure leaves an existing file as it was.
    pub fn save_weights(&self, path: impl AsRef<Path>) -> Result<()> {
        safetensors::write(path.as_ref(), self.state_dict()?.iter())
    }

    /// The tensors that [`save_weights`](Self::save_weights) writes.
    pub fn state_dict(&self) -> Result<Arrays> {
        let mut proto = ModelProto::clone(&self.proto);
        let mut all = self.statistics()?;
        let stored = weights::stored_tensors(proto.graph.get_or_insert_default());
        for Parameter { name, values } in self.merged_parameters() {
            // Exporters store plain numbers as they do a module's scalars.
            let is_trained =
                || stored.get(&name).and_then(|old| old.to_array().ok()).is_some_and(|old| old != values);
            if !values.shape().is_empty()
                || name.contains('.') && !is_made_up(&name)
                || self.graph.defaults.contains_key(&name)
                || is_trained()
            {
                all.insert(name, values);
            }
        }
        self.unless_changed(all.into_iter().collect())
    }
}
