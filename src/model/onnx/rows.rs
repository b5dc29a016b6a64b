//! Follows the batch through the operations, to prove that none mixes its rows.
//!
//! Shape arithmetic runs on the full shapes at one concrete batch size, while the graph gets the
//! shapes of one row. Each function here applies an operation, and works out where the batch lies in
//! its result. Where it can't, it fails with [`Fault::MixesRows`].

use super::lowering::Lowering;
use super::tensor::Type;
use super::value::{Element, Fault, Lowered, OnnxValue, Place, require};
use crate::base::shape::{Range, broadcast, element_count};
use crate::graph::Op;
use crate::graph::function::Function;

pub(crate) const USES_BATCH_SIZE: Fault = Fault::MixesRows("uses the batch size as a value");
pub(crate) const ALONG_BATCH: Fault = Fault::MixesRows("works along the batch axis");
pub(crate) const PAIRS_ROWS: Fault =
    Fault::MixesRows("pairs the batch axis with an axis that is not the batch");
const REGROUPS_ROWS: Fault = Fault::MixesRows("regroups the rows of the batch");
/// With sizes of 32 bits, an axis holds the stand-in for a dynamic batch only 4,294 times.
pub(crate) const TOO_LONG: Fault = Fault::MixesRows("makes an axis too long to follow the batch in it");

/// How a lowering treats the batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum BatchMode {
    /// One row of a file that takes any batch size.
    Dynamic,
    /// One row of a file that has this batch size written into its shapes.
    Baked(usize),
    /// All of this many rows as one.
    Whole(usize),
}

impl BatchMode {
    /// The factor between a full shape and that of the graph.
    pub fn factor(self) -> usize {
        match self {
            // A large prime divides no other length, and lies beyond any slice of the first few rows.
            Self::Dynamic => 1_000_003,
            Self::Baked(rows) => rows,
            Self::Whole(_) => 1,
        }
    }
}

/// The places of `x` that `keep` accepts. It is a `fault` if `x` has a batch and none is left.
fn surviving(x: &OnnxValue, fault: Fault, keep: impl Fn(&Place) -> bool) -> Lowered<Vec<Place>> {
    let places: Vec<Place> = x.places.iter().copied().filter(keep).collect();
    if places.is_empty() && !x.places.is_empty() { Err(fault) } else { Ok(places) }
}

/// `x`, for an operation that combines or picks elements along `axes`.
pub(crate) fn across(x: &OnnxValue, axes: &[usize]) -> Lowered {
    let places = surviving(x, ALONG_BATCH, |place| !axes.contains(&place.axis))?;
    Ok(OnnxValue { places, ..x.clone() })
}

/// The places of `x` once axes have been put in front, up to `rank`.
fn shifted(x: &OnnxValue, rank: usize) -> impl Iterator<Item = Place> {
    x.places.iter().map(move |place| Place { axis: place.axis + rank - x.rank(), ..*place })
}

/// The elements of a full shape, unless even 64 bits cannot count them.
pub(crate) fn full_count(lens: &[usize]) -> Option<u64> {
    lens.iter().try_fold(1_u64, |count, &len| count.checked_mul(len as u64))
}

/// The length of one axis in place of these.
pub(crate) fn joined(lens: &[usize]) -> Lowered<usize> {
    element_count(lens).ok_or(TOO_LONG)
}

/// The ranges that take all of `shape`.
pub(crate) fn whole(shape: &[usize]) -> Vec<Range> {
    shape.iter().map(|&len| Range { start: 0, step: 1, len }).collect()
}

impl Lowering {
    /// The shape that ONNX gives `x`.
    pub fn full_shape(&self, x: &OnnxValue) -> Vec<usize> {
        let mut shape = x.shape.clone();
        if let Some(place) = x.places.first() {
            shape[place.axis] *= self.batch.factor();
        }
        shape
    }

    fn row_shape(&self, mut full: Vec<usize>, places: &[Place]) -> Vec<usize> {
        if let Some(place) = places.first() {
            full[place.axis] /= self.batch.factor();
        }
        full
    }

    /// Where the batch lies in the result of broadcasting `operands`. On `own_axes` of the result
    /// the operands need not agree.
    pub fn common_places(&mut self, operands: &mut [OnnxValue], own_axes: &[usize]) -> Lowered<Vec<Place>> {
        let rank = operands.iter().map(OnnxValue::rank).max().unwrap_or(0);
        let leader = operands.iter().filter(|x| !x.places.is_empty()).min_by_key(|x| !self.is_batched(x));
        let Some(leader) = leader.cloned() else { return Ok(Vec::new()) };
        let mut places: Vec<Place> = shifted(&leader, rank).collect();
        let len = |x: &OnnxValue, place: &Place| {
            (place.axis + x.rank()).checked_sub(rank).map(|x_axis| x.shape[x_axis])
        };
        for x in operands {
            let agrees = |x: &OnnxValue, place: &Place| {
                shifted(x, rank).any(|x_place| x_place == *place) && len(x, place) == len(&leader, place)
            };
            if !x.places.is_empty() && !places.iter().any(|place| agrees(x, place)) {
                *x = self.without_batch(x)?;
            }
            if !x.places.is_empty() {
                places.retain(|place| agrees(x, place));
            } else if let [place] = places[..]
                && self.batch.factor() > 1
                && !own_axes.contains(&place.axis)
                && len(x, &place).is_some_and(|len| len != 1)
            {
                let rows = len(&leader, &place).unwrap_or(1);
                *x = self.first_row(x, place.axis + x.rank() - rank, rows)?;
            }
        }
        Ok(places)
    }

    /// Undoes the guess that an axis which [`Self::expand`] made as long as a baked batch is the batch.
    fn without_batch(&mut self, x: &OnnxValue) -> Lowered {
        let whole_axis = matches!(x.places[..], [place] if x.shape[place.axis] == 1);
        if self.is_batched(x) || self.batch == BatchMode::Dynamic || !whole_axis {
            return Err(PAIRS_ROWS);
        }
        self.apply(Op::Expand(self.full_shape(x)), std::slice::from_ref(x), Vec::new())
    }

    /// The part for one row, `len` long, of a constant that is the same all along a batch-sized `axis`.
    fn first_row(&mut self, x: &OnnxValue, axis: usize, len: usize) -> Lowered {
        let inside: usize = x.shape[axis + 1..].iter().product();
        let repeats = |block: &[Element]| block[inside..] == block[..block.len() - inside];
        let fits = x.shape[axis] == len * self.batch.factor() && !x.shape.contains(&0);
        if !fits || !x.known().is_some_and(|all| all.chunks(x.shape[axis] * inside).all(repeats)) {
            return Err(PAIRS_ROWS);
        }
        let mut ranges = whole(&x.shape);
        ranges[axis].len = len;
        self.apply(Op::Slice(ranges), std::slice::from_ref(x), Vec::new())
    }

    /// The element-wise function `name`, without settings.
    pub fn map<const N: usize>(&mut self, name: &str, operands: [&OnnxValue; N]) -> Lowered {
        self.elementwise(name, [0.0; 2], operands.map(OnnxValue::clone).into())
    }

    pub fn elementwise(&mut self, name: &str, settings: [f64; 2], mut operands: Vec<OnnxValue>) -> Lowered {
        let places = self.common_places(&mut operands, &[])?;
        let function = Function::named(name).ok_or_else(|| format!("there is no function {name}"))?;
        let like = &operands[if name == "Where" { operands.len() - 1 } else { 0 }];
        let element_type = if function.gives_truth { Type::Bool } else { like.element_type };
        Ok(self.apply(Op::Elementwise(function, settings), &operands, places)?.of_type(element_type))
    }

    /// The product of two operands of rank 2 or more.
    pub fn matmul(&mut self, a: &OnnxValue, b: &OnnxValue) -> Lowered {
        let mut operands = [across(a, &[a.rank() - 1])?, across(b, &[b.rank() - 2])?];
        let rank = a.rank().max(b.rank());
        let places = self.common_places(&mut operands, &[rank - 2, rank - 1])?;
        self.apply(Op::MatMul, &operands, places)
    }

    /// `op`, which works along `axes` and keeps them.
    pub fn along(&mut self, op: Op, x: &OnnxValue, axes: &[usize]) -> Lowered {
        let x = across(x, axes)?;
        let places = x.places.clone();
        self.apply(op, &[x], places)
    }

    pub fn concat(&mut self, parts: &[OnnxValue], axis: usize) -> Lowered {
        let first = &parts[0];
        let mismatch = |x: &OnnxValue| {
            format!("shapes {:?} and {:?} cannot be joined on axis {axis}", first.shape, x.shape)
        };
        parts.iter().try_for_each(|x| require(x.rank() == first.rank(), || mismatch(x)))?;
        let filled = parts.iter().filter(|x| x.shape[axis] > 0);
        let mut parts: Vec<OnnxValue> = filled.map(|x| across(x, &[axis])).collect::<Lowered<_>>()?;
        if parts.len() < 2 {
            return Ok(parts.pop().unwrap_or_else(|| first.clone()));
        }
        let places = self.common_places(&mut parts, &[])?;
        for x in &parts {
            let fits = (0..x.rank()).all(|other| other == axis || x.shape[other] == parts[0].shape[other]);
            require(fits, || mismatch(x))?;
        }
        self.apply(Op::Concat(axis), &parts, places)
    }

    pub fn transpose(&mut self, x: &OnnxValue, order: &[usize]) -> Lowered {
        require(order.len() == x.rank() && (0..x.rank()).all(|axis| order.contains(&axis)), || {
            format!("{order:?} is no order of the axes of {:?}", x.shape)
        })?;
        let moved = order.iter().enumerate().flat_map(|(axis, &from)| {
            x.places.iter().filter(move |place| place.axis == from).map(move |&place| Place { axis, ..place })
        });
        self.apply(Op::Transpose(order.to_vec()), std::slice::from_ref(x), moved.collect())
    }

    /// Takes `ranges` of the full shape.
    pub fn slice(&mut self, x: &OnnxValue, mut ranges: Vec<Range>) -> Lowered {
        let all = whole(&self.full_shape(x));
        if ranges == all {
            return Ok(x.clone());
        }
        let places = surviving(x, ALONG_BATCH, |place| ranges[place.axis] == all[place.axis])?;
        for place in &places {
            ranges[place.axis].len = x.shape[place.axis];
        }
        self.apply(Op::Slice(ranges), std::slice::from_ref(x), places)
    }

    /// Gives `x` the full shape `full`. The count of elements inside the batch's place stays the same.
    pub fn reshape(&mut self, x: &OnnxValue, full: Vec<usize>) -> Lowered {
        let from = self.full_shape(x);
        require(full_count(&full) == full_count(&from), || format!("cannot reshape {from:?} to {full:?}"))?;
        let mut places = Vec::new();
        for place in x.places.iter().filter(|_| !from.contains(&0)) {
            let inside = place.inner * x.shape[place.axis + 1..].iter().product::<usize>();
            for (axis, len) in full.iter().enumerate() {
                let Some(after) = element_count(&full[axis + 1..]) else { continue };
                let with_batch = |inner: usize| inner.checked_mul(self.batch.factor());
                if inside.is_multiple_of(after)
                    && with_batch(inside / after).is_some_and(|all| len.is_multiple_of(all))
                {
                    places.push(Place { axis, inner: inside / after });
                }
            }
        }
        places.sort_unstable();
        places.dedup();
        if places.is_empty() && !x.places.is_empty() {
            return Err(REGROUPS_ROWS);
        }
        self.reshape_row(x, self.row_shape(full, &places), places)
    }

    /// Gives a row of `x` this shape. The caller knows where the batch then lies.
    pub fn reshape_row(&mut self, x: &OnnxValue, shape: Vec<usize>, places: Vec<Place>) -> Lowered {
        places.iter().try_for_each(|place| joined(&[shape[place.axis], self.batch.factor()]).map(drop))?;
        if shape == x.shape {
            return Ok(OnnxValue { places, ..x.clone() });
        }
        self.apply(Op::Reshape(shape), std::slice::from_ref(x), places)
    }

    /// Broadcasts `x` with the full shape `target`. Expanding to the batch size only marks that axis,
    /// since every row can share what does not depend on the input.
    pub fn expand(&mut self, x: &OnnxValue, target: &[Element]) -> Lowered {
        require(target.iter().all(|len| len.value >= 0.0), || "its shape has a negative length".to_owned())?;
        let lens: Vec<usize> = target.iter().map(|len| len.value as usize).collect();
        let from = self.full_shape(x);
        let full = broadcast(&from, &lens)?;
        let rank = full.len();
        let factor = self.batch.factor();
        let old_len =
            |axis: usize| (axis + from.len()).checked_sub(rank).map_or(1, |from_axis| from[from_axis]);
        let from_batch = |axis: &usize| {
            (axis + target.len())
                .checked_sub(rank)
                .is_some_and(|target_axis| target[target_axis].follows_batch())
        };

        let mut places: Vec<Place> =
            shifted(x, rank).filter(|place| old_len(place.axis) == full[place.axis]).collect();
        if x.places.is_empty() {
            let baked = matches!(self.batch, BatchMode::Baked(2..));
            let guess = (0..rank).find(|&axis| baked && old_len(axis) == 1 && full[axis] == factor);
            let axis = (0..rank).find(from_batch).or(guess);
            let fits =
                |&axis: &usize| old_len(axis) == 1 && full[axis] > 0 && full[axis].is_multiple_of(factor);
            places.extend(axis.filter(fits).map(|axis| Place { axis, inner: full[axis] / factor }));
        } else if places.is_empty() {
            return Err(ALONG_BATCH);
        }
        if (0..rank).filter(from_batch).any(|axis| places.iter().all(|place| place.axis != axis)) {
            return Err(USES_BATCH_SIZE);
        }
        let shape = self.row_shape(full, &places);
        if shape == x.shape {
            return Ok(OnnxValue { places, ..x.clone() });
        }
        self.apply(Op::Expand(shape), std::slice::from_ref(x), places)
    }
}
