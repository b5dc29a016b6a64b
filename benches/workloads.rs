//! Criterion benchmarks of whole steps, and of single kernels, on the GPU and the CPU path.

use criterion::{Criterion, Throughput};
use nilgrad::{Array, Builder, Device, Loss, Options, Solver, Value};

/// A model's name, its batch, its input's width and its layers.
type Case = (&'static str, usize, usize, fn(&mut Builder, Value) -> Value);

const STEPS: [Case; 4] = [
    ("tiny", 16_384, 32, |b, x| chain(b, x, &[64, 64, 64, 3])),
    ("mnist", 128, 784, |b, x| chain(b, x, &[256, 128, 10])),
    ("wide", 512, 1024, |b, x| chain(b, x, &[1024; 4])),
    ("deep", 64, 64, |b, x| {
        (0..128).fold(x, |x, block| {
            let z = b.linear(&format!("block{block}"), x, 64);
            let t = b.tanh(z);
            b.add(x, t)
        })
    }),
];

/// Models of one operation, whose time is that of one kind of kernel.
const KERNELS: [Case; 5] = [
    ("square product", 512, 512, |b, x| b.linear("layer", x, 512)),
    ("narrow product", 65_536, 16, |b, x| b.linear("layer", x, 16)),
    ("ragged product", 193, 127, |b, x| b.linear("layer", x, 67)),
    ("map", 1024, 1024, |b, x| b.gelu(x)),
    ("fold", 1024, 1024, |b, x| b.layer_norm("norm", x)),
];

fn chain(b: &mut Builder, x: Value, widths: &[usize]) -> Value {
    widths.iter().enumerate().fold(x, |x, (layer, &width)| {
        let x = if layer > 0 { b.relu(x) } else { x };
        b.linear(&format!("layer{layer}"), x, width)
    })
}

fn measure(criterion: &mut Criterion, group: &str, cases: &[Case], devices: &[Device]) -> anyhow::Result<()> {
    let mut group = criterion.benchmark_group(group);
    group.sample_size(10);
    let mut random = fastrand::Rng::with_seed(0);
    for &(name, batch, width, layers) in cases {
        let mut builder = Builder::new(0);
        let input = builder.input("input", &[width]);
        let output = layers(&mut builder, input);
        let model = builder.finish(output)?;
        let [x, y] = [width, model.output_shape()[0]]
            .map(|width| Array::from_fn([batch, width], |_| random.f32() - 0.5));
        let mut options = Options::new(Loss::Mse, batch);
        // With no weights, the input's gradient is all there is to form.
        options.input_gradient = model.parameters().next().is_none();
        group.throughput(Throughput::Elements(batch as u64));
        for device in devices {
            let mut solver = Solver::new(device, &model, &options)?;
            let check = solver.check(&x, &y)?;
            anyhow::ensure!(check.passed, "{name} is wrong on {}: {check:?}", device.info());
            group.bench_function(format!("{name}/{}", device.info().backend), |b| {
                b.iter(|| solver.repeat().expect("a step"))
            });
        }
    }
    Ok(())
}

fn main() -> anyhow::Result<()> {
    let devices = [Device::gpu()?, Device::cpu()];
    println!("adapter: {}", devices[0].info());
    let mut criterion = Criterion::default().configure_from_args();
    measure(&mut criterion, "kernel", &KERNELS, &devices)?;
    measure(&mut criterion, "step", &STEPS, &devices)?;
    criterion.final_summary();
    Ok(())
}
