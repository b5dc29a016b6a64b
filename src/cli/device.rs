//! The flags that choose a device, and those that shape the plan for it.

use clap::Args;
use nilgrad::{AdapterClass, Device, DeviceInfo, Encoding, Loss, Options, Precision};
use parse_size::ByteSuffix;

use crate::processes;
use crate::report::notice;

/// Opens the device of this name, with what `tune` has found for it.
pub fn open(name: &str) -> nilgrad::Result<Device> {
    let mut device = Device::select(name)?;
    if let Some(seat) =
        processes::seat().filter(|_| device.info().class.is_some() && name.parse::<u8>().is_err())
    {
        let is_named = ["auto", "gpu", "hardware"].iter().all(|word| !name.eq_ignore_ascii_case(word));
        let is_alike = |candidate: &DeviceInfo| {
            let best = device.info();
            (candidate.class, &candidate.backend) == (best.class, &best.backend)
                && (!is_named || candidate.name == best.name)
        };
        if let Some(number) = other_adapter(&Device::adapters(), is_alike, seat.local_rank) {
            device = Device::named(&number.to_string())?;
        }
    }
    let device = device.with_cache();
    if name.eq_ignore_ascii_case("auto") && device.info().class.is_none() {
        notice("no hardware GPU, so the CPU path runs; --device gpu also takes a software adapter");
    }
    Ok(device)
}

/// The processes of a machine take the adapters that are like the best in turn. `None` stands for the best.
fn other_adapter<T>(adapters: &[T], is_alike: impl Fn(&T) -> bool, local_rank: usize) -> Option<usize> {
    let alike = Vec::from_iter((0..adapters.len()).filter(|&number| is_alike(&adapters[number])));
    local_rank.checked_rem(alike.len()).filter(|&turn| turn > 0).map(|turn| alike[turn])
}

fn parse_name(text: &str) -> Result<String, &'static str> {
    let name = Some(text.trim().to_owned()).filter(|name| !name.is_empty());
    name.ok_or("it is empty; `nilgrad devices` lists the choices")
}

/// The flags of a command that runs on a device.
#[derive(Debug, Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceFlags {
    /// auto (a hardware GPU, else the CPU path), hardware, gpu (a software adapter too), cpu, or an
    /// adapter's name or number from `nilgrad devices` [default: auto; gpu for demo and tune; gpu and cpu for bench]
    #[arg(long = "device", value_name = "DEVICE", value_parser = parse_name)]
    pub choice: Option<String>,
    #[command(flatten)]
    pub plan: PlanFlags,
}

impl DeviceFlags {
    /// Opens the chosen device, or else `auto`.
    pub fn open(&self) -> nilgrad::Result<Device> {
        self.open_or("auto")
    }

    pub fn open_or(&self, default: &str) -> nilgrad::Result<Device> {
        open(self.choice.as_deref().unwrap_or(default))
    }
}

/// The flags that shape a plan, which need no device.
#[derive(Debug, Args)]
pub struct PlanFlags {
    /// Shape the kernels for a discrete, integrated or software adapter, whichever one runs them
    #[arg(long, value_name = "CLASS")]
    kernels_for: Option<AdapterClass>,
    /// Use kernels that read their sizes as they run, as those for a model's further lengths do
    #[arg(long)]
    no_specialize: bool,
    /// f32, or mixed: a GPU stores what its products read in f16, and sums in f32
    #[arg(long, value_name = "PRECISION", default_value_t)]
    precision: Precision,
    /// Hold the frozen matrices on the device as q8_0 or q4_0
    #[arg(long, value_name = "FORMAT", value_parser = parse_quantised)]
    quantize: Option<Encoding>,
    /// The most memory to hold on the device, such as 512MiB; to keep to it, a batch runs in pieces and
    /// activations are formed again [default: by the device's memory]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    memory_limit: Option<usize>,
}

fn parse_quantised(text: &str) -> Result<Encoding, &'static str> {
    let known = text.parse().ok().filter(|encoding| [Encoding::Q8_0, Encoding::Q4_0].contains(encoding));
    known.ok_or("the formats are q8_0 and q4_0")
}

impl PlanFlags {
    pub fn options(&self, loss: Loss, batch: usize) -> Options {
        let mut options = Options::new(loss, batch);
        options.kernels_for = self.kernels_for;
        options.specialize = !self.no_specialize;
        options.precision = self.precision;
        options.quantize = self.quantize;
        options.memory_limit = self.memory_limit;
        options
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

pub fn parse_bytes(text: &str) -> Result<usize, &'static str> {
    let text = text.trim().trim_start_matches('+');
    // 512M could be decimal or binary, so a unit must be written out.
    let suffix = if text.ends_with(char::is_alphabetic) { ByteSuffix::Require } else { ByteSuffix::Allow };
    // The parser wants a digit before a decimal point.
    let zero = if text.starts_with('.') { "0" } else { "" };
    match parse_size::Config::new().with_byte_suffix(suffix).parse_size(format!("{zero}{text}")) {
        Ok(bytes) if (1..isize::MAX as u64).contains(&bytes) => Ok(bytes as usize),
        Ok(_) | Err(parse_size::Error::PosOverflow) => Err("the size is out of range"),
        Err(_) => Err("expected a size such as 512MiB; the units are B, kB, MB, GB, TB, KiB, MiB, GiB, TiB"),
    }
}

#[cfg(test)]
mod tests {
    use super::{other_adapter, parse_bytes};

    #[test]
    fn a_machines_processes_take_its_like_adapters_in_turn() {
        let taken = [0, 1, 2, 3]
            .map(|rank| other_adapter(&["card", "chip", "card", "card"], |&adapter| adapter == "card", rank));
        assert_eq!(taken, [None, Some(2), Some(3), None]);
    }

    #[test]
    fn sizes_take_decimal_and_binary_units() {
        let sizes = ["4096", "512MiB", "1.5 gib", "2kB"].map(|text| parse_bytes(text).unwrap());
        assert_eq!(sizes, [4096, 512 << 20, 3 << 29, 2000]);
    }

    #[test]
    fn sizes_take_any_spelling_of_a_number() {
        let sizes = ["1e9", ".5GiB", "+2 KB", "1.5e3kB"].map(|text| parse_bytes(text).unwrap());
        assert_eq!(sizes, [1_000_000_000, 1 << 29, 2000, 1_500_000]);
    }

    #[test]
    fn sizes_that_are_unclear_or_out_of_range_are_refused() {
        for text in ["", "MiB", "512M", "0", "-1GiB", "1e30", "inf", "NaN", "1,5GiB", "1é"] {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }
}
