//! A first gradient: builds a small network, solves for its gradient on the GPU, and checks it.
//!
//! Run it with `cargo run --example gradient`.

use nilgrad::{Array, Builder, Device, Loss, Options, Solver};

fn main() -> anyhow::Result<()> {
    let mut b = Builder::new(0);
    let x = b.input("x", &[2]);
    let h = b.linear("hidden", x, 16);
    let h = b.tanh(h);
    let y = b.linear("out", h, 2);
    let model = b.finish(y)?;

    // Exclusive or.
    let input = Array::new([4, 2], [0.0, 0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0])?;
    let classes = Array::new([4], [0.0, 1.0, 1.0, 0.0])?;

    let device = Device::gpu()?;
    let mut solver = Solver::new(&device, &model, &Options::new(Loss::CrossEntropy, 4))?;
    let gradients = solver.gradients(&input, &classes)?;
    println!("Loss on {}: {}", device.info(), gradients.loss());
    for (name, gradient) in gradients.iter() {
        let norm = gradient.values().iter().map(|value| value * value).sum::<f32>().sqrt();
        println!("  {name} {:?} has a gradient of norm {norm:.4}", gradient.shape());
    }

    let check = solver.check(&input, &classes)?;
    anyhow::ensure!(check.passed, "{} is off by {}", check.worst_tensor, check.relative_error);
    println!("The CPU agrees in f64, to {:.1e}.", check.relative_error);
    Ok(())
}
