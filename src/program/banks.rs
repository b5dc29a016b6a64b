//! Banks: slots that hold many tensors side by side.

use std::collections::HashMap;

use super::Location;
use crate::base::Encoding;

/// Tensors share a bank up to this many words (64 MiB), so that one loop can cover them all.
const BANK_LEN: usize = 1 << 24;

/// The room that a tensor takes in a bank. Kernels load four elements at a time.
pub(crate) fn padded_len(shape: &[usize]) -> usize {
    shape.iter().product::<usize>().next_multiple_of(4)
}

/// Lays tensors of these lengths out one after another, in banks that have one encoding each. Returns each bank's length
/// and encoding, and each tensor's bank and offset.
pub(crate) fn pack(
    tensors: impl Iterator<Item = (usize, Encoding)>,
) -> (Vec<(usize, Encoding)>, Vec<Location>) {
    let mut banks = Vec::<(usize, Encoding)>::new();
    let mut places = Vec::new();
    for (len, encoding) in tensors {
        let len = len.next_multiple_of(encoding.grain());
        let last = banks.iter().rposition(|&(_, other)| other == encoding);
        let bank =
            last.filter(|&bank| encoding.words(banks[bank].0 + len) <= BANK_LEN).unwrap_or_else(|| {
                banks.push((0, encoding));
                banks.len() - 1
            });
        places.push(Location { slot: bank, offset: banks[bank].0 });
        banks[bank].0 += len;
    }
    (banks, places)
}

/// Where a tensor lies that outlives any program: in the shared slot of this name and length.
#[derive(Clone, Debug)]
pub(crate) struct SharedPlace {
    pub slot: String,
    pub len: usize,
    pub offset: usize,
    pub encoding: Encoding,
}

/// Such places, by the tensors' names.
pub(crate) type Placement = HashMap<String, SharedPlace>;
