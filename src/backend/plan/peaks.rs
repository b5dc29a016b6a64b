//! A plan that measures a device: a dispatch of arithmetic alone, then one that only copies.

use super::dispatch::{Binding, Dispatch, Module, Plan, Share};
use super::method::Grid;
use super::target::{AdapterClass, Target};
use super::wgsl::template::Values;
use crate::program::Size;

pub(crate) fn plan(target: Target) -> Plan {
    // Past the caches of most devices.
    let len = target.binding_limit.min(1 << 25) / 4096 * 4096;
    let multiplying = if target.class == AdapterClass::Software { 64 } else { 8192 };
    let mut plan = Plan::empty(target, vec![len; 2], Default::default());
    plan.phases.push(Vec::new());
    for (name, groups, turns) in [("arithmetic", multiplying.min(len / 256), 64), ("copy", len / 4096, 16)] {
        let arithmetic = name == "arithmetic";
        let mut values = Values::default();
        let source = values
            .text("ARITHMETIC", arithmetic)
            .count("TURNS", turns)
            .expand(include_str!("../../../shaders/peaks.wgsl"));
        plan.phases[0].push(Dispatch {
            module: plan.modules.len(),
            bindings: [0, 1].map(|buffer| Binding { buffer, range: 0..len }).into(),
            mirrored: Vec::new(),
            offsets: vec![0],
            // With no cost it is never cut into parts, which these kernels could not follow.
            shares: vec![Share { grid: Grid(vec![(Size::fixed(groups), 1)]), layers: 1, cost: 0.0 }],
            label: name.to_owned(),
            product: None,
            // A turn has 64 multiply-adds of four lanes.
            flops: if arithmetic { (groups * 64 * turns) as f64 * 512.0 } else { 0.0 },
            bytes: if arithmetic { 0 } else { 8 * len },
        });
        plan.modules.push(Module {
            name: name.to_owned(),
            source,
            writable: vec![false, true],
            reads_mirror: false,
        });
    }
    plan
}
