//! Faults that hardware has and the software adapters lack. Each test puts one in.

use std::collections::HashMap;
use std::sync::atomic::Ordering;

use super::app::App;
use super::case::{Case, SINGLE};
use super::net::{Net, chain};
use super::{chains, gpu, gpu_rewriting, target};
use crate::backend::plan::{GRID_WIDTH, Target};
use crate::backend::probes::KernelProbe;
use crate::graph::Op;
use crate::model::onnx::tests::Sketch;
use crate::{
    AdapterClass, Array, Device, Error, Loss, Optimizer, Options, Part, Predictor, Reading, Solver, Trainer,
    Training,
};

fn drop_next_submission(device: &Device) {
    device.gpu.as_ref().unwrap().injected.to_drop.store(1, Ordering::Relaxed);
}

#[track_caller]
fn assert_dropped<T>(outcome: crate::Result<T>) {
    let error = outcome.err();
    assert!(matches!(&error, Some(Error::Device(why)) if why.contains("dropped some work")), "{error:?}");
}

fn scaling() -> crate::Model {
    Sketch::new(&[0, 2]).weight("w", &[2]).nodes("y = Mul x w").load().unwrap()
}

#[test]
fn a_submission_that_is_lost_without_an_error_gives_no_old_values() {
    let x = Array::from_fn([2, 2], |at| at as f32);
    let options = Options::new(Loss::Mse, 2);

    let device = Device::gpu().unwrap();
    let mut solver = Solver::new(&device, &scaling(), &options).unwrap();
    solver.gradients(&x, &x).unwrap();
    drop_next_submission(&device);
    assert_dropped(solver.repeat());

    // Here the read itself runs, but a step before it has not.
    let device = Device::gpu().unwrap();
    let mut trainer =
        Trainer::new(&device, &scaling(), &options, &Training::new(Optimizer::Sgd, 0.1)).unwrap();
    drop_next_submission(&device);
    trainer.step(&x, &x).unwrap();
    trainer.step(&x, &x).unwrap();
    assert_dropped(trainer.model());
}

#[test]
fn a_reading_whose_submission_is_lost_gives_no_old_values() {
    let app = App::new(Default::default());
    let input = app.buffer(&[1.0_f32, 1.0]);
    let mut predictor = Predictor::new(&app.lent, &scaling(), 1).unwrap();
    let mut reading = Reading::new();
    let mut read = || {
        app.frame(|encoder| {
            predictor
                .record(encoder)?
                .input(input.slice(..), 1)?
                .forward()?
                .read(Part::Output, &mut reading)
                .map(drop)
        })?;
        pollster::block_on(reading.wait())
    };
    assert_eq!([read(), read()].map(|output| output.unwrap().into_values()), [[1.0, 2.0]; 2]);
    drop_next_submission(&app.lent);
    assert_dropped(read());
}

#[test]
fn a_dispatch_that_would_trip_the_watchdog_runs_in_parts_with_the_same_bits() {
    let mut hasty = gpu().clone();
    hasty.gpu.as_mut().unwrap().longest_dispatch = 3e5;
    let case = chain(&[130, 140, 20, 8], "Tanh", 150);
    for class in [AdapterClass::Software, AdapterClass::Discrete] {
        let case = case.with(|options| options.kernels_for = Some(class));
        let plan = case.plan(target(class));
        assert!(plan.phases.iter().flatten().any(|dispatch| dispatch.parts(150, 150, 3e5).len() > 3));
        case.on(&hasty).assert_close(&case.on(gpu()), 0.0, &case.name);
    }
}

#[test]
fn the_parts_of_a_long_product_or_pooling_cover_its_workgroups_once_and_are_short() {
    let (mut net, x) = Net::new(0, &[1, 4096]);
    let y = net.linear("fc", x, 4096);
    let mut layer = net.case("a layer", y, Loss::Mse, 1);
    layer.options.batch = 16384;
    let pooling = Sketch::new(&[0, 8, 512, 512]).nodes("y = MaxPool x kernel_shape=65,65").lowered();
    let pooling = Case { graph: pooling.into(), ..layer.with(|options| options.batch = 4) };

    for case in [layer, pooling] {
        let plan = case.plan(Target { binding_limit: 1 << 29, ..Target::plain(AdapterClass::Integrated) });
        let rows = plan.target.capacity;
        let longest = plan.phases.iter().flatten().max_by(|a, b| a.cost().total_cmp(&b.cost())).unwrap();
        assert!(longest.cost() > 2e11, "{}: {}", longest.label, longest.cost());
        let parts = longest.parts(rows, rows, 2e10);
        assert!(parts.len() as f64 >= longest.cost() / 2e10);
        assert!(parts.iter().all(|part| part.len() <= GRID_WIDTH));
        assert!(parts.into_iter().flatten().eq(0..longest.workgroups(rows)));
    }
}

#[test]
fn an_array_that_is_sent_in_parts_arrives_whole() {
    let len = (1 << 23) + 8;
    let model = Sketch::new(&[0, len]).nodes("y = Neg x").load().unwrap();
    let x = Array::from_fn([1, len], |at| at as f32);
    let y = Predictor::new(gpu(), &model, 1).unwrap().predict(&x).unwrap();
    assert!(y.values().iter().zip(x.values()).all(|(y, x)| *y == -x));
}

/// The operands and the operator of a statement such as `let v2 = v0 * v1;`.
type Operation<'a> = (&'a str, &'a str, &'a str);

/// Lets `change` give another expression for each such statement, knowing the earlier ones of its function.
fn each_operation(
    source: &str,
    change: fn(Operation, &HashMap<&str, Operation>) -> Option<String>,
) -> String {
    let mut earlier = HashMap::new();
    let rewrite = |line| {
        let words = Vec::from_iter(str::split_whitespace(line).map(|word| word.trim_end_matches(';')));
        match words[..] {
            ["fn", ..] => earlier.clear(),
            ["let", name, "=", a, operator, b] if [a, b].iter().all(|word| word.starts_with('v')) => {
                let changed = change((a, operator, b), &earlier);
                earlier.insert(name, (a, operator, b));
                if let Some(expression) = changed {
                    return format!("let {name} = {expression};");
                }
            }
            _ => {}
        }
        line.to_owned()
    };
    Vec::from_iter(source.lines().map(rewrite)).join("\n")
}

/// Divisions and square roots come out a unit or two in the last place too small.
fn with_loose_arithmetic(source: &str) -> String {
    each_operation(source, |(a, operator, b), _| (operator == "/").then(|| format!("{a} / {b} * 0.9999999")))
        .replace("= a / b;", "= a / b * 0.9999999;")
        .replace("= sqrt(x);", "= sqrt(x) * 0.9999999;")
}

/// A product is not rounded before a subtraction, and sums and quotients are regrouped.
fn with_fast_math(source: &str) -> String {
    each_operation(source, |(a, operator, b), earlier| match (earlier.get(a)?, operator) {
        ((_, "*", _), "-") => Some(format!("({a} - {b}) + {a} * 3e-8")),
        ((x, "-", y), "-") => Some(format!("{x} - ({y} + {b})")),
        ((x, "/", y), "*") => {
            let (u, _, v) = earlier.get(b).filter(|other| other.1 == "/")?;
            Some(format!("({x} * {u}) / ({y} * {v})"))
        }
        _ => None,
    })
}

fn predicted(device: &Device, sketch: Sketch, x: &[f32]) -> Vec<f32> {
    let x = Array::new([1, x.len()], x).unwrap();
    Predictor::new(device, &sketch.load().unwrap(), 1).unwrap().predict(&x).unwrap().into_values()
}

#[test]
fn whole_quotients_roots_and_powers_are_exact_where_division_is_not() {
    let device = gpu_rewriting(with_loose_arithmetic);
    let whole = Vec::from_iter((1..=255).map(|x| x as f32));
    let results = |nodes: &str| predicted(&device, Sketch::new(&[0, whole.len()]).nodes(nodes), &whole);
    assert!(results("r = Reciprocal x; y = Floor r")[0] < 1.0, "the fault is not in");

    assert_eq!(results("s = Mul x x; q = Div s x; y = Floor q"), whole);
    assert_eq!(results("s = Mul x x; r = Sqrt s; y = Floor r"), whole);
    assert_eq!(results("d = Add x x; t = Add d x; q = Div t d; y = Round q"), [2.0; 255]);
    let cubes = results("i = Cast x to=7; p = Pow i #3; y = Cast p to=1");
    assert_eq!(cubes, Vec::from_iter(whole.iter().map(|x| x * x * x)));
}

#[test]
fn what_cancels_still_does_under_fast_math() {
    let device = gpu_rewriting(with_fast_math);
    let results = |nodes: &str, x: &[f32]| {
        predicted(&device, Sketch::new(&[0, 2]).floats("c", &[1], &[0.3]).nodes(nodes), x)
    };
    assert_ne!(results("a = Mul x c; b = Mul c x; y = Sub a b", &[1e20; 2]), [0.0; 2], "the fault is not in");

    assert_eq!(results("s = Mul x c; y = Softmax s axis=1", &[-1e20; 2]), [0.5; 2]);
    let logs = results("y = LogSoftmax x axis=1", &[1e8; 2]);
    assert!(logs.iter().all(|log| (log + std::f32::consts::LN_2).abs() < 1e-6), "{logs:?}");

    let (mut net, x) = Net::new(0, &[1, 12]);
    let y = net.op(Op::Normalize { first_axis: 1, epsilon: 1e-5 }, &[x]);
    let mut far = net.case("a norm far from zero", y, Loss::Mse, 3);
    far.input = Array::from_fn([3, 12], |at| 1e6 + (at * at % 7) as f32);
    far.on(&device).assert_close(&far.exact(), SINGLE, &far.name);
}

#[test]
fn a_tiny_gradient_is_clipped_as_on_the_cpu_under_fast_math() {
    let x = Array::from_fn([2, 2], |at| 1e-13 * (at + 1) as f32);
    let training = Training { clip_norm: Some(1.0), ..Training::new(Optimizer::Sgd, 1e24) };
    let [got, want] = [gpu_rewriting(with_fast_math), Device::cpu()].map(|device| {
        let mut trainer = Trainer::new(&device, &scaling(), &Options::new(Loss::Mse, 2), &training).unwrap();
        trainer.step(&x, &x).unwrap();
        let output = trainer.predict(&Array::from_fn([1, 2], |_| 1.0)).unwrap();
        Vec::from_iter(output.values().iter().map(|&value| f64::from(value)))
    });
    assert!(want[1] < 1.95, "{want:?}");
    super::case::assert_close(&got, &want, SINGLE, "the weights");
}

#[test]
fn a_chain_marks_its_buffers_as_coherent_or_reads_only_what_each_invocation_has_stored() {
    let source = &KernelProbe::new(crate::backend::plan::KernelFamily::Chain, target(AdapterClass::Discrete))
        .plan
        .modules[0]
        .source;
    let marks = |features| {
        let wgpu::ShaderSource::Naga(module) = crate::backend::gpu::shader(source, features) else {
            panic!()
        };
        module.global_variables.iter().any(|(_, global)| !global.memory_decorations.is_empty())
    };
    assert!(marks(wgpu::Features::MEMORY_DECORATION_COHERENT) && !marks(wgpu::Features::empty()));

    let (mut net, x) = Net::new(0, &[1, 8]);
    let first = net.linear("first", x, 8);
    let second = net.linear("second", first, 8);
    let reversed = net.slice(first, 1, 7, -1, 8);
    let y = net.apply("Add", &[second, reversed]);
    let crossing = net.case("a skip that reverses its row", y, Loss::Mse, 5);
    let forward_dispatches = |case: &Case, coherent: bool| {
        case.plan(Target { coherent, ..Target::plain(AdapterClass::Discrete) }).phases[0].len()
    };
    assert!(forward_dispatches(&crossing, false) > forward_dispatches(&crossing, true));
    let plain = chains::residual(12, 3);
    assert_eq!(forward_dispatches(&plain, false), forward_dispatches(&plain, true));
}
