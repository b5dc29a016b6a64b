//! The small steps that operators are composed of. Each keeps track of the batch.

use super::lowering::Lowering;
use super::rows::{across, joined, whole};
use super::tensor::Type;
use super::value::{Lowered, OnnxValue, require};
use crate::base::shape::Range;
use crate::graph::Op;

/// The most parts that [`Lowering::unstack`] cuts from one tensor.
const FAN: usize = 4;

impl Lowering {
    /// The function `name` of `x` and a number.
    pub fn with(&mut self, name: &str, x: &OnnxValue, number: f64) -> Lowered {
        self.map(name, [x, &OnnxValue::scalar(x.element_type, number)])
    }

    pub fn scaled(&mut self, x: &OnnxValue, factor: f64) -> Lowered {
        if factor == 1.0 { Ok(x.clone()) } else { self.with("Mul", x, factor) }
    }

    /// `number` where `condition` holds, and `x` elsewhere.
    pub fn filled(&mut self, condition: &OnnxValue, number: f64, x: &OnnxValue) -> Lowered {
        self.map("Where", [condition, &OnnxValue::scalar(x.element_type, number), x])
    }

    /// `number` in the shape of `x`.
    pub fn like(&mut self, x: &OnnxValue, number: f64) -> Lowered {
        self.apply(
            Op::Expand(x.shape.clone()),
            &[OnnxValue::scalar(x.element_type, number)],
            x.places.clone(),
        )
    }

    /// The integers from `first` on, `len` in all, followed by `trailing` axes of length 1.
    pub fn numbers(&mut self, first: f64, len: usize, trailing: usize) -> Lowered {
        self.reserve(len)?;
        let shape = [vec![len], vec![1; trailing]].concat();
        Ok(OnnxValue::plain(Type::I64, shape, (0..len).map(|index| first + index as f64)))
    }

    /// Each element's index along an axis of `x`, in a shape that broadcasts to it.
    pub fn indices_along(&mut self, x: &OnnxValue, axis: usize) -> Lowered {
        self.numbers(0.0, x.shape[axis], x.rank() - axis - 1)
    }

    /// Takes `range` of one axis.
    pub fn take(&mut self, x: &OnnxValue, axis: usize, range: Range) -> Lowered {
        let mut ranges = whole(&self.full_shape(x));
        ranges[axis] = range;
        self.slice(x, ranges)
    }

    /// Takes `len` neighbours along an axis.
    pub fn part(&mut self, x: &OnnxValue, axis: usize, start: usize, len: usize) -> Lowered {
        self.take(x, axis, Range { start, step: 1, len })
    }

    pub fn reversed(&mut self, x: &OnnxValue, axis: usize) -> Lowered {
        let (x, len) = (across(x, &[axis])?, x.shape[axis]);
        self.take(&x, axis, Range { start: len.saturating_sub(1), step: -1, len })
    }

    /// Gives the axes in `range` these lengths instead.
    pub fn regroup(&mut self, x: &OnnxValue, range: std::ops::Range<usize>, lens: &[usize]) -> Lowered {
        let mut shape = self.full_shape(x);
        shape.splice(range, lens.iter().copied());
        self.reshape(x, shape)
    }

    /// Makes one axis of those in `range`.
    pub fn merge(&mut self, x: &OnnxValue, range: std::ops::Range<usize>) -> Lowered {
        let len = joined(&self.full_shape(x)[range.clone()])?;
        self.regroup(x, range, &[len])
    }

    pub fn new_axis(&mut self, x: &OnnxValue, axis: usize) -> Lowered {
        self.regroup(x, axis..axis, &[1])
    }

    /// `x` without `axes`, whose lengths are 1.
    pub fn without_axes(&mut self, x: &OnnxValue, axes: &[usize]) -> Lowered {
        if axes.is_empty() {
            return Ok(x.clone());
        }
        let shape = self.full_shape(x).into_iter().enumerate();
        self.reshape(x, shape.filter(|(axis, _)| !axes.contains(axis)).map(|(_, len)| len).collect())
    }

    /// `filling`, repeated to the shape of `x` with another length on `axis`.
    pub fn repeated(&mut self, filling: &OnnxValue, x: &OnnxValue, axis: usize, len: usize) -> Lowered {
        let mut shape = x.shape.clone();
        shape[axis] = len;
        self.apply(Op::Expand(shape), std::slice::from_ref(filling), x.places.clone())
    }

    /// Repeats each element along an axis, so that its copies are neighbours.
    pub fn interleaved(&mut self, x: &OnnxValue, axis: usize, copies: usize) -> Lowered {
        if copies == 1 {
            return Ok(x.clone());
        }
        let single = across(&self.new_axis(x, axis + 1)?, &[axis + 1])?;
        let all = self.repeated(&single, &single, axis + 1, copies)?;
        self.merge(&all, axis..axis + 2)
    }

    /// `x` with so many elements of `number` before and after it.
    pub fn padded(&mut self, x: &OnnxValue, axis: usize, pads: [usize; 2], number: f64) -> Lowered {
        if pads == [0, 0] {
            return Ok(x.clone());
        }
        let (x, filling) = (across(x, &[axis])?, OnnxValue::scalar(x.element_type, number));
        let [before, after] = pads.map(|len| self.repeated(&filling, &x, axis, len));
        self.concat(&[before?, x, after?], axis)
    }

    /// Sums over `axes`, which stay with length 1.
    pub fn sum(&mut self, x: &OnnxValue, axes: &[usize]) -> Lowered {
        if axes.is_empty() { Ok(x.clone()) } else { self.along(Op::Sum(axes.to_vec()), x, axes) }
    }

    pub fn largest(&mut self, x: &OnnxValue, axes: &[usize]) -> Lowered {
        if axes.is_empty() { Ok(x.clone()) } else { self.along(Op::Max(axes.to_vec()), x, axes) }
    }

    pub fn mean(&mut self, x: &OnnxValue, axes: &[usize]) -> Lowered {
        let sum = self.sum(x, axes)?;
        let count = axes.iter().map(|&axis| x.shape[axis]).product::<usize>();
        match x.element_type.is_float() {
            true => self.scaled(&sum, 1.0 / count as f64),
            false => self.whole_quotient(&sum, &OnnxValue::scalar(x.element_type, count as f64)),
        }
    }

    /// x / y, rounded towards 0.
    pub fn whole_quotient(&mut self, x: &OnnxValue, y: &OnnxValue) -> Lowered {
        let is_natural = |x: &OnnxValue| x.known().is_some_and(|all| all.iter().all(|e| e.value >= 0.0));
        if is_natural(x) && is_natural(y) {
            return self.map("FloorDiv", [x, y]);
        }
        let above = self.map("Abs", [x])?;
        let below = self.map("Abs", [y])?;
        let size = self.map("FloorDiv", [&above, &below])?;
        [x, y].into_iter().try_fold(size, |quotient, operand| {
            let sign = self.map("Sign", [operand])?;
            self.map("Mul", [&quotient, &sign])
        })
    }

    /// Joins tensors of one shape along a new axis.
    pub fn stack(&mut self, parts: &[OnnxValue], axis: usize) -> Lowered {
        require(!parts.is_empty() && parts.iter().all(|part| axis <= part.rank()), || {
            format!("there is nothing to join along axis {axis}")
        })?;
        let parts = parts.iter().map(|part| self.new_axis(part, axis)).collect::<Lowered<Vec<_>>>()?;
        self.concat(&parts, axis)
    }

    /// Each step along an axis, without that axis. A part's gradient has the size of what it was cut from,
    /// so a long axis is cut in stages: n steps then cost n log n, and not n².
    pub fn unstack(&mut self, x: &OnnxValue, axis: usize) -> Lowered<Vec<OnnxValue>> {
        let (x, len) = (across(x, &[axis])?, x.shape[axis]);
        if len == 1 {
            return Ok(vec![self.without_axes(&x, &[axis])?]);
        }
        let mut steps = Vec::new();
        let each = FAN.pow(len.saturating_sub(1).max(1).ilog(FAN));
        for start in (0..len).step_by(each) {
            let part = self.part(&x, axis, start, each.min(len - start))?;
            let part = if x.known().is_some() { part } else { self.map("Copy", [&part])? };
            steps.extend(self.unstack(&part, axis)?);
        }
        Ok(steps)
    }
}
