//! Plans that keep within a limit on memory or on bindings, and give the gradients of those that have none.

use super::app::App;
use super::case::{Case, Results, SINGLE};
use super::net::{Net, uniform};
use super::{devices, gpu};
use crate::graph::Op;
use crate::{
    Array, Builder, Device, Error, Loss, Mode, Model, Optimizer, Options, Solver, Trainer, Training,
};

/// 16 blocks with a norm and dropout, on one long row.
fn deep() -> Case {
    let (mut net, mut x) = Net::new(0, &[1, 512, 8]);
    for block in 0..16 {
        let normal = net.op(Op::Normalize { first_axis: 2, epsilon: 1e-5 }, &[x]);
        let wide = net.linear(&format!("up{block}"), normal, 32);
        let bent = net.apply("Relu", &[wide]);
        let dropped = net.op(Op::Dropout { ratio: 0.2, stream: block, per_row: true }, &[bent]);
        let change = net.linear(&format!("down{block}"), dropped, 8);
        x = net.apply("Add", &[x, change]);
    }
    net.case("a deep network", x, Loss::Mse, 1).with(|options| options.mode = Mode::Train)
}

#[test]
fn activations_are_formed_again_with_the_same_masks() {
    let case = deep();
    for device in devices() {
        let mut whole = case.solver(&device);
        let before = whole.statistics();
        let want = case.run(&mut whole);
        let limit = before.device_bytes * 2 / 5;
        let limited = case.with(|options| options.memory_limit = Some(limit));
        for case in [limited, case.with(|options| options.checkpointing = true)] {
            let mut solver = case.solver(&device);
            let after = solver.statistics();
            assert!(after.device_bytes <= limit && after.flops <= 1.4 * before.flops, "{before:?} {after:?}");
            case.run(&mut solver).assert_close(&want, 1e-6, &device.info().to_string());
        }
    }
}

#[test]
fn so_are_those_of_attention() {
    for case in super::attention::cases().skip(3) {
        let frugal = case.with(|options| options.checkpointing = true);
        frugal.on(gpu()).assert_close(&case.exact(), SINGLE, &case.name);
    }
}

#[test]
fn batch_norm_keeps_its_whole_batch_and_moves_its_statistics_once() {
    let mut b = Builder::new(0);
    let x = b.input("x", &[8]);
    let y = (0..12).fold(x, |x, layer| {
        let x = b.linear(&format!("fc{layer}"), x, 8);
        let x = b.batch_norm(&format!("norm{layer}"), x);
        b.tanh(x)
    });
    let model = b.finish(y).unwrap();
    let x = uniform(&mut fastrand::Rng::with_seed(0), &[2000, 8], 1.0);
    for device in devices() {
        let trained = |memory_limit| {
            let options = Options { memory_limit, mode: Mode::Train, ..Options::new(Loss::Mse, 2000) };
            let training = Training::new(Optimizer::Sgd, 0.1);
            let mut trainer = Trainer::new(&device, &model, &options, &training).unwrap();
            trainer.step(&x, &x).unwrap();
            let state = trainer.model().unwrap().state_dict().unwrap();
            let values = state.iter().flat_map(|(_, array)| array.values()).map(|&value| f64::from(value));
            (trainer.statistics(), Vec::from_iter(values))
        };
        let (whole, want) = trained(None);
        let (limited, got) = trained(Some(whole.device_bytes * 3 / 4));
        assert!(
            limited.rows_at_once == 2000 && 4 * limited.device_bytes <= 3 * whole.device_bytes,
            "{limited:?}"
        );
        super::case::assert_close(&got, &want, 1e-6, "the state after a step");
    }
}

#[test]
fn what_cannot_fit_is_refused_with_what_it_needs() {
    let case = deep().with(|options| options.memory_limit = Some(1000));
    for device in devices() {
        let Err(Error::Limit(why)) = case.try_solver(&device) else { panic!() };
        assert!(
            why.contains("the memory limit is 1000") && why.contains("shorter or smaller inputs"),
            "{why}"
        );
        let needed = why.split(' ').find_map(|word| word.parse().ok());
        assert!(case.with(|options| options.memory_limit = needed).try_solver(&device).is_ok());
    }
}

const CLASSES: usize = 1100;
const POSITIONS: usize = 300;

/// A language model's two ends, with one table for both.
fn wide_head() -> Model {
    let mut b = Builder::new(0);
    let x = b.input("x", &[POSITIONS]);
    let tokens = b.op("Cast", &[x], &[("to", 7.into())]);
    let table = b.parameter("table", uniform(&mut fastrand::Rng::with_seed(0), &[CLASSES, 8], 1.0));
    let x = b.op("Gather", &[table, tokens], &[]);
    let x = b.linear("fc", x, 8);
    let head = b.op("Transpose", &[table], &[]);
    let y = b.matmul(x, head);
    b.finish(y).unwrap()
}

#[test]
fn a_wide_head_never_has_its_logits_whole() {
    let model = wide_head();
    let mut random = fastrand::Rng::with_seed(1);
    let x = Array::from_fn([3, POSITIONS], |_| random.usize(..CLASSES) as f32);
    // The rows have all their labels, some, and none.
    let is_labelled = |at: usize| at < POSITIONS || at < 2 * POSITIONS && at % 7 < 2;
    let y = Array::from_fn(x.shape(), |at| if is_labelled(at) { x.values()[at / 2] } else { -100.0 });
    let options = Options::new(Loss::CrossEntropy, 3);
    // Weights for the rows have the head run whole.
    let whole = Options { row_weights: true, ..options.clone() };
    for device in devices() {
        let [(want, large), (got, small)] = [&whole, &options].map(|options| {
            let mut solver = Solver::new(&device, &model, options).unwrap();
            assert!(solver.check(&x, &y).unwrap().passed);
            (Results::of(&solver.gradients(&x, &y).unwrap()), solver.statistics().device_bytes)
        });
        got.assert_close(&want, SINGLE, &device.info().to_string());
        assert!(
            small < 4 * 3 * POSITIONS * CLASSES && 4 * 3 * POSITIONS * CLASSES < large,
            "{small} {large}"
        );

        let [want, got] = [&whole, &options].map(|options| {
            let training = Training::new(Optimizer::Sgd, 0.5);
            let mut trainer = Trainer::new(&device, &model, options, &training).unwrap();
            trainer.step(&x, &y).unwrap();
            (trainer.evaluate(&x, &y).unwrap(), trainer.predict(&x).unwrap().norm())
        });
        super::case::assert_close(&[got.0.loss, got.1], &[want.0.loss, want.1], 1e-5, "after a step");
        assert_eq!(got.0.accuracy, want.0.accuracy);
    }
}

#[test]
fn one_row_may_be_larger_than_a_binding() {
    let (mut net, x) = Net::new(0, &[1, 700, 8]);
    let wide = net.linear("up", x, 64);
    let bent = net.apply("Tanh", &[wide]);
    let normal = net.op(Op::Normalize { first_axis: 2, epsilon: 1e-5 }, &[bent]);
    let y = net.linear("down", normal, 8);
    let case = net.case("long rows", y, Loss::Mse, 2);
    let app = App::new(wgpu::Limits { max_storage_buffer_binding_size: 1 << 16, ..Default::default() });
    case.on(&app.lent).assert_close(&case.exact(), SINGLE, &case.name);
}

#[test]
fn a_tape_gives_the_same_gradients_from_few_activations() {
    let mut b = Builder::new(0);
    let x = b.input("x", &[64, 8]);
    let y = (0..9).fold(x, |x, block| b.residual(&format!("block{block}"), x));
    let model = b.finish(y).unwrap();
    let x = uniform(&mut fastrand::Rng::with_seed(0), &[2, 64, 8], 1.0);
    let [want, got] = [false, true].map(|checkpointing| {
        let options = Options { checkpointing, ..Options::new(Loss::OutputGradient, 2) };
        let mut solver = Solver::new(&Device::cpu(), &model, &options).unwrap();
        let (outputs, tape) = solver.forward(&(&x).into()).unwrap();
        solver.backward(&tape, &outputs).unwrap()
    });
    assert_eq!(got, want);
}
