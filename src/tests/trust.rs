//! Drivers that get a family of kernels wrong.

use std::sync::Arc;

use super::case::{Case, SINGLE};
use super::net::{Net, chain};
use super::{gpu, gpu_rewriting};
use crate::backend::gpu::Verdicts;
use crate::backend::plan::KernelFamily;
use crate::backend::probes::KernelProbe;
use crate::graph::Op;
use crate::{AdapterClass, Device, Error, Loss};

fn for_hardware(case: Case) -> Case {
    case.with(|options| options.kernels_for = Some(AdapterClass::Discrete))
}

fn is_distrusted(device: &Device, family: KernelFamily) -> bool {
    device.gpu.as_ref().unwrap().verdicts.distrusted().contains(family)
}

fn with_wrong_chains(source: &str) -> String {
    source.replace("hold(lane, transpose(sums))", "hold(lane, sums)")
}

#[test]
fn each_probe_runs_its_family_and_passes_on_a_sound_driver() {
    use KernelFamily::*;
    let gpu = gpu().gpu.as_ref().unwrap();
    let target = gpu.target();
    let optional = [
        (SubgroupFold, target.subgroups),
        (ShuffledProduct, target.eight_lanes),
        (Halves, target.halves),
        (MatrixProduct, target.matrices.is_some()),
    ];
    let offered = optional.into_iter().filter_map(|(family, is_offered)| is_offered.then_some(family));
    for family in
        [Map, Scatter, Fold, SharedFold, Product, StagedProduct, Chain, Attention].into_iter().chain(offered)
    {
        let probe = KernelProbe::new(family, target);
        assert!(probe.plan.families.contains(&family), "{family}: {:?}", probe.plan.families);
        assert_eq!(probe.fault(gpu).unwrap(), None, "{family}");
    }
}

#[test]
fn a_fast_family_that_is_wrong_or_does_not_compile_gives_way_to_plain_kernels() {
    let (mut net, x) = Net::new(0, &[1, 300]);
    let y = net.op(Op::Softmax(1), &[x]);
    let softmax = net.case("a softmax", y, Loss::Mse, 3);
    type Rewrite = fn(&str) -> String;
    let faults: [(Rewrite, _, _); 3] = [
        (with_wrong_chains, KernelFamily::Chain, chain(&[8, 8, 4], "Tanh", 5)),
        (
            |source| source.replace("_place_a(share.y", "_place_a(nonsense.y"),
            KernelFamily::StagedProduct,
            chain(&[130, 8], "Tanh", 5),
        ),
        (
            |source| source.replace("subgroupShuffleXor(", "0.5 * subgroupShuffleXor("),
            KernelFamily::SubgroupFold,
            softmax,
        ),
    ];
    for (rewrite, family, case) in faults {
        let device = gpu_rewriting(rewrite);
        let case = for_hardware(case);
        case.on(&device).assert_close(&case.exact(), SINGLE, &case.name);
        assert!(is_distrusted(&device, family), "{family}");
    }
}

#[test]
fn a_driver_that_gets_plain_kernels_wrong_is_refused() {
    let device =
        gpu_rewriting(|source| source.replace("fma(", "0.99 * fma(").replace("+= b0 *", "+= 0.99 * b0 *"));
    let error = for_hardware(chain(&[130, 8], "Tanh", 5)).try_solver(&device).err();
    assert!(
        matches!(&error, Some(Error::Device(why)) if why.contains("gets plain products wrong")),
        "{error:?}"
    );
}

#[test]
fn a_verdict_is_remembered_and_a_damaged_file_is_ignored() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("new").join("probes.json");
    let case = for_hardware(chain(&[8, 8, 4], "Tanh", 5));
    let distrusts_chains = |rewrite| {
        let mut device = gpu_rewriting(rewrite);
        device.gpu.as_mut().unwrap().verdicts = Arc::new(Verdicts::kept_in(file.clone()));
        case.solver(&device);
        is_distrusted(&device, KernelFamily::Chain)
    };
    assert!(distrusts_chains(with_wrong_chains));
    assert!(distrusts_chains(str::to_owned));
    std::fs::write(&file, "{").unwrap();
    assert!(!distrusts_chains(str::to_owned));
}
