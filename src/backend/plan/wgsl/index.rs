//! Addresses as WGSL.

use super::numbers;
use crate::backend::plan::strides::runs;
use crate::program::Linear;

/// Some axes of a loop, and the WGSL expression that counts along them in row-major order.
#[derive(Clone, Copy)]
pub(super) struct LoopCounter<'a> {
    pub axes: &'a [usize],
    pub value: &'a str,
}

/// `linear` as a `u32`. Negative values wrap, so that one comparison tests both of a guard's ends.
pub(super) fn expression(linear: &Linear, dims: &[usize], counters: &[LoopCounter]) -> String {
    let mut terms = Vec::new();
    for counter in counters {
        let runs = runs(&linear.strides, dims, counter.axes);
        for (place, &(len, stride)) in runs.iter().enumerate().filter(|(_, run)| run.1 != 0) {
            let mut term = counter.value.to_owned();
            let inner: usize = runs[place + 1..].iter().map(|run| run.0).product();
            if inner > 1 {
                term += &format!(" / {}", numbers::size(inner));
            }
            // The outermost axis needs no remainder, and it is the one that the rows lengthen.
            if place > 0 {
                term = remainder(&term, len);
            }
            if stride != 1 {
                term += &format!(" * {}", numbers::size(stride as usize));
            }
            terms.push(term);
        }
    }
    if linear.offset != 0 || terms.is_empty() {
        terms.push(numbers::size(linear.offset as usize));
    }
    terms.join(" + ")
}

/// FXC loses the top bit of `x % 8u * 16u` where it knows that the lower bits are set, as in the last lane of a quad.
/// It does so for each power of two from 4, and gets the same number right as a difference.
fn remainder(value: &str, len: usize) -> String {
    let divisor = numbers::size(len);
    match len > 2 && len.is_power_of_two() {
        true => format!("({value} - {value} / {divisor} * {divisor})"),
        false => format!("{value} % {divisor}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transposed_address_avoids_the_remainder_that_fxc_gets_wrong() {
        let linear = Linear { strides: vec![48, 1, 6], offset: 0 };
        let address = expression(&linear, &[2, 6, 8], &[LoopCounter { axes: &[0, 1, 2], value: "i" }]);
        assert_eq!(numbers::as_literals(&address), "i / 48u * 48u + i / 8u % 6u + (i - i / 8u * 8u) * 6u");
    }
}
