//! Writes a model's current parameters back into its ONNX file.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use prost::Message;

use super::inline::inline;
use super::lowering::ConstantUse;
use super::proto::{GraphProto, ModelProto, TensorProto};
use crate::base::limits::MAX_BYTES;
use crate::base::{Array, Error, Result};
use crate::graph::Parameter;

/// [`updated`] as one file.
pub(crate) fn encode(model: &ModelProto, parameters: &[Parameter], uses: &[ConstantUse]) -> Result<Vec<u8>> {
    let model = updated(model, parameters, uses)?;
    if model.encoded_len() > MAX_BYTES {
        return Err(Error::Limit(format!("the model does not fit the {MAX_BYTES} bytes of one ONNX file")));
    }
    Ok(model.encode_to_vec())
}

/// `model` with the values of `parameters`. The `uses` as constants keep the old values.
pub(crate) fn updated(
    model: &ModelProto,
    parameters: &[Parameter],
    uses: &[ConstantUse],
) -> Result<ModelProto> {
    let mut model = model.clone();
    let graph = model.graph.get_or_insert_default();
    let current: HashMap<&str, &Array> = parameters.iter().map(|p| (&*p.name, &p.values)).collect();
    let mut replaced = HashMap::new();
    for tensor in &mut graph.initializer {
        // An unchanged tensor keeps its bytes, which in float64 have more digits than the parameter.
        if let Some(&values) = current.get(&*tensor.name)
            && tensor.to_array()? != *values
        {
            replaced.insert(tensor.name.clone(), tensor.clone());
            tensor.store(values.values().iter().map(|&value| value.into()))?;
        }
    }

    let uses: Vec<_> =
        uses.iter().filter_map(|used| Some((used, replaced.get(&used.initializer)?))).collect();
    if !uses.is_empty() {
        // The use may lie inside a function that other nodes call too.
        graph.node = inline(&graph.node, &model.functions)?.into_iter().map(Cow::into_owned).collect();
        copy_constants(graph, &uses)?;
        import_function_domains(&mut model);
    }
    Ok(model)
}

/// Imports the operator sets that the local functions use, as their nodes need once they are inlined.
pub(super) fn import_function_domains(model: &mut ModelProto) {
    for set in model.functions.iter().flat_map(|function| &function.opset_import) {
        if model.opset_import.iter().all(|known| known.domain != set.domain) {
            model.opset_import.push(set.clone());
        }
    }
}

/// Gives each use an initializer of its own, with the values of the tensor beside it.
fn copy_constants(graph: &mut GraphProto, uses: &[(&ConstantUse, &TensorProto)]) -> Result<()> {
    let names = graph.initializer.iter().map(|tensor| &tensor.name);
    let names = names.chain(graph.input.iter().map(|input| &input.name));
    let taken: HashSet<String> =
        names.chain(graph.node.iter().flat_map(|node| &node.output)).cloned().collect();
    for (number, &(used, old)) in uses.iter().enumerate() {
        let mut name = format!("{}.constant{number}", old.name);
        while taken.contains(&name) {
            name.push('_');
        }
        graph.node[used.node].input[used.input].clone_from(&name);
        let mut copy = TensorProto { name, data_type: used.element_type as i32, ..old.clone() };
        copy.store(old.elements(|value| value)?.into_iter())?;
        graph.initializer.push(copy);
    }
    Ok(())
}
