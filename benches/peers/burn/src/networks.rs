//! The workloads, each as a function that runs the forward pass and gives the loss.

use burn::tensor::activation::{gelu, relu};
use burn::tensor::ops::ConvOptions;
use burn::tensor::{Device, Distribution, Tensor, module};

const NORMAL: Distribution = Distribution::Normal(0.0, 1.0);

pub struct Network {
    pub loss: Box<dyn Fn() -> Tensor<1>>,
    pub first_bias: Tensor<1>,
}

struct Layer<const D: usize>(Tensor<D>, Tensor<1>);

impl<const D: usize> Layer<D> {
    fn new(shape: [usize; D], outputs: usize, device: &Device) -> Self {
        let bound = ((shape.iter().product::<usize>() / outputs) as f64).powf(-0.5);
        let uniform = Distribution::Uniform(-bound, bound);
        let bias = Tensor::random([outputs], uniform, device).require_grad();
        Self(Tensor::random(shape, uniform, device).require_grad(), bias)
    }
}

impl Layer<1> {
    fn norm(&self, x: Tensor<3>) -> Tensor<3> {
        module::layer_norm(x, self.0.clone(), Some(self.1.clone()), 1e-5)
    }
}

impl Layer<2> {
    fn linear<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        module::linear(x, self.0.clone(), Some(self.1.clone()))
    }
}

impl Layer<4> {
    fn conv(&self, x: Tensor<4>, stride: usize) -> Tensor<4> {
        let options = ConvOptions::new([stride; 2], [1; 2], [1; 2], 1);
        module::conv2d(x, self.0.clone(), Some(self.1.clone()), options)
    }
}

pub fn dense(widths: &[usize], batch: usize, residual: bool, device: &Device) -> Network {
    let input = Tensor::<2>::random([batch, widths[0]], NORMAL, device);
    let target = Tensor::<2>::random([batch, widths[widths.len() - 1]], NORMAL, device);
    let layers: Vec<_> = widths.windows(2).map(|w| Layer::new([w[0], w[1]], w[1], device)).collect();
    let first_bias = layers[0].1.clone();
    let loss = move || {
        let mut x = input.clone();
        for (index, layer) in layers.iter().enumerate() {
            let z = layer.linear(x.clone());
            x = match (residual, index + 1 == layers.len()) {
                (true, _) => x + z.tanh(),
                (false, false) => relu(z),
                (false, true) => z,
            };
        }
        (x - target.clone()).square().mean()
    };
    Network { loss: Box::new(loss), first_bias }
}

pub fn conv(device: &Device) -> Network {
    let input = Tensor::<4>::random([16, 3, 32, 32], NORMAL, device);
    let target = Tensor::<2>::random([16, 10], NORMAL, device);
    let stages = [(3, 32, 1), (32, 64, 2), (64, 128, 2)]
        .map(|(a, b, stride)| ([a, b, b].map(|from| Layer::new([b, from, 3, 3], b, device)), stride));
    let head = Layer::new([128, 10], 10, device);
    let first_bias = stages[0].0[0].1.clone();
    let loss = move || {
        let mut x = input.clone();
        for ([entry, first, second], stride) in &stages {
            x = relu(entry.conv(x, *stride));
            x = relu(x.clone() + second.conv(relu(first.conv(x, 1)), 1));
        }
        let pooled = module::adaptive_avg_pool2d(x, [1, 1]).reshape([16, 128]);
        (head.linear(pooled) - target.clone()).square().mean()
    };
    Network { loss: Box::new(loss), first_bias }
}

pub fn attention(device: &Device) -> Network {
    let input = Tensor::<3>::random([4, 128, 256], NORMAL, device);
    let target = Tensor::<3>::random([4, 128, 256], NORMAL, device);
    let sizes = [[256, 256], [256, 256], [256, 256], [256, 256], [256, 1024], [1024, 256]];
    let blocks = [(); 4].map(|()| {
        ([(); 2].map(|()| Layer::new([256], 256, device)), sizes.map(|s| Layer::new(s, s[1], device)))
    });
    let first_bias = blocks[0].0[0].1.clone();
    let loss = move || {
        let mut x = input.clone();
        for ([before, between], [query, key, value, out, up, down]) in &blocks {
            let normed = before.norm(x.clone());
            let [q, k, v] = [query, key, value]
                .map(|l| l.linear(normed.clone()).reshape([4, 128, 4, 64]).swap_dims(1, 2));
            let mixed = module::attention(q, k, v, None, None, Default::default());
            x = x + out.linear(mixed.swap_dims(1, 2).reshape([4, 128, 256]));
            x = x.clone() + down.linear(gelu(up.linear(between.norm(x))));
        }
        (x - target.clone()).square().mean()
    };
    Network { loss: Box::new(loss), first_bias }
}
