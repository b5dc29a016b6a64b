//! The steps of `train_vulkan.c` through the Rust library, from host arrays and on a device of nilgrad's own.
//! It takes the same arguments, and `scripts/check-c` expects the same output and the same file from both.

use nilgrad::fit::ModelSource;
use nilgrad::{Array, Device, Loss, Optimizer, Options, Trainer, Training};

const ROWS: usize = 128;
const BATCHES: usize = 8;
const FRAMES: usize = 200;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let trained = arguments.next().ok_or("usage: train_in_rust TRAINED.onnx [MODEL.onnx]")?;
    let source = arguments.next().unwrap_or_else(|| "mlp:32,32,inputs=3,outputs=2".to_owned());
    let model = ModelSource::parse(source)?.load()?;
    let input_width: usize = model.input_shape().iter().product();
    let output_width: usize = model.output_shape().iter().product();

    let mut random = 1_u32;
    let batches = [(); BATCHES].map(|()| {
        let inputs = Array::from_fn([&[ROWS], model.input_shape()].concat(), |_| {
            random = random.wrapping_mul(1664525).wrapping_add(1013904223);
            (random >> 16) as f32 / 65536.0
        });
        let targets = Array::from_fn([&[ROWS], model.output_shape()].concat(), |at| {
            let x = &inputs.values()[at / output_width * input_width..];
            let column = at % output_width;
            x[column % input_width] * x[(column + 1) % input_width]
        });
        (inputs, targets)
    });

    let training = Training::new(Optimizer::Adam, 0.01);
    let mut trainer = Trainer::new(&Device::gpu()?, &model, &Options::new(Loss::Mse, ROWS), &training)?;
    for number in 0..FRAMES {
        let (inputs, targets) = &batches[number % BATCHES];
        trainer.step(inputs, targets)?;
        let loss = trainer.progress()?.loss.ok_or("the loss is not finite")?;
        if number == 0 || number % 25 == 24 {
            println!("frame {}: loss {loss:.8}", number + 1);
        }
    }
    Ok(trainer.model()?.save(trained)?)
}
