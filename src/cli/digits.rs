//! The UCI handwritten digits, built into the command so that `demo` needs no file.

use anyhow::{Result, bail};
use nilgrad::Array;

use crate::data::{self, Data};

/// Whose data this is. Its licence asks for this to be shown.
pub const CREDIT: &str = "Optical Recognition of Handwritten Digits, E. Alpaydin and C. Kaynak, \
                          UCI Machine Learning Repository, CC BY 4.0";

/// Each pixel counts the inked dots in a block of 4 × 4.
const FULL_INK: f32 = 16.0;

/// The 8 × 8 images, `[1797, 64]` from 0 to 1, and the digit that each shows, `[1797]`.
pub fn load() -> Result<(Array, Array)> {
    let Data::Table(mut table) = data::parse(include_bytes!("../../data/digits.csv.gz"), None, "digits")?
    else {
        bail!("the built-in digits are not a table");
    };
    let labels = table.take_column("digit")?.numbers()?;
    let counts = table.numbers()?;
    Ok((Array::from_fn(counts.shape(), |at| counts.values()[at] / FULL_INK), labels))
}

#[cfg(test)]
mod tests {
    #[test]
    fn all_the_digits_load_with_pixels_from_zero_to_one() {
        let (inputs, labels) = super::load().unwrap();
        assert_eq!((inputs.shape(), labels.shape()), (&[1797, 64][..], &[1797][..]));
        assert_eq!(inputs.values()[..4], [0.0, 0.0, 5.0 / 16.0, 13.0 / 16.0]);
        assert_eq!(inputs.values().iter().copied().fold(0.0, f32::max), 1.0);
        let count = |digit: u8| labels.values().iter().filter(|&&label| label == f32::from(digit)).count();
        assert_eq!(Vec::from_iter((0..10).map(count)), [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]);
    }
}
