//! Every kernel that the other tests' graphs give is valid, and translates for Vulkan, Metal and DX12.

use std::collections::HashSet;
use std::error::Error;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;

use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use super::{
    CLASSES, attention, chains, encodings, functions, gpu, kernels, lengths, operations, random_graphs,
};
use crate::backend::plan::Matrices;
use crate::backend::plan::{Module, Plan, Target, for_naga};
use crate::{Builder, Loss, Optimizer, Options, Trainer, Training};

/// `python/tests/browser/test_wgsl.py` names a folder, to have Chromium compile the same kernels.
fn parse(source: &str) -> Result<naga::Module, Box<dyn Error>> {
    if let Some(folder) = std::env::var_os("NILGRAD_KEEP_KERNELS") {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(source);
        std::fs::write(Path::new(&folder).join(format!("{hash:016x}.wgsl")), source)?;
    }
    Ok(naga::front::wgsl::parse_str(for_naga(source))?)
}

/// The only optional feature that a kernel may use is subgroups, and only if the target has them.
fn translate(source: &str, subgroups: bool) -> Result<(), Box<dyn Error>> {
    let module = parse(source)?;
    let capabilities = if subgroups { Capabilities::SUBGROUP } else { Capabilities::empty() };
    let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module)?;
    spv::write_vec(&module, &info, &spv::Options::default(), None)?;

    let options = msl::Options { lang_version: (2, 1), fake_missing_bindings: true, ..Default::default() };
    let (_, metal) = msl::write_string(&module, &info, &options, &Default::default())?;
    metal.entry_point_names.into_iter().next().ok_or("no entry point in MSL")??;

    let shader_model = if subgroups { hlsl::ShaderModel::V6_0 } else { hlsl::ShaderModel::V5_1 };
    let options = hlsl::Options { shader_model, ..Default::default() };
    let mut text = String::new();
    let pipeline = Default::default();
    let direct = hlsl::Writer::new(&mut text, &options, &pipeline).write(&module, &info, None)?;
    direct.entry_point_names.into_iter().next().ok_or("no entry point in HLSL")??;
    Ok(())
}

#[test]
fn every_kernel_translates_to_spirv_msl_and_hlsl() {
    let mut seen = HashSet::new();
    let mut visit = |plan: Plan| {
        for module in plan.modules.into_iter().filter(|module| seen.insert(module.source.clone())) {
            translate(&module.source, plan.target.subgroups)
                .unwrap_or_else(|error| panic!("{error:?} in\n{}", module.source));
        }
    };
    for case in functions::cases()
        .chain(operations::cases())
        .chain(encodings::cases())
        .chain(chains::cases())
        .chain(attention::cases())
        .chain((0..9).map(random_graphs::graph))
    {
        CLASSES.into_iter().for_each(|class| visit(case.plan(Target::plain(class))));
        visit(case.plan(Target { subgroups: true, ..Target::plain(CLASSES[2]) }));
    }
    lengths::general_cases().for_each(|case| visit(case.plan(Target::plain(CLASSES[2]))));
    for eight_lanes in [false, true] {
        for class in CLASSES {
            kernels::for_each_tile(
                Target { eight_lanes, subgroups: eight_lanes, ..Target::plain(class) },
                |_, plan| visit(plan),
            );
        }
    }
}

/// FXC does not finish a chain that loops to a constant, or that reads the table for each access.
#[test]
fn a_long_chain_reads_its_table_in_few_places() {
    let plan = super::net::chain(&[16; 100], "Tanh", 32).plan(Target::plain(crate::AdapterClass::Discrete));
    let chain = plan.modules.iter().find(|module| module.source.contains("fn run_stage(")).unwrap();
    assert!(chain.source.contains("number < offset("));
    // Its definition, the count and the kind.
    assert_eq!(chain.source.matches("offset(").count(), 3);
}

#[test]
fn kernels_in_mixed_precision_and_with_cooperative_matrices_translate_to_spirv() {
    let case = super::net::chain(&[200, 200, 200, 200], "Relu", 3000)
        .with(|options| options.precision = crate::Precision::Mixed);
    for (side, units) in [(8, 8), (16, 8), (16, 4)] {
        let plan = case.plan(Target {
            matrices: Some(Matrices { side, units }),
            subgroups: true,
            ..Target::plain(CLASSES[2])
        });
        assert!(plan.modules.iter().any(|module| module.source.contains("coopMultiplyAdd")));
        for Module { source, .. } in &plan.modules {
            let module = parse(source).unwrap();
            let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).unwrap();
            spv::write_vec(&module, &info, &spv::Options::default(), None).unwrap();
        }
    }
}

#[test]
fn the_kernels_of_training_translate_too() {
    use crate::backend::gpu::pipelines::{GATHER, counts_source};
    [GATHER, &counts_source()].into_iter().for_each(|source| translate(source, false).unwrap());

    let mut b = Builder::new(0);
    let x = b.input("input", &[6]);
    let y = b.orthogonal("turn", x);
    let model = b.finish(y).unwrap();
    for (class, optimizer) in CLASSES.into_iter().zip([Optimizer::Sgd, Optimizer::Adam, Optimizer::AdamW]) {
        let options = Options { kernels_for: Some(class), ..Options::new(Loss::Mse, 4) };
        let training =
            Training { clip_norm: Some(1.0), cosine_steps: Some(9), ..Training::new(optimizer, 0.1) };
        let trainer = Trainer::new(gpu(), &model, &options, &training).unwrap();
        let player = trainer.variants.current().executable.player().unwrap();
        for module in &player.plan.modules {
            translate(&module.source, player.plan.target.subgroups)
                .unwrap_or_else(|error| panic!("{error:?} in\n{}", module.source));
        }
    }
}

#[test]
fn so_do_those_that_decode_weights_and_those_of_a_wide_head() {
    for encoding in crate::Encoding::ALL {
        let mut b = crate::Builder::new(0);
        let x = b.input("x", &[300]);
        let tokens = b.op("Cast", &[x], &[("to", 7.into())]);
        let values = super::stored::encoded(&mut fastrand::Rng::with_seed(0), &[1024, 256], encoding);
        let table = b.parameter("table", values);
        let x = b.op("Gather", &[table, tokens], &[]);
        let x = b.layer_norm("norm", x);
        let head = b.op("Transpose", &[table], &[]);
        let y = b.matmul(x, head);
        let parameters = vec!["norm.*".to_owned()];
        let options = crate::Options { parameters, ..crate::Options::new(crate::Loss::CrossEntropy, 1) };
        let kernels = crate::Inspection::new(&b.finish(y).unwrap(), &options).unwrap().kernels;
        assert_eq!(
            kernels.values().any(|source| source.contains("decode4_")),
            encoding != crate::Encoding::F32
        );
        for source in kernels.values() {
            translate(source, false).unwrap_or_else(|error| panic!("{error:?} in\n{source}"));
        }
    }
}
