//! Attention as instructions that keep its scores to themselves. Only [shortcuts](super::shortcuts) have them.
//!
//! The loop's axes are some stacks, the queries, the keys and the features. Each instruction forms one or two
//! *pairings*, sums over the features for each query and key. Its formula makes a coefficient of those, and its
//! result is the sum of an operand's rows with these coefficients.

use std::ops::Range;

use super::formula::{Expr, Formula};
use super::{Fold, Instr, Read, View, Writer};

/// The queries, and the keys, that are worked on together.
pub(crate) const TILE: usize = 64;

/// The most tensors for masks, scales and dropout. A GPU's kernel has at most 16, and the backward one needs 8 of its own.
pub(crate) const MOST_EXTRAS: usize = 8;

/// With up to four keys for each feature of a query, all the scores take no more memory than a usual hidden layer.
pub(crate) fn has_few_keys(keys: usize, features: usize) -> bool {
    keys <= 4 * features
}

/// The tiles of scores that a mask leaves open: the least and the greatest of a tile's number along the keys, less
/// that along the queries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Band(pub isize, pub isize);

impl Band {
    pub fn whole(queries: usize, keys: usize) -> Self {
        Self(1 - queries.div_ceil(TILE) as isize, keys.div_ceil(TILE) as isize - 1)
    }

    /// With the keys in the place of the queries.
    pub fn turned(self) -> Self {
        Self(-self.1, -self.0)
    }

    /// Those among so many keys that these queries may attend to.
    pub fn keys_for(self, queries: &Range<usize>, keys: usize) -> Range<usize> {
        let key = |tile: usize, more: isize| (tile.saturating_add_signed(more) * TILE).min(keys);
        key(queries.start / TILE, self.0)..key(queries.end.div_ceil(TILE), self.1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Yield {
    /// For each query, the largest coefficient and 1 / Σ exp(coefficient − that).
    Statistics,
    /// The softmax of the coefficients of the `Statistics` right before it, times its own.
    Mixed,
    /// A plain sum for each query, or for each key.
    ForQueries,
    ForKeys,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attending {
    pub outcome: Yield,
    pub band: Band,
    /// The operand of the formula that stands for each pairing.
    pub pairings: [Option<u8>; 2],
}

/// What such an instruction reads after its formula's operands.
pub(crate) struct Roles<T> {
    /// Of each pairing, the factor that goes with the queries and the one that goes with the keys.
    pub pairings: [[T; 2]; 2],
    pub summed: T,
    /// Where the result goes.
    pub result: T,
}

const ROLES: usize = 6;

impl<T> Roles<T> {
    fn in_order([a, b, c, d, summed, result]: [T; ROLES]) -> Self {
        Self { pairings: [[a, b], [c, d]], summed, result }
    }
}

impl Instr {
    pub fn attending(&self) -> Option<Attending> {
        if let Fold::Attention(attending) = self.fold { Some(attending) } else { None }
    }

    /// Whether it attends, and not to [few keys](has_few_keys).
    pub fn attends_to_many(&self) -> bool {
        self.attending().is_some()
            && matches!(self.dims[..], [.., keys, features] if !has_few_keys(keys, features))
    }

    pub fn is_statistics(&self) -> bool {
        self.attending().is_some_and(|attending| attending.outcome == Yield::Statistics)
    }

    /// Whether it is a part of attention's backward pass.
    pub fn goes_back(&self) -> bool {
        self.attending()
            .is_some_and(|attending| matches!(attending.outcome, Yield::ForQueries | Yield::ForKeys))
    }

    /// The reads that come before its [`Roles`].
    pub fn formula_reads(&self) -> usize {
        self.reads.len() - ROLES
    }

    pub fn roles(&self) -> Roles<&Read> {
        Roles::in_order(self.reads.last_chunk().expect("it attends").each_ref())
    }

    /// The numbers of those reads.
    pub fn role_numbers(&self) -> Roles<usize> {
        Roles::in_order(std::array::from_fn(|place| self.formula_reads() + place))
    }

    /// The axis along which the result lies, of the queries or the keys, then the other one, and the band as
    /// seen from the first.
    pub fn attended_axes(&self) -> (usize, usize, Band) {
        let Attending { outcome, band, .. } = self.attending().expect("it attends");
        let keys = self.dims.len() - 2;
        if outcome == Yield::ForKeys { (keys, keys - 1, band.turned()) } else { (keys - 1, keys, band) }
    }

    /// The share of the scores that lie in its band.
    pub fn open_share(&self) -> f64 {
        let (own, other, band) = self.attended_axes();
        let [owns, others] = [own, other].map(|axis| self.dims[axis]);
        let tiles = (0..owns).step_by(TILE).map(|start| start..owns.min(start + TILE));
        let open = tiles.map(|tile| tile.len() as f64 * band.keys_for(&tile, others).len() as f64);
        open.sum::<f64>() / owns as f64 / others as f64
    }

    /// Whether it has the same first pairing as `other`, on the same side, so that one kernel can serve both.
    pub fn attends_with(&self, other: &Self) -> bool {
        let outcomes =
            self.attending().zip(other.attending()).map(|(own, other)| (other.outcome, own.outcome));
        matches!(outcomes, Some((Yield::Statistics, Yield::Mixed) | (Yield::ForKeys, Yield::ForKeys)))
            && (&self.dims, self.roles().pairings[0]) == (&other.dims, other.roles().pairings[0])
    }
}

impl Writer {
    /// All views have the loop's axes. `rule` gets the two pairings, and then the `operands`.
    pub fn attend(
        &mut self,
        (outcome, band): (Yield, Band),
        Roles { pairings: [[a, b], [c, d]], summed, result }: Roles<&View>,
        operands: &[View],
        rule: impl for<'a> FnOnce(&[Expr<'a>]) -> Expr<'a>,
    ) {
        let (formula, used) = Formula::record(2 + operands.len(), rule);
        let pairings = [0, 1].map(|pairing| used.iter().position(|&at| at == pairing).map(|at| at as u8));
        let stand_in = View::counting(&a.dims, 0, 0);
        let views = used.iter().map(|&at| at.checked_sub(2).map_or(&stand_in, |at| &operands[at]));
        let with_rows = |view: &View| {
            let size = view.read.tensor.map(|tensor| self.program.tensors[tensor].size);
            let mut read = view.read.clone();
            read.linears_mut().for_each(|linear| linear.strides.insert(0, 0));
            read.at.strides[0] = size.filter(|size| size.batched).map_or(0, |size| size.len as isize);
            read
        };
        let mut reads = Vec::from_iter(views.chain([a, b, c, d, summed, result]).map(with_rows));
        let out = reads.last_mut().and_then(|address| address.tensor.take()).expect("a result is a tensor");
        let dims = [&[1], &a.dims[..]].concat();
        self.add(Instr {
            out,
            kept: dims.len() - 2,
            dims,
            rows_axis: self.is_batched(result).then_some(0),
            fold: Fold::Attention(Attending { outcome, band, pairings }),
            formula,
            reads,
        });
    }
}
