//! Views: a tensor seen through other axes. Transposing, slicing, broadcasting and padding change
//! the view and move no data.

use super::{Linear, Read, TensorId};
use crate::base::shape::{Range, contiguous_strides};

/// The axes are those of one row; the writer adds the rows' own axis to each instruction.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct View {
    pub dims: Vec<usize>,
    pub read: Read,
}

impl View {
    /// A whole tensor in row-major order.
    pub fn whole(tensor: TensorId, dims: &[usize]) -> Self {
        Self::of(Some(tensor), dims, contiguous_strides(dims))
    }

    /// A whole tensor whose axes lie in memory in this order, the outermost first.
    pub fn laid_out(tensor: TensorId, dims: &[usize], order: &[usize]) -> Self {
        Self::whole(tensor, &Vec::from_iter(order.iter().map(|&axis| dims[axis]))).untransposed(order)
    }

    /// Each element's index along `axis`, as its value.
    pub fn index(dims: &[usize], axis: usize) -> Self {
        Self::of(None, dims, Linear::index(axis, dims.len()).strides)
    }

    /// `first` at the first element, and `step` more at each next one in row-major order.
    pub fn counting(dims: &[usize], first: isize, step: isize) -> Self {
        let mut view =
            Self::of(None, dims, contiguous_strides(dims).iter().map(|stride| stride * step).collect());
        view.read.at.offset = first;
        view
    }

    fn of(tensor: Option<TensorId>, dims: &[usize], strides: Vec<isize>) -> Self {
        Self {
            dims: dims.to_vec(),
            read: Read { tensor, at: Linear { offset: 0, strides }, guards: Vec::new() },
        }
    }

    pub fn len(&self) -> usize {
        self.dims.iter().product()
    }

    /// Whether its elements follow each other in memory.
    pub fn is_contiguous(&self) -> bool {
        let mut axes = self.dims.iter().zip(&self.read.at.strides).zip(contiguous_strides(&self.dims));
        self.read.guards.is_empty() && axes.all(|((&len, &stride), dense)| len == 1 || stride == dense)
    }

    /// The axes as they lie in memory, the outermost first. Those along which it repeats keep their places.
    pub fn order(&self) -> Vec<usize> {
        let step = |axis: usize| if self.dims[axis] > 1 { self.read.at.strides[axis].abs() } else { 0 };
        let mut moving = Vec::from_iter((0..self.dims.len()).filter(|&axis| step(axis) > 0));
        moving.sort_by_key(|&axis| std::cmp::Reverse(step(axis)));
        let mut moving = moving.into_iter();
        (0..self.dims.len())
            .map(|axis| (step(axis) > 0).then(|| moving.next()).flatten().unwrap_or(axis))
            .collect()
    }

    /// The same elements in another shape, if no new axis spans old ones that lie apart.
    pub fn reshaped(&self, dims: &[usize]) -> Option<Self> {
        let mut runs = self.read.runs(&self.dims, 0..self.dims.len());
        let mut run = runs.pop();
        let mut used = 1;
        // For each new axis: the old one whose stride it multiplies, and by how much.
        let mut steps = vec![None; dims.len()];
        for (step, &len) in steps.iter_mut().zip(dims).rev() {
            if len > 1 && run.is_some_and(|run| run.len == used) {
                run = runs.pop();
                used = 1;
            }
            let Some(run) = run else { continue };
            *step = Some((run.axis, used as isize));
            used *= len;
            if !run.len.is_multiple_of(used) {
                return None;
            }
        }
        let mut read = self.read.clone();
        for linear in read.linears_mut() {
            let stride = |step: &Option<(usize, isize)>| step.map_or(0, |(old, by)| linear.strides[old] * by);
            linear.strides = steps.iter().map(stride).collect();
        }
        Some(Self { dims: dims.to_vec(), read })
    }

    /// A view with new axes. `old(axis)` gives the index on each present axis as an offset and a
    /// list of (new axis, factor). Where that leaves the axis, the new view reads 0.
    pub fn reindexed(&self, dims: &[usize], old: impl Fn(usize) -> (isize, Vec<(usize, isize)>)) -> Self {
        let indices: Vec<Linear> = (0..self.dims.len())
            .map(|axis| {
                let (offset, terms) = old(axis);
                let mut strides = vec![0; dims.len()];
                terms
                    .into_iter()
                    .filter(|&(new, _)| dims[new] > 1)
                    .for_each(|(new, factor)| strides[new] += factor);
                Linear { offset, strides }
            })
            .collect();
        let mut read = self.read.clone();
        for linear in read.linears_mut() {
            let weighted = || indices.iter().zip(&linear.strides);
            *linear = Linear {
                offset: linear.offset
                    + weighted().map(|(index, stride)| index.offset * stride).sum::<isize>(),
                strides: (0..dims.len())
                    .map(|new| weighted().map(|(index, s)| index.strides[new] * s).sum())
                    .collect(),
            };
        }
        read.guards.extend(indices.into_iter().zip(self.dims.iter().copied()));
        read.guards.retain(|(guard, len)| {
            let (low, high) = guard.bounds(dims);
            low < 0 || high >= *len as isize
        });
        Self { dims: dims.to_vec(), read }
    }

    /// Lays the present axes on the axes `place(axis)` of `dims`, and repeats along the others.
    /// An axis of length 1 is broadcast.
    pub fn placed(&self, dims: &[usize], place: impl Fn(usize) -> usize) -> Self {
        self.reindexed(dims, |axis| (0, if self.dims[axis] == 1 { vec![] } else { vec![(place(axis), 1)] }))
    }

    /// Broadcasts as NumPy does.
    pub fn broadcast(&self, dims: &[usize]) -> Self {
        self.placed(dims, |axis| axis + dims.len() - self.dims.len())
    }

    /// Axis `i` of the result is the present axis `order[i]`.
    pub fn transposed(&self, order: &[usize]) -> Self {
        let dims: Vec<usize> = order.iter().map(|&axis| self.dims[axis]).collect();
        let inverse = inverse(order);
        self.placed(&dims, |axis| inverse[axis])
    }

    /// Undoes [`View::transposed`].
    pub fn untransposed(&self, order: &[usize]) -> Self {
        self.transposed(&inverse(order))
    }

    pub fn sliced(&self, ranges: &[Range]) -> Self {
        let dims: Vec<usize> = ranges.iter().map(|range| range.len).collect();
        self.reindexed(&dims, |axis| (ranges[axis].start as isize, vec![(axis, ranges[axis].step)]))
    }

    /// The elements `start`, `start + step`, … of one axis, `len` in all, with zeros for those outside it.
    pub fn along(&self, axis: usize, start: isize, step: isize, len: usize) -> Self {
        let mut dims = self.dims.clone();
        dims[axis] = len;
        self.reindexed(
            &dims,
            |old| if old == axis { (start, vec![(old, step)]) } else { (0, vec![(old, 1)]) },
        )
    }
}

fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    order.iter().enumerate().for_each(|(place, &axis)| inverse[axis] = place);
    inverse
}
