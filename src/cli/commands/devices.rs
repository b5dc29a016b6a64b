//! `nilgrad devices`: the adapters that wgpu finds, and the CPU path.

use anyhow::Result;
use clap::Args;
use nilgrad::{AdapterClass, Device, DeviceInfo};
use serde::Serialize;

use crate::device;
use crate::probes::{self, KindCheck};
use crate::report::{Report, progress};
use crate::text::{self, Align::Left};

pub const EXAMPLES: &[&str] = &["devices", "devices --check"];

#[derive(Debug, Args)]
pub struct DevicesFlags {
    /// Compare each kind of kernel on each adapter with the CPU's results in f64; if one differs, exit with 3
    #[arg(long)]
    check: bool,
}

#[derive(Serialize)]
struct DeviceRow {
    /// What `--device` takes to choose it.
    id: String,
    #[serde(flatten)]
    info: DeviceInfo,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    checks: Vec<KindCheck>,
}

pub fn run(flags: &DevicesFlags) -> Result<Report> {
    let adapters = Device::adapters().into_iter().enumerate();
    let mut entries: Vec<DeviceRow> = adapters
        .map(|(number, info)| DeviceRow { id: number.to_string(), info, checks: Vec::new() })
        .collect();
    entries.push(DeviceRow { id: "cpu".to_owned(), info: Device::cpu().info().clone(), checks: Vec::new() });

    let mut report = Report::default();
    let columns = [("--device", Left), ("name", Left), ("back end", Left), ("class", Left), ("driver", Left)];
    let row = |DeviceRow { id, info, .. }: &DeviceRow| {
        let class = info.class.map(|class| class.to_string()).unwrap_or_default();
        vec![id.clone(), info.name.clone(), info.backend.clone(), class, info.driver.clone()]
    };
    report.lines(text::table(&columns, entries.iter().map(row)));
    // The best adapter comes first.
    report.line(match entries[0].info.class {
        None => "\nNo Vulkan, Metal or DX12 adapter was found, so the default is the CPU path.",
        Some(AdapterClass::Software) => "\nThere is no hardware GPU, so the default is the CPU path.",
        Some(_) => "\nThe default is adapter 0.",
    });
    if flags.check {
        check(&mut report, &mut entries);
    }
    report.set("devices", entries)?;
    Ok(report)
}

fn check(report: &mut Report, entries: &mut [DeviceRow]) {
    let mut failures = Vec::new();
    for DeviceRow { id, info, checks } in entries {
        progress(format_args!("Checking {info}"));
        *checks = match device::open(id) {
            Ok(device) => probes::check(&device),
            Err(error) => vec![KindCheck { kind: "opening", fault: Some(error.to_string()) }],
        };
        report.line(format_args!("\n--device {id}"));
        for KindCheck { kind, fault } in checks {
            report.line(match fault {
                Some(fault) => format!("  {kind:<12} FAILED: {fault}"),
                None => format!("  {kind:<12} passed"),
            });
            failures.extend(fault.is_some().then(|| format!("{kind} on --device {id}")));
        }
    }
    if !failures.is_empty() {
        report.object(format!("the check against f64 failed for {}", failures.join(", ")));
    }
}
