//! `nilgrad devices`: the adapters that wgpu finds, and the CPU path.

use anyhow::Result;
use nilgrad::{AdapterClass, Device, DeviceInfo};
use serde::Serialize;

use crate::report::Report;
use crate::text::{self, Align::Left};

pub const EXAMPLES: &[&str] = &["devices"];

#[derive(Serialize)]
struct DeviceRow {
    /// What `--device` takes to choose it.
    id: String,
    #[serde(flatten)]
    info: DeviceInfo,
}

pub fn run() -> Result<Report> {
    let adapters = Device::adapters().into_iter().enumerate();
    let mut entries: Vec<DeviceRow> =
        adapters.map(|(number, info)| DeviceRow { id: number.to_string(), info }).collect();
    entries.push(DeviceRow { id: "cpu".to_owned(), info: Device::cpu().info().clone() });

    let mut report = Report::default();
    let columns = [("--device", Left), ("name", Left), ("back end", Left), ("class", Left), ("driver", Left)];
    let row = |DeviceRow { id, info }: &DeviceRow| {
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
    report.set("devices", entries)?;
    Ok(report)
}
