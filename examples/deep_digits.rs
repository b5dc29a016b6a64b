//! Trains three networks of 64 hidden layers on the UCI digits, and prints them side by side. In the plain
//! one the gradient loses its way. Skips carry it around the layers, and orthogonal weights carry it through.
//!
//! `cargo run --release --example deep_digits -- [auto|hardware|gpu|cpu|ADAPTER]`

use std::io::Read;

use anyhow::Result;
use nilgrad::{Array, Builder, Device, Loss, Model, Optimizer, Options, Trainer, Training, Value};

const WIDTH: usize = 32;
const DEPTH: usize = 64;
const EPOCHS: usize = 20;
const BATCH: usize = 64;
const PIXELS: usize = 64;
const SEED: u64 = 0;

/// Images, and the digit that each shows.
struct Digits {
    images: Array,
    labels: Array,
}

/// The digits to train on, and the fifth of them that is held out.
fn load() -> Result<[Digits; 2]> {
    let mut text = String::new();
    flate2::read::GzDecoder::new(&include_bytes!("../data/digits.csv.gz")[..]).read_to_string(&mut text)?;
    let parse = |line: &str| line.split(',').map(str::parse).collect::<Result<Vec<f32>, _>>();
    let mut rows = text.lines().skip(1).map(parse).collect::<Result<Vec<_>, _>>()?;
    fastrand::Rng::with_seed(SEED).shuffle(&mut rows);
    let (test, train) = rows.split_at(rows.len() / 5);
    Ok([train, test].map(|rows| Digits {
        // Pixels run from 0 to 16.
        images: Array::from_fn([rows.len(), PIXELS], |at| rows[at / PIXELS][at % PIXELS] / 16.0),
        labels: Array::from_fn([rows.len()], |row| rows[row][PIXELS]),
    }))
}

/// [`DEPTH`] blocks between two plain linear layers.
fn network(block: fn(&mut Builder, &str, Value) -> Value) -> Result<Model> {
    let mut b = Builder::new(SEED);
    let x = b.input("input", &[PIXELS]);
    let x = b.linear("stem", x, WIDTH);
    let x = (1..=DEPTH).fold(x, |x, number| block(&mut b, &format!("block{number}"), x));
    let y = b.linear("head", x, 10);
    Ok(b.finish(y)?)
}

/// ReLU layers with He's initialisation. With the default one, 64 of them learn nothing at all.
fn plain() -> Result<Model> {
    let default = network(|b, name, x| {
        let x = b.linear(name, x, WIDTH);
        b.relu(x)
    })?;
    let mut model = default.clone();
    for (name, values) in default.parameters().filter(|(name, _)| name.starts_with("block")) {
        // The default variance is 1 / (3 · inputs), and He's is 2 / inputs.
        let factor = if name.ends_with("weight") { 6.0_f32.sqrt() } else { 0.0 };
        model.set_parameter(name, Array::from_fn(values.shape(), |at| factor * values.values()[at]))?;
    }
    Ok(model)
}

fn orthogonal() -> Result<Model> {
    network(|b, name, x| {
        let x = b.orthogonal(name, x);
        b.max_min(x)
    })
}

fn trainer(device: &Device, model: &Model, data: &Digits) -> Result<Trainer> {
    let mut training = Training::new(Optimizer::Adam, 0.001);
    training.cosine_steps = Some((EPOCHS * data.images.rows().div_ceil(BATCH)) as u64);
    let mut trainer = Trainer::new(device, model, &Options::new(Loss::CrossEntropy, BATCH), &training)?;
    trainer.load_data(&data.images, &data.labels)?;
    Ok(trainer)
}

/// The largest entry of |WWᵀ − I| in any block.
fn distance_from_orthogonal(model: &Model) -> f64 {
    let mut largest: f64 = 0.0;
    for (_, weight) in model.parameters().filter(|(_, values)| values.shape() == [WIDTH, WIDTH]) {
        for (i, a) in weight.values().chunks(WIDTH).enumerate() {
            for (j, b) in weight.values().chunks(WIDTH).enumerate() {
                let dot: f64 = a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum();
                largest = largest.max((dot - f64::from(i == j)).abs());
            }
        }
    }
    largest
}

fn main() -> Result<()> {
    let device = Device::select(std::env::args().nth(1).as_deref().unwrap_or("auto"))?;
    let [train, test] = load()?;
    let mut trainers = Vec::new();
    for model in [plain()?, network(Builder::residual)?, orthogonal()?] {
        trainers.push(trainer(&device, &model, &train)?);
    }

    println!("Test accuracy at width {WIDTH} and depth {DEPTH}, on {}\n", device.info());
    println!("{:<14}{:>12}{:>12}{:>12}", "", "plain ReLU", "residual", "orthogonal");
    let mut random = fastrand::Rng::with_seed(SEED);
    let mut rows: Vec<usize> = (0..train.images.rows()).collect();
    for epoch in 1..=EPOCHS {
        random.shuffle(&mut rows);
        print!("epoch {epoch:<8}");
        for trainer in &mut trainers {
            rows.chunks(BATCH).try_for_each(|batch| trainer.step_on(batch))?;
            let accuracy = trainer.evaluate(&test.images, &test.labels)?.accuracy;
            print!("{:>11.1}%", 100.0 * accuracy.expect("cross-entropy has an accuracy"));
        }
        println!();
    }
    print!("{:<14}", "max |WWᵀ − I|");
    for trainer in &mut trainers {
        print!("{:>12.1e}", distance_from_orthogonal(&trainer.model()?));
    }
    println!();
    Ok(())
}
