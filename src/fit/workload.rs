//! The benchmark workloads.

use super::recipe::{mlp, residual_blocks};
use crate::base::{Array, Result};
use crate::model::Model;
use crate::model::builder::{Builder, Value};

/// A model with the batch size that it is timed at.
#[derive(Debug)]
pub(crate) struct Workload {
    pub name: &'static str,
    pub batch: usize,
    /// The shape of a row of the input.
    row: &'static [usize],
    layers: fn(&mut Builder, Value) -> Value,
}

/// How many of them, from the first on, are dense networks.
pub(crate) const DENSE: usize = 4;

pub(crate) static WORKLOADS: [Workload; 6] = [
    Workload { name: "tiny", batch: 16_384, row: &[32], layers: |b, x| mlp(b, x, &[64; 3], 3) },
    Workload { name: "mnist", batch: 128, row: &[784], layers: |b, x| mlp(b, x, &[256, 128], 10) },
    Workload { name: "wide", batch: 512, row: &[1024], layers: |b, x| mlp(b, x, &[1024; 3], 1024) },
    Workload { name: "deep", batch: 64, row: &[64], layers: |b, x| residual_blocks(b, x, 128) },
    Workload { name: "conv", batch: 16, row: &[3, 32, 32], layers: residual_stages },
    Workload {
        name: "attention",
        batch: 4,
        row: &[128, 256],
        layers: |b, x| (1..=4).fold(x, |x, n| transformer_block(b, x, n)),
    },
];

fn residual_stages(b: &mut Builder, mut x: Value) -> Value {
    for (stage, (channels, stride)) in (1..).zip([(32, 1), (64, 2), (128, 2)]) {
        let entry = b.convolution(&format!("stage{stage}.entry"), x, channels, stride);
        let entry = b.relu(entry);
        let first = b.convolution(&format!("stage{stage}.first"), entry, channels, 1);
        let first = b.relu(first);
        let second = b.convolution(&format!("stage{stage}.second"), first, channels, 1);
        let sum = b.add(entry, second);
        x = b.relu(sum);
    }
    let pooled = b.op("GlobalAveragePool", &[x], &[]);
    let flat = b.reshape(pooled, &[0, 128]);
    b.linear("head", flat, 10)
}

fn transformer_block(b: &mut Builder, x: Value, number: usize) -> Value {
    let name = |part: &str| format!("block{number}.{part}");
    let normal = b.layer_norm(&name("norm1"), x);
    let [query, key, value] =
        [("query", [0, 2, 1, 3]), ("key", [0, 2, 3, 1]), ("value", [0, 2, 1, 3])].map(|(part, order)| {
            let all = b.linear(&name(part), normal, 256);
            let heads = b.reshape(all, &[0, 128, 4, 64]);
            b.op("Transpose", &[heads], &[("perm", order.into())])
        });
    let scores = b.matmul(query, key);
    let scale = b.constant(Array::from_fn([], |_| 0.125));
    let scaled = b.mul(scores, scale);
    let weights = b.softmax(scaled, -1);
    let mixed = b.matmul(weights, value);
    let by_token = b.op("Transpose", &[mixed], &[("perm", [0, 2, 1, 3].into())]);
    let joined = b.reshape(by_token, &[0, 128, 256]);
    let change = b.linear(&name("out"), joined, 256);
    let x = b.add(x, change);

    let normal = b.layer_norm(&name("norm2"), x);
    let hidden = b.linear(&name("up"), normal, 1024);
    let hidden = b.gelu(hidden);
    let change = b.linear(&name("down"), hidden, 256);
    b.add(x, change)
}

impl Workload {
    pub(crate) fn build(&self, seed: u64) -> Result<Model> {
        let mut b = Builder::new(seed);
        let x = b.input("input", self.row);
        let y = (self.layers)(&mut b, x);
        b.finish(y)
    }
}
