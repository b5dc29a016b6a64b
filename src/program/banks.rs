//! Banks: slots that hold many tensors side by side.

use std::collections::HashMap;

use super::Location;

/// Tensors share a bank up to this many elements (64 MiB), so that one loop can cover them all.
const BANK_LEN: usize = 1 << 24;

/// The room that a tensor takes in a bank. Kernels load four elements at a time.
pub(crate) fn padded_len(shape: &[usize]) -> usize {
    shape.iter().product::<usize>().next_multiple_of(4)
}

/// Lays tensors of these shapes out one after another. Returns each bank's length, and each tensor's bank and offset.
pub(crate) fn pack<'a>(shapes: impl Iterator<Item = &'a [usize]>) -> (Vec<usize>, Vec<Location>) {
    let mut lens = Vec::new();
    let mut places = Vec::new();
    for len in shapes.map(padded_len) {
        if lens.last().is_none_or(|filled| filled + len > BANK_LEN) {
            lens.push(0);
        }
        let bank = lens.len() - 1;
        places.push(Location { slot: bank, offset: lens[bank] });
        lens[bank] += len;
    }
    (lens, places)
}

/// Where a tensor lies that outlives any program: in the shared slot of this name and length.
#[derive(Clone, Debug)]
pub(crate) struct SharedPlace {
    pub slot: String,
    pub len: usize,
    pub offset: usize,
}

/// Such places, by the tensors' names.
pub(crate) type Placement = HashMap<String, SharedPlace>;
