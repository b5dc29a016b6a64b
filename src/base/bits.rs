//! Values of a few bits.

/// The bits of a quantised value. They divide −1 to 1 into equal steps, and each value stands for the middle of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BitDepth(u32);

impl BitDepth {
    pub fn new(bits: i64) -> Result<Self, String> {
        match bits {
            1 | 2 | 4 | 8 => Ok(Self(bits as u32)),
            _ => Err(format!("a grid's values can have 1, 2, 4 or 8 bits, not {bits}")),
        }
    }

    pub fn count(self) -> u32 {
        self.0
    }

    /// The steps from 0 to 1. A power of two, so that every device finds a value's step without rounding.
    pub fn steps(self) -> f32 {
        (1 << (self.0 - 1)) as f32
    }

    /// The number of a value's step, from 0.
    pub fn code(self, value: f32) -> u8 {
        ((value * self.steps()).floor() + self.steps()).clamp(0.0, 2.0 * self.steps() - 1.0) as u8
    }

    pub fn value(self, code: u8) -> f32 {
        (f32::from(code) + 0.5) / self.steps() - 1.0
    }
}
