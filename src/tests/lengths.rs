//! Kernels that read their sizes as they run, and so serve other lengths too.

use std::collections::HashSet;

use super::case::{Case, Results, SINGLE};
use super::{attention, chains, cpu, gpu};
use crate::backend::plan::Target;
use crate::model::onnx::tensor::Type;
use crate::model::onnx::tests::Sketch;
use crate::{AdapterClass, Array, Device, Loss, Options, Solver};

/// Between them they have each kind of kernel.
pub fn general_cases() -> impl Iterator<Item = Case> {
    let images = cpu::convolutions(9, &[[8, 3, 1, 1, 1], [8, 3, 2, 1, 8]], 3);
    let cases = [attention::decoder(77), images].into_iter().chain(chains::cases().take(1));
    cases.map(|case| case.with(|options| options.specialize = false))
}

#[test]
fn such_kernels_are_right_for_each_class_of_adapter() {
    for case in general_cases() {
        let exact = case.exact();
        for class in [AdapterClass::Software, AdapterClass::Discrete] {
            let results = case.with(|options| options.kernels_for = Some(class)).on(gpu());
            results.assert_close(&exact, SINGLE, &format!("{} for {class}", case.name));
        }
    }
}

#[test]
fn a_device_that_may_compile_with_fxc_gets_its_sizes_built_in() {
    let case = attention::decoder(77);
    let sources = |case: &Case, reads_sizes: bool| {
        let plan = case.plan(Target { reads_sizes, ..Target::plain(AdapterClass::Integrated) });
        Vec::from_iter(plan.modules.into_iter().map(|module| module.source))
    };
    let general = case.with(|options| options.specialize = false);
    assert!(sources(&general, false) == sources(&case, true));
    assert!(sources(&general, true) != sources(&case, true));
}

#[test]
fn a_third_length_finds_its_kernels_compiled() {
    let model = Sketch::new(&[0])
        .input("x", Type::F32, "n,length,4")
        .floats("w", &[4, 8], &Vec::from_iter((0..32).map(|at| (at as f32).cos())))
        .nodes("h = MatMul x w; keys = Transpose h perm=0,2,1; scores = MatMul h keys")
        .nodes("weights = Softmax scores; mixed = MatMul weights h; y = ReduceMean mixed [1] keepdims=0")
        .load()
        .unwrap();
    let options = Options { kernels_for: Some(AdapterClass::Discrete), ..Options::new(Loss::Mse, 2) };
    let [mut on_gpu, mut on_cpu] =
        [gpu(), &Device::cpu()].map(|device| Solver::new(device, &model, &options).unwrap());
    let kernels = [77, 83].map(|length| {
        let input = Array::from_fn([2, length, 4], |at| (at as f32).sin());
        let target = Array::from_fn([2, 8], |at| at as f32);
        let [got, want] =
            [&mut on_gpu, &mut on_cpu].map(|solver| Results::of(&solver.gradients(&input, &target).unwrap()));
        got.assert_close(&want, SINGLE, &format!("a length of {length}"));
        let plan = &on_gpu.variants.current().executable.player().unwrap().plan;
        HashSet::<_>::from_iter(plan.modules.iter().map(|module| module.source.clone()))
    });
    assert_eq!(kernels[1].difference(&kernels[0]).count(), 0);
}
