//! A driver earns trust: before a plan runs, each family of kernels in it must have passed its probe on this
//! device. One that fails gives way to plainer kernels, and if there are none the plan is refused.

use std::hash::{Hash, Hasher};
use std::io::Write;

use rayon::prelude::*;

use crate::backend::gpu::{Gpu, describe};
use crate::backend::plan::{KernelFamily, Plan, Target};
use crate::backend::probes::{KernelProbe, PROBE_ROOM, matrices_pay};
use crate::backend::sizing::{Fitted, Misfit};
use crate::base::{Error, Result};

/// Plans until no family in the plan has a fault.
pub(super) fn trusted_plan(
    gpu: &Gpu,
    plan_for: impl Fn(Target) -> Result<Fitted<Plan>, Misfit>,
) -> Result<Fitted<Plan>, Misfit> {
    loop {
        let fitted = plan_for(gpu.target())?;
        let plan = &fitted.made;
        // A page cannot wait for a probe. Browsers test drivers themselves, and keep lists of those to avoid.
        if cfg!(target_family = "wasm") || gpu.target().binding_limit < PROBE_ROOM {
            return Ok(fitted);
        }
        let untried = plan.families.iter().filter(|family| !gpu.verdicts.has(**family));
        // Cooperative matrices are timed too, and so need the device to themselves.
        let (timed, others): (Vec<_>, Vec<_>) =
            untried.partition(|&&family| family == KernelFamily::MatrixProduct);
        others.into_par_iter().with_max_len(1).try_for_each(|&family| try_out(gpu, family))?;
        timed.into_iter().try_for_each(|&family| try_out(gpu, family))?;
        let faults = plan.families.iter().filter_map(|&family| Some((family, gpu.verdicts.fault(family)?)));
        let Some((family, fault)) = faults.min_by_key(|(family, _)| family.has_plainer_form()) else {
            return Ok(fitted);
        };
        if !family.has_plainer_form() {
            return Err(Error::Device(format!("{fault}; update the driver, or choose the CPU path")).into());
        }
    }
}

fn try_out(gpu: &Gpu, family: KernelFamily) -> Result<()> {
    let info = describe(&gpu.device.adapter_info());
    let probe = KernelProbe::new(family, gpu.target());
    // A verdict holds until the driver or the kernels change.
    let mut key = fnv::FnvHasher::default();
    (&info.driver, env!("CARGO_PKG_VERSION")).hash(&mut key);
    probe.plan.modules.iter().for_each(|module| module.source.hash(&mut key));

    let fault = match gpu.verdicts.recall(key.finish()) {
        Some(fault) => fault,
        None => match verdict(gpu, family, probe) {
            Ok(fault) => {
                gpu.verdicts.remember(key.finish(), &fault);
                fault
            }
            // A device that still works has only failed to compile these kernels, which may not happen again.
            Err(Error::Device(why)) if gpu.is_usable() => Some(gets_wrong(family, &why)),
            Err(error) => return Err(error),
        },
    };
    let fault = fault.map(|fault| format!("the driver of {} {fault}", info.name));
    if let Some(fault) = fault.as_ref().filter(|_| family.has_plainer_form()) {
        writeln!(std::io::stderr(), "nilgrad: {fault}, so plainer kernels take their place").ok();
    }
    gpu.verdicts.settle(family, fault);
    Ok(())
}

fn verdict(gpu: &Gpu, family: KernelFamily, probe: KernelProbe) -> Result<Option<String>> {
    Ok(match probe.fault(gpu)? {
        Some(why) => Some(gets_wrong(family, &why)),
        None if family == KernelFamily::MatrixProduct && !matrices_pay(gpu)? => {
            Some(format!("gains no speed from {family}"))
        }
        None => None,
    })
}

fn gets_wrong(family: KernelFamily, why: &str) -> String {
    format!("gets {family} wrong ({why})")
}
