//! The UCI handwritten digits, built into the command so that `demo` needs no file.

use nilgrad::data::parse_array;
use nilgrad::{Array, Result};

use crate::report::notices;

/// Whose data this is. Its licence asks for this to be shown.
pub const CREDIT: &str = "Optical Recognition of Handwritten Digits, E. Alpaydin and C. Kaynak, \
                          UCI Machine Learning Repository, CC BY 4.0";

/// Each pixel counts the inked dots in a block of 4 × 4.
const FULL_INK: f32 = 16.0;
const PIXELS: usize = 64;

/// The 8 × 8 images, `[1797, 64]` from 0 to 1, and the digit that each shows, `[1797]`.
pub fn load() -> Result<(Array, Array)> {
    let table = parse_array(include_bytes!("../../data/digits.csv.gz"), "digits", &notices())?;
    // The digit is the last column.
    let (rows, cell) =
        (table.rows(), |row: usize, column: usize| table.values()[row * (PIXELS + 1) + column]);
    let pixels = Array::from_fn([rows, PIXELS], |at| cell(at / PIXELS, at % PIXELS) / FULL_INK);
    Ok((pixels, Array::from_fn([rows], |row| cell(row, PIXELS))))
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
