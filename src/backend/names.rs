//! The names by which a user chooses a device.

use crate::backend::device::Device;
use crate::base::{Error, Result};

impl Device {
    /// The device that a user means by `name`, in any letter case: [`auto`](Self::auto),
    /// [`hardware`](Self::hardware), [`gpu`](Self::gpu), [`cpu`](Self::cpu), or else an adapter's number or a part
    /// of its name, as for [`named`](Self::named).
    pub fn select(name: &str) -> Result<Self> {
        match name.trim().to_lowercase().as_str() {
            "" => Err(Error::Usage("the device's name is empty".to_owned())),
            "auto" => Self::auto(),
            "hardware" => Self::hardware(),
            "gpu" => Self::gpu(),
            "cpu" => Ok(Self::cpu()),
            _ => Self::named(name.trim()),
        }
    }
}
