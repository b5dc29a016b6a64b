//! Criterion benchmarks of whole steps, and of single kernels, on the GPU and the CPU path.

use criterion::{Criterion, Throughput};
use nilgrad::fit::ModelSource;
use nilgrad::{
    Array, Builder, Device, HashGrid, Loss, Model, NormalLoss, Optimizer, Options, Solver, Trainer, Training,
    Value,
};

/// A model's name, its batch, its input's width and its layers.
type Case = (&'static str, usize, usize, fn(&mut Builder, Value) -> Value);

/// Models of one operation, whose time is that of one kind of kernel.
const KERNELS: [Case; 5] = [
    ("square product", 512, 512, |b, x| b.linear("layer", x, 512)),
    ("narrow product", 65_536, 16, |b, x| b.linear("layer", x, 16)),
    ("ragged product", 193, 127, |b, x| b.linear("layer", x, 67)),
    ("map", 1024, 1024, |b, x| b.gelu(x)),
    ("fold", 1024, 1024, |b, x| b.layer_norm("norm", x)),
];

/// A model's name, its batch, and the model.
type Timed = (String, usize, Model);

fn kernel((name, batch, width, layers): Case) -> nilgrad::Result<Timed> {
    let mut builder = Builder::new(0);
    let input = builder.input("input", &[width]);
    let output = layers(&mut builder, input);
    Ok((name.to_owned(), batch, builder.finish(output)?))
}

fn workload(source: ModelSource) -> nilgrad::Result<Timed> {
    let model = source.load()?;
    Ok((source.to_string(), source.default_batch(&model), model))
}

fn measure(
    criterion: &mut Criterion,
    group: &str,
    cases: impl IntoIterator<Item = nilgrad::Result<Timed>>,
    devices: &[Device],
) -> anyhow::Result<()> {
    let mut group = criterion.benchmark_group(group);
    group.sample_size(10);
    let mut random = fastrand::Rng::with_seed(0);
    for case in cases {
        let (name, batch, model) = case?;
        let [x, y] = [model.input_shape()[0], model.output_shape()[0]]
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

/// A training step of a hash grid with 2¹⁹ entries a level, with the dense update, the sparse one, and that with the eikonal loss.
fn measure_updates(criterion: &mut Criterion, devices: &[Device]) -> anyhow::Result<()> {
    const ROWS: usize = 4096;
    let (mut b, mut grid) = (Builder::new(0), HashGrid::new(2048));
    grid.table_size = 1 << 19;
    let point = b.input("point", &[3]);
    let mut h = b.hash_grid("grid", point, &grid);
    for name in ["fc1", "fc2"] {
        h = b.linear(name, h, 64);
        h = b.relu(h);
    }
    let colour = b.linear("fc3", h, 3);
    let (model, mut random) = (b.finish(colour)?, fastrand::Rng::with_seed(0));
    let [x, y] = [0; 2].map(|_| Array::from_fn([ROWS, 3], |_| random.f32()));
    let mut group = criterion.benchmark_group("update");
    group.sample_size(10);
    for device in devices {
        for (name, sparse, eikonal) in
            [("dense", false, None), ("sparse", true, None), ("eikonal", true, Some(0.1))]
        {
            let (mut options, mut adam) =
                (Options::new(Loss::Mse, ROWS), Training::new(Optimizer::Adam, 0.01));
            (options.normal_loss, adam.sparse) = (eikonal.map(NormalLoss::Eikonal), sparse);
            let mut trainer = Trainer::new(device, &model, &options, &adam)?;
            group.bench_function(format!("{name}/{}", device.info().backend), |b| {
                b.iter(|| trainer.step(&x, &y).and_then(|()| trainer.progress()).expect("a step"))
            });
        }
    }
    Ok(())
}

fn main() -> anyhow::Result<()> {
    let devices = [Device::gpu()?, Device::cpu()];
    println!("adapter: {}", devices[0].info());
    let mut criterion = Criterion::default().configure_from_args();
    measure(&mut criterion, "kernel", KERNELS.map(kernel), &devices)?;
    measure(&mut criterion, "step", ModelSource::workloads().into_iter().map(workload), &devices)?;
    measure_updates(&mut criterion, &devices)?;
    criterion.final_summary();
    Ok(())
}
