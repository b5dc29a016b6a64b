//! The numbers in a kernel that may follow from a model's lengths: sizes, strides, and constants such as a mean's 1 / n.
//!
//! They are printed with a mark before them. A specialised module has them as literals. Any other reads them from its
//! dispatch's table, so that its text, and with that its compiled code, serves other lengths too.

use crate::backend::plan::assemble::number_in;

const MARK: char = '#';

/// A `u32`.
pub(super) fn size(value: usize) -> String {
    format!("{MARK}{}u", value as u32)
}

/// A finite `f32`. A compiler gains from knowing zero or a power of two, so those stay literals.
pub(super) fn float(value: f32) -> String {
    let has_fraction = value.to_bits() << 9 != 0;
    if has_fraction { format!("{MARK}{}", literal(value)) } else { literal(value) }
}

/// A finite number. The shortest digits of the largest round up beyond it, which WGSL forbids.
pub(super) fn literal(value: f32) -> String {
    if value.abs() == f32::MAX { format!("{:e}f", f64::from(value)) } else { format!("{value:e}f") }
}

pub(super) fn as_literals(code: &str) -> String {
    code.replace(MARK, "")
}

/// The code that reads its numbers from the table's word `first` on, and those words.
pub(super) fn from_table(code: &str, first: usize) -> (String, Vec<u32>) {
    let mut words = Vec::new();
    let mut read = |word: u32| format!("offset({}u)", first + number_in(&mut words, word));
    let mut pieces = code.split(MARK);
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (digits, rest) = piece.split_at(piece.find(['u', 'f']).expect("a literal ends with its type"));
        text += &match rest.starts_with('u') {
            true => read(digits.parse().expect("a size was printed")),
            false => {
                let value: f32 = digits.parse().expect("a float was printed");
                format!("bitcast<f32>({})", read(value.to_bits()))
            }
        };
        text += &rest[1..];
    }
    (text, words)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_numbers_share_a_word_of_the_table() {
        let code = format!("i / {} % {} * {} + {} * 4u", size(77), size(5), size(77), float(-0.3));
        let (text, words) = from_table(&code, 2);
        assert_eq!(text, "i / offset(2u) % offset(3u) * offset(2u) + bitcast<f32>(offset(4u)) * 4u");
        assert_eq!(words, [77, 5, (-0.3f32).to_bits()]);
        assert_eq!(as_literals(&code), "i / 77u % 5u * 77u + -3e-1f * 4u");
    }
}
