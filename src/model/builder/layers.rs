//! The builder's layers: operations that bring parameters, or are nilgrad's own.

use super::{Attribute, Builder, Value};
use crate::base::{Array, Error};
use crate::model::initial::uniform;
use crate::model::onnx::tensor::checked_count;

impl Builder {
    /// x · Wᵀ + b on the last axis, with the parameters `name.weight` (`[outputs, inputs]`) and `name.bias`.
    /// They start uniform within ±1/√inputs, as in PyTorch. The same `name` again shares them.
    pub fn linear(&mut self, name: &str, x: Value, outputs: usize) -> Value {
        let inputs = self.width(x);
        let bound = (inputs as f32).sqrt().recip();
        let uniform = |random: &mut fastrand::Rng, count| uniform(random, count, bound);
        let weight = self.layer_parameter(&format!("{name}.weight"), &[outputs, inputs], uniform);
        let bias = self.layer_parameter(&format!("{name}.bias"), &[outputs], uniform);
        if self.shape(x).len() == 2 {
            return self.node(name, "Gemm", &[x, weight, bias], vec![Attribute::Int(1).named("transB")]);
        }
        let transposed = self.op("Transpose", &[weight], &[]);
        let product = self.node(name, "MatMul", &[x, transposed], Vec::new());
        self.add(product, bias)
    }

    /// A padded 3 × 3 convolution, with parameters as those of [`Builder::linear`].
    #[cfg(feature = "fit")]
    pub(crate) fn convolution(&mut self, name: &str, x: Value, channels: usize, stride: i64) -> Value {
        let inputs = self.shape(x).get(1).copied().unwrap_or(1);
        let uniform =
            |random: &mut fastrand::Rng, count| uniform(random, count, (9.0 * inputs as f32).sqrt().recip());
        let weight = self.layer_parameter(&format!("{name}.weight"), &[channels, inputs, 3, 3], uniform);
        let bias = self.layer_parameter(&format!("{name}.bias"), &[channels], uniform);
        let settings =
            vec![Attribute::from([1; 4]).named("pads"), Attribute::from([stride; 2]).named("strides")];
        self.node(name, "Conv", &[x, weight, bias], settings)
    }

    /// Normalises the last axis, then applies the parameters `name.weight` and `name.bias`, which start as
    /// ones and zeros. The same `name` again shares them.
    pub fn layer_norm(&mut self, name: &str, x: Value) -> Value {
        let shape = [self.width(x)];
        let scale = self.layer_parameter(&format!("{name}.weight"), &shape, |_, count| vec![1.0; count]);
        let shift = self.layer_parameter(&format!("{name}.bias"), &shape, |_, count| vec![0.0; count]);
        self.node(name, "LayerNormalization", &[x, scale, shift], Vec::new())
    }

    /// Normalises each channel on axis 1, then applies the parameters `name.weight` and `name.bias`. It has
    /// PyTorch's defaults, and learns its statistics only in [`Mode::Train`](crate::Mode).
    pub fn batch_norm(&mut self, name: &str, x: Value) -> Value {
        let shape = [self.shape(x).get(1).copied().unwrap_or(1)];
        let parts = [("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0)];
        let parts = parts.map(|(part, first)| {
            self.layer_parameter(&format!("{name}.{part}"), &shape, |_, count| vec![first; count])
        });
        self.node(name, "BatchNormalization", &[&[x], &parts[..]].concat(), Vec::new())
    }

    /// In [`Mode::Train`](crate::Mode), zeroes this share of the elements and scales the rest up.
    pub fn dropout(&mut self, x: Value, ratio: f32) -> Value {
        let ratio = self.constant(Array::from_fn([], |_| ratio));
        self.op("Dropout", &[x, ratio], &[])
    }

    /// x + tanh(linear(x)), a block whose skip gives the gradient a path around it.
    pub fn residual(&mut self, name: &str, x: Value) -> Value {
        let linear = self.linear(name, x, self.width(x));
        let change = self.tanh(linear);
        self.add(x, change)
    }

    /// x · Wᵀ with a square, orthogonal `name.weight` and no bias. A [`Trainer`](crate::Trainer)
    /// keeps it orthogonal, so it changes no gradient's length. It starts as the identity: many
    /// random rotations with activations between them would scramble the input.
    pub fn orthogonal(&mut self, name: &str, x: Value) -> Value {
        let width = self.width(x);
        let weight_name = format!("{name}.weight");
        let weight = self.layer_parameter(&weight_name, &[width, width], |_, count| {
            (0..count).map(|at| f32::from(at / width == at % width)).collect()
        });
        self.orthogonal.insert(weight_name);
        let transposed = self.op("Transpose", &[weight], &[]);
        self.node(name, "MatMul", &[x, transposed], Vec::new())
    }

    /// Sorts each pair of neighbours along the last axis, the larger first. As it only reorders,
    /// this activation keeps the length of both values and gradients.
    pub fn max_min(&mut self, x: Value) -> Value {
        self.op("MaxMin", &[x], &[])
    }

    pub(super) fn width(&self, x: Value) -> usize {
        self.shape(x).last().copied().unwrap_or(1)
    }

    /// A layer's parameter: the one that has this name already, or a new one.
    pub(super) fn layer_parameter(
        &mut self,
        name: &str,
        shape: &[usize],
        draw: impl Fn(&mut fastrand::Rng, usize) -> Vec<f32>,
    ) -> Value {
        if let Some(&shared) = self.layers.get(name) {
            return self.define(name, |b| match b.shape(shared) {
                found if found == shape => Ok(()),
                found => Err(Error::Shape {
                    what: format!("the shared weight \"{name}\""),
                    expected: shape.to_vec(),
                    found: found.to_vec(),
                }),
            });
        }
        if let Err(why) = checked_count(shape) {
            return self.define(name, |_| Err(Error::Limit(format!("the weight \"{name}\": {why}"))));
        }
        let drawn = draw(&mut self.random, shape.iter().product());
        let values = Array::from_fn(shape, |at| drawn[at]);
        let value = self.parameter(name, values);
        self.layers.insert(name.to_owned(), value);
        value
    }
}
