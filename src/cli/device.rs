//! The flags that choose a device, and those that shape the plan for it.

use clap::Args;
use nilgrad::{AdapterClass, Device, Options};

use crate::report::notice;

/// The value of `--device`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Choice {
    Auto,
    Hardware,
    Gpu,
    Cpu,
    /// An adapter's number, or a part of its name.
    Named(String),
}

impl Choice {
    fn parse(text: &str) -> Result<Self, &'static str> {
        Ok(match text.trim().to_lowercase().as_str() {
            "" => return Err("it is empty; `nilgrad devices` lists the choices"),
            "auto" => Self::Auto,
            "hardware" => Self::Hardware,
            "gpu" => Self::Gpu,
            "cpu" => Self::Cpu,
            _ => Self::Named(text.trim().to_owned()),
        })
    }

    /// Opens the device, with what `tune` has found for it.
    pub fn open(&self) -> nilgrad::Result<Device> {
        let mut device = match self {
            Self::Auto => Device::auto().inspect(|device| {
                if device.info().class.is_none() {
                    notice(
                        "no hardware GPU, so the CPU path runs; --device gpu also takes a software adapter",
                    );
                }
            }),
            Self::Hardware => Device::hardware(),
            Self::Gpu => Device::gpu(),
            Self::Cpu => Ok(Device::cpu()),
            Self::Named(name) => Device::named(name),
        }?;
        if let Some(file) = crate::cache::tuning_file(device.info()) {
            device.load_tuning(file);
        }
        Ok(device)
    }
}

/// The flags of a command that runs on a device.
#[derive(Debug, Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceFlags {
    /// auto (a hardware GPU, else the CPU path), hardware, gpu (a software adapter too), cpu, or an
    /// adapter's name or number from `nilgrad devices` [default: auto; gpu for demo and tune; gpu and cpu for bench]
    #[arg(long = "device", value_name = "DEVICE", value_parser = Choice::parse)]
    pub choice: Option<Choice>,
    #[command(flatten)]
    pub plan: PlanFlags,
}

impl DeviceFlags {
    /// Opens the chosen device, or else `auto`.
    pub fn open(&self) -> nilgrad::Result<Device> {
        self.choice.as_ref().unwrap_or(&Choice::Auto).open()
    }
}

/// The flags that shape a plan, which need no device.
#[derive(Debug, Args)]
pub struct PlanFlags {
    /// Shape the kernels for a discrete, integrated or software adapter, whichever one runs them
    #[arg(long, value_name = "CLASS")]
    kernels_for: Option<AdapterClass>,
    /// The most memory to hold on the device, such as 512MiB; a larger batch runs in pieces
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    memory_limit: Option<usize>,
}

impl PlanFlags {
    pub fn apply(&self, options: &mut Options) {
        options.kernels_for = self.kernels_for;
        options.memory_limit = self.memory_limit;
    }
}

/// Outside a desktop session, Mesa's layer that orders the adapters looks for a display each time,
/// and prints "error: XDG_RUNTIME_DIR is invalid". This turns it off, unless the user steers it.
///
/// # Safety
///
/// It changes the environment, so no other thread may be running.
pub unsafe fn quieten_mesa() {
    let in_use = ["XDG_RUNTIME_DIR", "DISPLAY", "DRI_PRIME", "MESA_VK_DEVICE_SELECT", "NODEVICE_SELECT"];
    if cfg!(target_os = "linux") && in_use.iter().all(|name| std::env::var_os(name).is_none()) {
        // SAFETY: the caller has only this thread.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
}

const UNITS: [(&str, u64); 9] = [
    ("B", 1),
    ("kB", 1_000),
    ("MB", 1_000_000),
    ("GB", 1_000_000_000),
    ("TB", 1_000_000_000_000),
    ("KiB", 1 << 10),
    ("MiB", 1 << 20),
    ("GiB", 1 << 30),
    ("TiB", 1 << 40),
];

fn parse_bytes(text: &str) -> Result<usize, String> {
    let number = text.trim().trim_end_matches(char::is_alphabetic);
    let unit = Some(&text.trim()[number.len()..]).filter(|unit| !unit.is_empty()).unwrap_or("B");
    let size = UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit));
    let bytes = number.trim().parse::<f64>().ok().zip(size).map(|(count, (_, size))| count * *size as f64);
    match bytes {
        Some(bytes) if (1.0..isize::MAX as f64).contains(&bytes) => Ok(bytes as usize),
        Some(_) => Err("the size is out of range".to_owned()),
        None => Err(format!(
            "expected a size such as 512MiB; the units are {}",
            UNITS.map(|(name, _)| name).join(", ")
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::parse_bytes;

    #[test]
    fn sizes_take_decimal_and_binary_units() {
        let sizes = ["4096", "512MiB", "1.5 gib", "2kB"].map(|text| parse_bytes(text).unwrap());
        assert_eq!(sizes, [4096, 512 << 20, 3 << 29, 2000]);
    }

    #[test]
    fn sizes_that_are_unclear_or_out_of_range_are_refused() {
        for text in ["", "MiB", "512M", "0", "-1GiB", "1e30", "inf", "NaN", "1,5GiB", "1é"] {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }
}
