//! Recipes, such as `mlp:256,128`: models that are described in a few words and built on the spot.

use std::collections::HashMap;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};

use super::ends::{End, Ends};
use crate::base::Array;
use crate::base::limits::{MAX_RECIPE_DEPTH, MAX_RECIPE_WEIGHTS};
use crate::data::schema::Schema;
use crate::model::Model;
use crate::model::builder::{Builder, Value};

/// However many blocks add to a sum, they start with about the variance of this many.
const UNDAMPED_BLOCKS: usize = 16;
/// The longest side that a convolutional network's last layer sees, and that its images get by default.
const HEAD_SIDE: usize = 8;
const IMAGE_SIDE: usize = 64;
const KEYS: [&str; 4] = ["width", "depth", "inputs", "outputs"];

/// A kind of network. A new one is a row of [`FAMILIES`] and a function.
#[derive(Debug)]
struct Family {
    name: &'static str,
    /// Whether the hidden widths can be listed one by one, in place of `width` and `depth`.
    takes_list: bool,
    /// Whether the activation works on pairs, so that a width must be even.
    pairs: bool,
    /// Whether each block adds to a running sum, which grows with their number.
    sums: bool,
    /// Whether it takes images, as `[channels, height, width]`, and not lists.
    convolves: bool,
    /// Adds the layers, given the hidden widths and the number of outputs.
    layers: fn(&mut Builder, Value, &[usize], usize) -> Value,
}

static FAMILIES: [Family; 4] = [
    Family { name: "mlp", takes_list: true, pairs: false, sums: false, convolves: false, layers: mlp },
    Family {
        name: "residual",
        takes_list: false,
        pairs: false,
        sums: true,
        convolves: false,
        layers: residual,
    },
    Family {
        name: "orthogonal",
        takes_list: false,
        pairs: true,
        sums: false,
        convolves: false,
        layers: orthogonal,
    },
    Family { name: "cnn", takes_list: true, pairs: false, sums: false, convolves: true, layers: cnn },
];

/// Linear layers with ReLU between them, and none after the last.
pub(crate) fn mlp(b: &mut Builder, mut x: Value, hidden: &[usize], outputs: usize) -> Value {
    for (number, &width) in (1..).zip(hidden) {
        x = b.linear(&format!("fc{number}"), x, width);
        x = b.relu(x);
    }
    b.linear(&format!("fc{}", hidden.len() + 1), x, outputs)
}

/// Blocks of x + tanh(Linear(x)).
pub(crate) fn residual_blocks(b: &mut Builder, x: Value, count: usize) -> Value {
    (1..=count).fold(x, |x, number| b.residual(&format!("block{number}"), x))
}

fn residual(b: &mut Builder, x: Value, hidden: &[usize], outputs: usize) -> Value {
    let x = b.linear("stem", x, hidden[0]);
    let x = residual_blocks(b, x, hidden.len());
    b.linear("head", x, outputs)
}

/// Blocks of MaxMin(x · Wᵀ) with an orthogonal W, which keep the length of a gradient.
fn orthogonal(b: &mut Builder, x: Value, hidden: &[usize], outputs: usize) -> Value {
    let mut x = b.linear("stem", x, hidden[0]);
    for number in 1..=hidden.len() {
        x = b.orthogonal(&format!("block{number}"), x);
        x = b.max_min(x);
    }
    b.linear("head", x, outputs)
}

/// Stages of convolution, batch norm, ReLU and pooling, and then dropout and a linear layer.
fn cnn(b: &mut Builder, mut x: Value, channels: &[usize], outputs: usize) -> Value {
    let halved = |b: &mut Builder, pool: &str, x: Value| {
        let window = [2, 3].map(|axis| b.shape(x).get(axis).map_or(1, |&side| side.min(2) as i64));
        b.op(pool, &[x], &[("kernel_shape", window.into()), ("strides", window.into())])
    };
    for (number, &width) in (1..).zip(channels) {
        x = b.convolution(&format!("conv{number}"), x, width, 1);
        x = b.batch_norm(&format!("bn{number}"), x);
        x = b.relu(x);
        x = halved(b, "MaxPool", x);
    }
    while b.shape(x).iter().skip(2).any(|&side| side > HEAD_SIDE) {
        x = halved(b, "AveragePool", x);
    }
    x = b.reshape(x, &[0, -1]);
    x = b.dropout(x, 0.25);
    b.linear("head", x, outputs)
}

/// Brings rows of this shape to `[channels, height, width]`.
fn channels_first(b: &mut Builder, x: Value, row: &[usize]) -> Result<Value> {
    Ok(match *row {
        [height, width] => b.reshape(x, &[0, 1, height as i64, width as i64]),
        [(5..), _, ..=4] => b.op("Transpose", &[x], &[("perm", [0, 3, 1, 2].into())]),
        [_, _, _] => x,
        _ => {
            bail!("cnn takes images, with a height and a width, but a row of the data has the shape {row:?}")
        }
    })
}

#[derive(Clone, Debug)]
pub(crate) struct Recipe {
    family: &'static Family,
    /// Never empty.
    hidden: Vec<usize>,
    inputs: Option<usize>,
    outputs: Option<usize>,
}

impl FromStr for Recipe {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, items) = text.split_once(':').unwrap_or((text, ""));
        let family = FAMILIES.iter().find(|family| family.name == name).with_context(|| {
            let known: Vec<_> = FAMILIES.iter().map(|family| family.name).collect();
            format!("there is no such file, and no recipe \"{name}\"; the recipes are {}", known.join(", "))
        })?;
        let mut list = Vec::new();
        let mut keys = HashMap::new();
        for item in items.split(',').filter(|_| !items.is_empty()) {
            let Some((key, value)) = item.split_once('=') else {
                list.push(size(item)?);
                continue;
            };
            let key = key.trim();
            ensure!(KEYS.contains(&key), "unknown key \"{key}\"; the keys are {}", KEYS.join(", "));
            ensure!(keys.insert(key, size(value)?).is_none(), "the key \"{key}\" is given twice");
        }
        let hidden = match (keys.get("width"), keys.get("depth")) {
            (Some(&width), Some(&depth)) if list.is_empty() => {
                ensure!(
                    depth <= MAX_RECIPE_DEPTH,
                    "the depth {depth} is over the limit of {MAX_RECIPE_DEPTH}"
                );
                ensure!(!family.pairs || width % 2 == 0, "the width must be even, since MaxMin sorts pairs");
                vec![width; depth]
            }
            (None, None) if family.takes_list && !list.is_empty() => list,
            _ if family.takes_list => {
                bail!("write either the hidden widths, as in {name}:256,128, or {name}:width=32,depth=64")
            }
            _ => bail!("write a width and a depth, as in {name}:width=32,depth=64"),
        };
        Ok(Self {
            family,
            hidden,
            inputs: keys.get("inputs").copied(),
            outputs: keys.get("outputs").copied(),
        })
    }
}

fn size(text: &str) -> Result<usize> {
    let size = text.trim().parse().ok().filter(|&size| size > 0);
    size.with_context(|| format!("\"{text}\" is not a whole number from 1 up"))
}

impl Recipe {
    pub(crate) fn convolves(&self) -> bool {
        self.family.convolves
    }

    /// What is known of the model before its data is read.
    pub(crate) fn schema(&self, has_images: bool) -> Schema {
        let longest_side = self.convolves().then_some(IMAGE_SIDE);
        let class_count = self.outputs.filter(|_| !has_images);
        Schema { longest_side, class_count, ..Schema::default() }
    }

    /// Builds the model. Its ends have the sizes that the keys give, or else the data's, or else
    /// the first and last hidden widths.
    pub(crate) fn build(&self, data: Option<Ends>, seed: u64) -> Result<Model> {
        let first = self.hidden[0];
        let last = self.hidden[self.hidden.len() - 1];
        let row = if self.convolves() { vec![3, IMAGE_SIDE, IMAGE_SIDE] } else { vec![first] };
        let data = data.unwrap_or(Ends { input: End::plain(row), output: End::plain(vec![last]) });
        let End { shape: input, scaling: input_scaling } = data.input.sized(self.inputs);
        let End { shape: output, scaling: output_scaling } = data.output.sized(self.outputs);
        let [inputs, outputs] = [&input, &output].map(|row| row.iter().product::<usize>());
        ensure!(inputs > 0 && outputs > 0, "the data's rows are empty");
        let (start, taps) = if self.convolves() { (3, 9.0) } else { (inputs, 1.0) };
        let widths = [&[start], &self.hidden[..], &[outputs]].concat();
        let weights: f64 = widths.windows(2).map(|pair| taps * pair[0] as f64 * pair[1] as f64).sum();
        ensure!(
            weights <= MAX_RECIPE_WEIGHTS as f64,
            "with {inputs} inputs and {outputs} outputs, the recipe is over the limit of {MAX_RECIPE_WEIGHTS} weights"
        );

        let mut b = Builder::new(seed);
        let mut x = b.input("input", &input);
        if self.convolves() {
            x = channels_first(&mut b, x, &input)?;
        } else if input.len() > 1 {
            x = b.reshape(x, &[0, -1]);
        }
        x = input_scaling.map_or(x, |scaling| scaling.standardise(&mut b, x));
        let mut y = (self.family.layers)(&mut b, x, &self.hidden, outputs);
        y = output_scaling.map_or(y, |scaling| scaling.restore(&mut b, y));
        if output.len() > 1 {
            let shape: Vec<i64> = std::iter::once(0).chain(output.iter().map(|&len| len as i64)).collect();
            y = b.reshape(y, &shape);
        }
        let model = b.finish(y)?;
        if self.family.sums { damped(&model, self.hidden.len()) } else { Ok(model) }
    }
}

/// Scales the blocks' weights down, so that their random start does not drown the input.
fn damped(model: &Model, blocks: usize) -> Result<Model> {
    let mut damped = model.clone();
    let factor = (UNDAMPED_BLOCKS as f32 / blocks as f32).sqrt().min(1.0);
    for (name, values) in model.parameters().filter(|(name, _)| name.starts_with("block")) {
        damped.set_parameter(name, Array::from_fn(values.shape(), |at| factor * values.values()[at]))?;
    }
    Ok(damped)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_blocks_of_a_deep_residual_network_start_smaller() {
        let peak = |recipe: &str, name| {
            let model = recipe.parse::<Recipe>().unwrap().build(None, 0).unwrap();
            model.parameter(name).unwrap().values().iter().fold(0.0, |peak, value| value.abs().max(peak))
        };
        let [shallow, deep] = ["residual:width=4,depth=16", "residual:width=4,depth=64"];
        assert_eq!(peak(deep, "block1.weight"), peak(shallow, "block1.weight") / 2.0);
        assert_eq!(peak(deep, "stem.weight"), peak(shallow, "stem.weight"));
    }
}
