//! Fits a trained model to other data.

use super::{Model, Selection};
use crate::base::text::quoted;
use crate::base::{Array, Error, Result};
use crate::model::initial::uniform;
use crate::model::onnx::edit::{self, Head};
use crate::model::onnx::proto::ModelProto;
use crate::model::onnx::tensor::checked_count;

impl Model {
    /// Gives the last weight layer new weights, for `outputs` outputs or channels. They start as those
    /// of [`Builder::linear`](crate::Builder::linear) do, under the old names.
    ///
    /// What follows the layer is removed, so that the output is its logits. Where that changes the shape, as
    /// pooling does, only a last softmax or sigmoid goes. It is an error if another parameter would be
    /// lost, and after an error the model is unchanged.
    pub fn replace_head(&mut self, outputs: usize, seed: u64) -> Result<()> {
        if outputs == 0 {
            return Err(Error::Options("a head needs at least one output".to_owned()));
        }
        if self.has_several_outputs() {
            return Err(Error::Model("the model has several outputs, and so no one head".to_owned()));
        }
        if !self.facts.selection.adapters.is_empty() {
            let mut merged = self.edited(self.current_proto()?, "the adapters cannot be merged")?;
            return merged.replace_head(outputs, seed).map(|()| *self = merged);
        }
        let head = Head::of(&self.graph)?;
        let mut proto = self.current_proto()?;
        edit::end_in_logits(&mut proto, &head)?;
        let (_, weight, axis) = &head.parameters[0];
        let bound = ((weight.iter().product::<usize>() / weight[*axis]) as f32).sqrt().recip();
        let mut random = fastrand::Rng::with_seed(seed);
        for (name, mut shape, axis) in head.parameters {
            shape[axis] = outputs;
            let count =
                checked_count(&shape).map_err(|why| Error::Limit(format!("the weight \"{name}\": {why}")))?;
            let values = Array::new(shape, uniform(&mut random, count, bound))?;
            edit::replace_initializer(proto.graph.get_or_insert_default(), &name, &values)?;
        }
        let edited =
            self.edited(proto, &format!("what follows \"{}\" cannot take {outputs} outputs", head.name))?;
        let lost = Vec::from_iter(
            self.parameters().map(|(name, _)| name).filter(|name| edited.parameter(name).is_none()),
        );
        if !lost.is_empty() {
            return Err(Error::Model(format!(
                "the last layer, \"{}\", is not the whole head: ending the model there would lose {}",
                head.name,
                quoted(lost)
            )));
        }
        *self = edited;
        Ok(())
    }

    /// Changes the shape of a row of the input, where the layers allow it. A ResNet, which ends in global
    /// pooling, takes images of any size. After an error the model is unchanged.
    pub fn set_input_shape(&mut self, row: &[usize]) -> Result<()> {
        if !checked_count(row).is_ok_and(|count| count > 0) {
            return Err(Error::Options(format!("rows of shape {row:?} are empty or too large")));
        }
        let mut proto = self.current_proto()?;
        let inputs = proto.graph.get_or_insert_default().input.iter_mut();
        inputs
            .filter(|input| input.name == self.input_name())
            .for_each(|input| edit::declare_row(input, row, false));
        let context =
            format!("the model takes rows of shape {:?}, and cannot take {row:?}", self.input_shape());
        let edited = self.edited(proto, &context)?;
        // An exporter writes adaptive pooling as one fixed window, which would miss a part of a larger image.
        if let Some(pool) =
            edit::global_pools(&self.graph).difference(&edit::global_pools(&edited.graph)).min()
        {
            return Err(Error::Model(format!(
                "{context}: the window of \"{pool}\" is fixed to the old size"
            )));
        }
        *self = edited;
        Ok(())
    }

    /// Lets the model end in y · deviation + mean.
    #[cfg(feature = "fit")]
    pub(crate) fn scale_output(&mut self, deviation: &Array, mean: &Array) -> Result<()> {
        let mut proto = self.current_proto()?;
        edit::append(proto.graph.get_or_insert_default(), [("Mul", deviation), ("Add", mean)])?;
        *self = self.edited(proto, "the output cannot be scaled")?;
        Ok(())
    }

    /// Imports an edited file, and corrects the shapes that it declares.
    fn edited(&self, mut proto: ModelProto, context: &str) -> Result<Self> {
        proto.graph.get_or_insert_default().value_info.clear();
        let refuse = |why: &dyn std::fmt::Display| Error::Model(format!("{context}: {why}"));
        let selection = Selection { adapters: Vec::new(), ..self.facts.selection.clone() };
        let mut edited = Self::with_selection(proto, selection, &[]).map_err(|error| refuse(&error))?;
        let [before, after] = [self, &edited].map(|model| &model.facts);
        // A reshape to a stored shape would move the new elements into the batch.
        if let (None, Some(why)) =
            (&before.summary.batch_reason, after.unbound.as_ref().or(after.summary.batch_reason.as_ref()))
        {
            return Err(refuse(why));
        }
        let rows = |model: &Self| {
            model
                .graph
                .outputs
                .first()
                .and_then(|output| model.graph.nodes[output.node].shape.first().copied())
        };
        if rows(self) != rows(&edited) {
            return Err(refuse(&"a reshape would change the number of rows"));
        }
        let rows = after.summary.outputs.clone();
        let has_lengths = after.signature.symbols().next().is_some();
        for output in &mut std::sync::Arc::make_mut(&mut edited.proto).graph.get_or_insert_default().output {
            if let Some(row) = rows.iter().find(|row| row.name == output.name) {
                edit::declare_row(output, &row.shape, has_lengths);
            }
        }
        Ok(edited)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::onnx::tests::{Sketch, counting, operations};

    fn shapes(model: &Model) -> Vec<(&str, &[usize])> {
        model.parameters().map(|(name, values)| (name, values.shape())).collect()
    }

    fn convolutional(ending: &str) -> Model {
        let sketch =
            Sketch::new(&[0, 3, 8, 8]).weight("k", &[4, 3, 3, 3]).weight("w", &[5, 4]).weight("b", &[5]);
        sketch.nodes(&format!("c = Conv x k; p = GlobalAveragePool c; {ending}")).load().unwrap()
    }

    #[test]
    fn a_new_head_replaces_only_the_last_layer_and_drops_its_softmax() {
        for layer in ["z = Gemm f w b transB=1", "t = Transpose w; m = MatMul f t; z = Add m b"] {
            let mut model = convolutional(&format!("f = Flatten p; {layer}; y = Softmax z"));
            let tuned = Array::from_fn([4, 3, 3, 3], |at| -(at as f32));
            model.set_parameter("k", tuned.clone()).unwrap();
            model.replace_head(7, 1).unwrap();
            let model = Model::from_onnx(&model.to_onnx().unwrap()).unwrap();
            assert_eq!(shapes(&model), [("k", &[4, 3, 3, 3][..]), ("w", &[7, 4]), ("b", &[7])]);
            assert_eq!((model.parameter("k"), model.output_shape()), (Some(&tuned), &[7][..]));
            let largest = model.parameter("w").unwrap().values().iter().fold(0.0, |a, b| b.abs().max(a));
            assert!((0.4..=0.5).contains(&largest), "{largest}");
            assert!(!operations(&model.graph).contains(&"Softmax".to_owned()));
        }
    }

    #[test]
    fn a_convolution_as_the_head_keeps_the_pooling_after_it_and_gives_logits() {
        for ending in ["y = Flatten p", "f = Flatten p; y = Softmax f", "f = Reshape p [-1,3]; y = Sigmoid f"]
        {
            let sketch = Sketch::new(&[0, 3, 8, 8]).weight("k", &[3, 3, 1, 1]).weight("b", &[3]);
            let mut model =
                sketch.nodes(&format!("c = Conv x k b; p = GlobalAveragePool c; {ending}")).load().unwrap();
            assert_eq!(model.summary().gives_probabilities, ending.contains(';'));
            model.replace_head(2, 0).unwrap();
            assert_eq!(shapes(&model), [("k", &[2, 3, 1, 1][..]), ("b", &[2])]);
            assert_eq!((model.output_shape(), model.summary().gives_probabilities), (&[2][..], false));
        }
    }

    #[test]
    fn a_head_that_cannot_be_replaced_is_named_and_left() {
        for (nodes, cause) in [
            ("h = MatMul x w; y = MatMul h w", "shares or computes"),
            ("h = MatMul x w; y = Reshape h [0,2,2]", "cannot take 3 outputs"),
            ("y = Add x w0", "no weight layer"),
            ("h = MatMul x w; y = LayerNormalization h w0", "would lose \"w0\""),
        ] {
            let mut model =
                Sketch::new(&[0, 4]).weight("w", &[4, 4]).weight("w0", &[4]).nodes(nodes).load().unwrap();
            let before = model.to_onnx().unwrap();
            let error = model.replace_head(3, 0).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
            assert!(model.to_onnx().unwrap() == before);
        }
    }

    #[test]
    fn global_pooling_lets_the_image_size_change() {
        let mut model = convolutional("f = Flatten p; y = Gemm f w b transB=1");
        model.set_input_shape(&[3, 5, 12]).unwrap();
        let model = Model::from_onnx(&model.to_onnx().unwrap()).unwrap();
        assert_eq!((model.input_shape(), model.output_shape()), (&[3, 5, 12][..], &[5][..]));
        assert_eq!(model.parameter("w"), Some(&counting(&[5, 4])));
    }

    #[test]
    fn a_size_that_the_layers_fix_is_refused() {
        let pooled = "p = MaxPool x kernel_shape=4,4 strides=5,5; t = Tile p [1,1,4,4]; f = Flatten t";
        for flatten in ["f = Flatten x", "f = Reshape x [-1,16]", pooled] {
            let sketch = Sketch::new(&[0, 1, 4, 4]).weight("w", &[16, 2]);
            let mut model = sketch.nodes(&format!("{flatten}; y = MatMul f w")).load().unwrap();
            let error = model.set_input_shape(&[1, 8, 8]).unwrap_err().to_string();
            assert!(error.contains("[1, 4, 4], and cannot take [1, 8, 8]"), "{error}");
        }
    }
}
