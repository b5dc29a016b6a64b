//! What makes a step fast, by counts and never by the clock: dispatches, memory and tuning.

use super::case::{DOUBLE, SINGLE};
use super::net::{Net, chain};
use super::{CLASSES, gpu};
use crate::backend::plan::Target;

use crate::graph::Op;
use crate::{Array, Builder, Device, Inspection, Loss, Model, Options, Schedule};

fn residual(width: usize, depth: usize) -> Model {
    let mut b = Builder::new(0);
    let x = b.input("x", &[width]);
    let y = (0..depth).fold(x, |x, block| b.residual(&format!("block{block}"), x));
    b.finish(y).unwrap()
}

#[cfg(feature = "fit")]
#[test]
fn the_workloads_take_few_dispatches_on_a_graphics_card() {
    for (name, most) in
        [("tiny", 5), ("mnist", 8), ("wide", 14), ("deep", 4), ("conv", 40), ("attention", 64)]
    {
        let source = crate::fit::ModelSource::parse(name).unwrap();
        let model = source.load().unwrap();
        let plan =
            Inspection::new(&model, &Options::new(Loss::Mse, source.default_batch(&model))).unwrap().plan;
        assert!(plan.len() <= most, "{name}: {plan:#?}");
    }
}

#[test]
fn an_awkward_width_is_padded_to_whole_quads() {
    let case = chain(&[39, 50, 50, 3], "Sigmoid", 200);
    for class in CLASSES {
        let plan = case.plan(Target { chaining: Some(false), ..super::target(class) });
        let labels = Vec::from_iter(plan.phases[0].iter().map(|dispatch| &dispatch.label[..])).join("\n");
        assert!(labels.contains("[rows × 52] over 50") && !labels.contains("[rows × 50] over"), "{labels}");
        case.run(&mut case.solver_playing(plan)).assert_close(&case.exact(), SINGLE, &case.name);
    }
}

#[test]
fn a_norm_and_a_softmax_take_one_kernel_each_way() {
    let (mut net, x) = Net::new(0, &[1, 5, 200]);
    let normal = net.op(Op::Normalize { first_axis: 2, epsilon: 1e-5 }, &[x]);
    let mixed = net.linear("between", normal, 200);
    let y = net.op(Op::Softmax(2), &[mixed]);
    let case = net.case("a norm and a softmax", y, Loss::OutputGradient, 7);
    for class in CLASSES {
        let plan = case.plan(Target { bundling: false, ..super::target(class) });
        let loops = plan.phases.iter().flatten().filter(|dispatch| dispatch.label.starts_with("node"));
        let labels = Vec::from_iter(
            loops.map(|dispatch| &dispatch.label).filter(|label| label.contains("over 200, fold")),
        );
        assert!(labels.len() == 4 && labels.iter().all(|label| label.ends_with("passes")), "{labels:#?}");
        case.run(&mut case.solver_playing(plan)).assert_close(&case.exact(), SINGLE, &case.name);
    }
}

#[test]
fn a_long_series_repeats_one_sweep_and_gives_the_same_gradients() {
    let series = |depth: usize| {
        super::chains::residual(4, depth).with(|options| options.schedule = Some(Schedule::Neumann))
    };
    let instrs = |depth: usize| series(depth).program().1.phases.concat().len();
    assert!(instrs(700) <= 11 * instrs(70));

    let case = series(70);
    let want = case.with(|options| options.schedule = Some(Schedule::Substitution)).exact();
    assert_eq!(case.program().0.sweeps.repeats, Some(71));
    case.exact().assert_close(&want, DOUBLE, "the repeated sweep");
    for device in super::devices() {
        // The second run must not start from what the first has left.
        let mut solver = case.solver(&device);
        (0..2).for_each(|_| case.run(&mut solver).assert_close(&want, SINGLE, "the repeated sweep"));
    }
}

#[test]
fn a_repeated_sweep_is_cut_after_its_terms() {
    // Each block of this chain doubles the gradient, half by a layer. So term k of the input's is (d choose k).
    const DEPTH: usize = 200;
    let (mut net, mut x) = Net::new(0, &[1, 1]);
    for block in 0..DEPTH {
        let weight = net.parameter(&format!("block{block}"), Array::from_fn([1, 1], |_| 1.0));
        let change = net.op(Op::MatMul, &[x, weight]);
        x = net.apply("Add", &[x, change]);
    }
    let case =
        net.case("a doubling chain", x, Loss::OutputGradient, 1).with(|options| options.terms = Some(60));
    assert_eq!(case.program().0.sweeps.repeats, Some(60));
    let binomials = (0..60)
        .scan(1.0, |next, k| Some(std::mem::replace(next, *next * (DEPTH - k) as f64 / (k + 1) as f64)));
    let want = f64::from(case.target.values()[0]) * binomials.sum::<f64>();
    super::case::assert_close(case.exact().get("input"), &[want], DOUBLE, "the input's gradient");
}

#[test]
fn a_deep_network_takes_two_dispatches_a_layer_and_memory_in_proportion() {
    let shallow = residual(64, 20);
    let deep = residual(64, 200);
    for class in CLASSES {
        let size = |model: &Model, batch: usize| {
            let options = Options { kernels_for: Some(class), ..Options::new(Loss::Mse, batch) };
            Inspection::new(model, &options).unwrap().statistics
        };
        let base = size(&shallow, 64);
        let deeper = size(&deep, 64);
        let taller = size(&shallow, 640);
        assert!(deeper.dispatches <= 2 * 200 + 16, "{class}: {}", deeper.dispatches);
        assert!(deeper.device_bytes.max(taller.device_bytes) <= 11 * base.device_bytes, "{class}");
    }
}

#[test]
fn a_bias_gets_its_gradient_from_its_weights_product() {
    let case = chain(&[80, 96, 72], "Relu", 50).with(|options| options.input_gradient = false);
    for class in CLASSES {
        // Two layers forward, one Wᵀ, two weights, and the loss's sum with its chunks.
        let plan = case.plan(Target { bundling: false, chaining: Some(false), ..Target::plain(class) });
        let others = plan.phases[0].iter().filter(|dispatch| !dispatch.label.starts_with("loss"));
        assert_eq!(others.count(), 5, "{class}");
    }
}

#[test]
fn a_tuned_choice_changes_the_plan_and_one_that_does_not_exist_is_ignored() {
    let case = chain(&[80, 96], "Relu", 50);
    let plain = case.plan(super::target(gpu().info().class.unwrap()));
    let key = plain.phases[0][0].product.clone().unwrap();
    let label_with = |choice: usize| {
        let mut device: Device = gpu().clone();
        device.gpu.as_mut().unwrap().choices = std::sync::Arc::new([(key.clone(), choice)].into());
        let mut solver = case.solver(&device);
        case.run(&mut solver).assert_close(&case.exact(), SINGLE, "the tuned plan");
        solver.variants.current().executable.player().unwrap().plan.phases[0][0].label.clone()
    };
    assert_ne!(label_with(0), label_with(5));
    assert_eq!(label_with(usize::MAX), plain.phases[0][0].label);
}
