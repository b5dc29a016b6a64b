//! Mixed precision: what it stores in f16, and how the loss scale keeps gradients within that.

use super::case::Case;
use super::net::{Net, chain};
use super::{CLASSES, gpu};
use crate::graph::Op;
use crate::{Array, Builder, Device, Loss, Optimizer, Options, Precision, Trainer, Training};

const MIXED: f64 = 1e-2;

fn mixed(case: &Case) -> Case {
    case.with(|options| options.precision = Precision::Mixed)
}

#[test]
fn gradients_are_as_near_as_the_check_expects_and_take_less_memory() {
    let case = chain(&[8, 136, 136, 136, 4], "Relu", 40);
    for class in CLASSES {
        let case = case.with(|options| options.kernels_for = Some(class));
        let mut solver = mixed(&case).solver(gpu());
        let check = solver.check(&case.input, &case.target).unwrap();
        let expected = check.expected_error.unwrap();
        assert!(check.passed && (1e-5..2e-3).contains(&expected), "{check:?}");
        assert!((expected / 4.0..expected * 4.0).contains(&check.relative_error), "{check:?}");
    }
    let tall = case.with(|options| options.batch = 10_000);
    let [half, full] = [mixed(&tall), tall].map(|case| case.solver(gpu()).statistics().device_bytes);
    assert!(3 * half < 2 * full, "{half} of {full}");
}

#[test]
fn the_size_of_the_loss_does_not_matter() {
    let case = chain(&[8, 16, 16, 4], "Tanh", 9).with(|options| options.loss = Loss::OutputGradient);
    let mut solver = mixed(&case).solver(gpu());
    for size in [1e-20, 1.0, 1e20] {
        let target = Array::from_fn(case.target.shape(), |at| size * case.target.values()[at]);
        let case = Case { target, ..case.clone() };
        case.run(&mut solver).assert_close(&case.exact(), MIXED, &format!("at {size:e}"));
    }
}

/// Its gradient grows 10,000 times across the last layer.
fn steep() -> crate::Model {
    let mut b = Builder::new(0);
    let x = b.input("x", &[4]);
    let hidden = b.linear("first", x, 8);
    let hidden = b.tanh(hidden);
    let weight = b.parameter("last", Array::from_fn([8, 3], |at| 1e4 * (at as f32).sin()));
    let y = b.matmul(hidden, weight);
    b.finish(y).unwrap()
}

fn steep_batch() -> [Array; 2] {
    [4, 3].map(|width| Array::from_fn([6, width], |at| (at as f32).cos()))
}

#[test]
fn a_solver_lowers_the_scale_until_nothing_overflows() {
    let options = Options { precision: Precision::Mixed, ..Options::new(Loss::Mse, 6) };
    let [x, y] = steep_batch();
    let mut solver = crate::Solver::new(gpu(), &steep(), &options).unwrap();
    let batch = solver.variants.batch(&(&x).into(), &(&y).into()).unwrap();
    pollster::block_on(solver.solve(&batch)).unwrap();
    assert!(solver.halvings > 0.0);
    assert!(solver.check(&x, &y).unwrap().passed);
}

#[test]
fn a_trainer_skips_the_steps_that_overflow_and_resumes_with_its_scale() {
    let options = Options { precision: Precision::Mixed, ..Options::new(Loss::Mse, 6) };
    let [x, y] = steep_batch();
    let new = || Trainer::new(gpu(), &steep(), &options, &Training::new(Optimizer::Adam, 1e-6)).unwrap();
    let mut trainer = new();
    let mut resumed = new();
    let folder = tempfile::tempdir().unwrap();
    (0..10).for_each(|_| trainer.step(&x, &y).unwrap());
    let skipped = trainer.progress().unwrap().skipped_steps;
    assert!((1..8).contains(&skipped), "{skipped}");
    trainer.save_checkpoint(folder.path().join("state"), "").unwrap();
    resumed.load_checkpoint(folder.path().join("state")).unwrap();
    for trainer in [&mut trainer, &mut resumed] {
        trainer.step(&x, &y).unwrap();
        assert_eq!(trainer.progress().unwrap().skipped_steps, skipped);
    }
    assert_eq!(trainer.predict(&x).unwrap(), resumed.predict(&x).unwrap());
}

#[test]
fn an_index_that_a_product_computes_stays_exact() {
    let (mut net, x) = Net::new(0, &[1, 2]);
    let whole = net.apply("Floor", &[x]);
    let identity = net.op(Op::Constant(Array::new([2, 2], [1.0, 0.0, 0.0, 1.0]).unwrap()), &[]);
    let table = net.weight(&[1, 5000]);
    let index = net.op(Op::MatMul, &[whole, identity]);
    let picked = net.op(Op::Gather(1), &[table, index]);
    let mut case =
        net.case("a computed index", picked, Loss::Mse, 2).with(|options| options.input_gradient = false);
    case.input = Array::new([2, 2], [4097.0, 2049.0, 3001.0, 4999.0]).unwrap();
    mixed(&case).on(gpu()).assert_close(&case.exact(), 1e-6, &case.name);
}

#[test]
fn a_device_without_f16_says_so() {
    let case = mixed(&chain(&[3, 4], "Relu", 2));
    let lent = Device::from_wgpu(&super::app::app().device, &super::app::app().queue).unwrap();
    for device in [Device::cpu(), lent] {
        let error = case.try_solver(&device).unwrap_err().to_string();
        assert!(error.contains("mixed precision needs a GPU with f16"), "{error}");
    }
}
