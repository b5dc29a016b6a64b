//! One solver on batches of other sizes, within limits on memory, and on devices set up otherwise.

use super::case::{Case, SINGLE};
use super::net::Net;
use super::{CLASSES, devices, gpu, target};
use crate::backend::plan::Target;
use crate::graph::Op;
use crate::{AdapterClass, Array, Device, Error, Loss};

const PLANNED: usize = 67;

/// Ragged layers, equal ones that share dispatches, padded reads and folds. The weights are the
/// same for any `rows`, and the solver is planned for [`PLANNED`].
fn case(rows: usize) -> Case {
    let (mut net, input) = Net::new(6, &[1, 7]);
    let mut x = net.linear("first", input, 12);
    for block in 0..2 {
        let branch = net.linear(&format!("block{block}"), x, 12);
        let branch = net.apply("Elu", &[branch]);
        x = net.apply("Add", &[x, branch]);
    }
    let joined = net.op(Op::Concat(1), &[x, input]);
    let output = net.linear("last", joined, 3);
    net.case(&format!("{rows} rows"), output, Loss::CrossEntropy, rows)
        .with(|options| options.batch = PLANNED)
}

#[test]
fn a_solver_takes_smaller_and_larger_batches_whatever_ran_before() {
    let full = case(PLANNED);
    let huge = Array::from_fn(full.input.shape(), |at| f32::MAX.copysign(full.input.values()[at]));
    let on_gpu = CLASSES.map(|class| full.with(|options| options.kernels_for = Some(class)).solver(gpu()));
    for mut solver in on_gpu.into_iter().chain([full.solver(&Device::cpu())]) {
        let what =
            format!("{:?} on {}", solver.variants.options.kernels_for, solver.variants.store.device.info());
        for case in [PLANNED, 1, 5, 64, 3 * PLANNED + 2, 2 * PLANNED].map(case) {
            let exact = case.exact();
            case.run(&mut solver).assert_close(&exact, SINGLE, &format!("{}, {what}", case.name));
            // This leaves infinities and NaNs in the rows that a smaller batch does not overwrite.
            assert!(!solver.gradients(&huge, &full.target).unwrap().loss().is_finite());
            case.run(&mut solver).assert_close(&exact, SINGLE, &format!("{} after NaN, {what}", case.name));
        }
    }
}

#[test]
fn a_split_sum_over_the_rows_forgets_a_larger_batch() {
    let planned = |rows| case(rows).with(|options| options.batch = 5000);
    for class in [AdapterClass::Software, AdapterClass::Discrete] {
        let plan = planned(1).plan(target(class));
        assert!(plan.phases[0].iter().any(|dispatch| dispatch.label.contains("chunks")));
        let mut solver = planned(1).solver_playing(plan);
        for case in [5000, 3, 2049].map(planned) {
            case.run(&mut solver).assert_close(&case.exact(), SINGLE, &format!("{} for {class}", case.name));
        }
    }
}

#[test]
fn the_same_batch_gives_the_same_bits() {
    let bits = |case: &Case, solver: &mut crate::Solver| -> Vec<u64> {
        case.run(solver).0.into_iter().flat_map(|(_, values)| values).map(f64::to_bits).collect()
    };
    for device in devices() {
        let full = case(PLANNED);
        let other = case(100);
        let mut solver = full.solver(&device);
        let first = bits(&full, &mut solver);
        assert_eq!(f64::from(solver.repeat().unwrap()).to_bits(), first[0]);
        assert_ne!(bits(&other, &mut solver), first);
        assert_eq!(bits(&full, &mut solver), first);
        assert_eq!(bits(&full, &mut full.solver(&device)), first);
    }
}

#[test]
fn a_memory_limit_is_kept_by_running_in_pieces() {
    let case = case(PLANNED);
    for device in devices() {
        // Any limit does away with a mirror.
        let ample = case.with(|options| options.memory_limit = Some(1 << 30));
        let limit = ample.solver(&device).statistics().device_bytes / 2;
        let mut solver = case.with(|options| options.memory_limit = Some(limit)).solver(&device);
        let statistics = solver.statistics();
        assert!(
            statistics.device_bytes <= limit && statistics.rows_at_once < PLANNED,
            "{limit}: {statistics:?}"
        );
        case.run(&mut solver).assert_close(&case.exact(), SINGLE, &device.info().name);
        assert!(solver.check(&case.input, &case.target).unwrap().passed);
    }
}

#[test]
fn a_memory_limit_below_one_row_is_refused() {
    let case = case(1).with(|options| options.memory_limit = Some(1000));
    for device in devices() {
        let refused = case.try_solver(&device);
        assert!(matches!(refused, Err(Error::Limit(why)) if why.contains("memory limit is 1000")));
    }
}

#[test]
fn tensors_beyond_one_binding_run_in_pieces_on_several_buffers() {
    const LIMIT: usize = 640;
    let case = case(PLANNED);
    let plan = case.plan(Target { binding_limit: LIMIT, ..target(AdapterClass::Software) });
    assert!(plan.target.capacity < PLANNED && plan.buffers.len() > case.program().1.slots.len() + 1);
    assert!(plan.phases[0].iter().flat_map(|dispatch| &dispatch.bindings).all(|b| b.range.len() <= LIMIT));
    case.run(&mut case.solver_playing(plan)).assert_close(&case.exact(), SINGLE, "small bindings");
}

#[test]
fn a_lent_device_with_default_limits_and_no_features_runs_every_class() {
    let descriptor = wgpu::DeviceDescriptor {
        required_features: wgpu::Features::empty(),
        required_limits: wgpu::Limits::default(),
        ..Default::default()
    };
    let (device, queue) =
        pollster::block_on(crate::backend::gpu::adapters()[0].request_device(&descriptor)).unwrap();
    let device = Device::from_wgpu(&device, &queue).unwrap();
    for class in CLASSES {
        let case = case(PLANNED).with(|options| options.kernels_for = Some(class));
        case.on(&device).assert_close(&case.exact(), SINGLE, &class.to_string());
    }
}

#[test]
fn bounds_checks_change_no_result() {
    let mut checked = gpu().clone();
    checked.gpu.as_mut().unwrap().bounds_checks = true;
    for class in [AdapterClass::Software, AdapterClass::Discrete] {
        let planned = case(PLANNED).with(|options| options.kernels_for = Some(class));
        let mut with = planned.solver(&checked);
        let mut without = planned.solver(gpu());
        for case in [PLANNED, 5].map(case) {
            assert_eq!(case.run(&mut with).0, case.run(&mut without).0, "{} for {class}", case.name);
        }
    }
}
