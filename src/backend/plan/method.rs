//! Chooses how a kernel is run, from its shape and the class of adapter.

use std::fmt;

use super::kernel::Kernel;
use super::strides::{Stride, loads_quads, stride};
use super::target::{AdapterClass, Target};
use super::tiles::{LONGEST_SUM, ProductMethod, Sharing, Split, choose_product};
use crate::program::attending::TILE;
use crate::program::{Contraction, Instr, Size};

/// The invocations of a workgroup on a GPU. All kernels have as many, so that any can share a dispatch.
pub(super) const THREADS: usize = 256;
/// Those of attention whose sums a workgroup keeps in registers.
pub(super) const FEATURES_OF_WORKGROUP: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FoldMethod {
    /// Whether the data runs along the folded axes, not along the results.
    pub along_fold: bool,
    /// Whether four elements are loaded at a time, in that direction.
    pub wide: bool,
    /// Results in a workgroup, and invocations for each.
    pub slots: usize,
    pub lanes: usize,
    /// Whether the invocations of a subgroup join their parts directly.
    pub subgroups: bool,
    pub split: Split,
}

impl FoldMethod {
    pub fn wide_results(&self) -> bool {
        self.wide && !self.along_fold
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Method {
    Map { wide: bool, threads: usize, repeats: usize },
    Fold(FoldMethod),
    Product(ProductMethod),
    Attention,
}

/// A dispatch's workgroups: the product of ⌈size / share⌉ over some sizes.
#[derive(Clone, Debug)]
pub(crate) struct Grid(pub(super) Vec<(Size, usize)>);

impl Grid {
    pub fn workgroups(&self, rows: usize) -> usize {
        self.0.iter().map(|(size, share)| size.for_rows(rows).div_ceil(*share)).product()
    }
}

impl Method {
    pub(super) fn choose(kernel: &Kernel, target: &Target, instances: usize) -> Self {
        let Target { class, capacity, .. } = *target;
        let head = kernel.head();
        if head.attending().is_some() {
            return Self::Attention;
        }
        if !head.folds() {
            let size = head.extent(0..head.kept);
            let (threads, repeats) = match class {
                // Starting a workgroup is dear there.
                AdapterClass::Software => {
                    (32, (size.for_rows(capacity) / 1024).clamp(1, 32).next_power_of_two())
                }
                _ => (THREADS, 1),
            };
            return Self::Map { wide: size.len.is_multiple_of(4), threads, repeats };
        }
        match product_sizes(head, capacity) {
            Some([g, m, n, k]) => {
                let can_wait = !kernel.tensors[head.out].size.batched;
                let matrices = target.matrices.filter(|_| kernel.multiplies_halves());
                Self::Product(choose_product(
                    &Target { matrices, ..*target },
                    [g * instances, m, n, k],
                    can_wait,
                ))
            }
            // A kernel on lines was formed because its folds need no splitting when it runs alone.
            None => {
                Self::Fold(choose_fold(head, target, if kernel.passes.is_empty() { instances } else { 1 }))
            }
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Map { .. } => "map",
            Self::Fold(_) => "fold",
            Self::Product(_) => "product",
            Self::Attention => "attention",
        }
    }

    pub fn threads(&self) -> usize {
        match self {
            Self::Map { threads, .. } => *threads,
            Self::Fold(fold) => fold.slots * fold.lanes,
            Self::Product(product) => product.threads(),
            Self::Attention => THREADS,
        }
    }

    pub fn splits(&self) -> usize {
        match self {
            Self::Map { .. } | Self::Attention => 1,
            Self::Fold(FoldMethod { split, .. }) | Self::Product(ProductMethod { split, .. }) => split.count,
        }
    }

    pub(super) fn grid(&self, head: &Instr) -> Grid {
        let results = head.extent(0..head.kept);
        let width = |wide: bool| if wide { 4 } else { 1 };
        Grid(match self {
            Self::Map { wide, threads, repeats } => vec![(results, width(*wide) * threads * repeats)],
            Self::Fold(fold) => vec![(
                Size { len: results.len * fold.split.count, ..results },
                fold.slots * width(fold.wide_results()),
            )],
            Self::Product(ProductMethod { tile, lanes, split, .. }) => {
                let shape = Contraction::of(head).expect("the method was chosen for a product");
                let [g, m, n] = [shape.g, shape.m, shape.n].map(|axes| head.extent(axes));
                vec![(g, 1), (m, tile[0] * lanes[0]), (n, tile[1] * lanes[1]), (Size::fixed(split.count), 1)]
            }
            Self::Attention => {
                let features = head.dims.len() - 1;
                let own = head.extent([head.attended_axes().0]);
                vec![
                    (head.extent(0..features - 2), 1),
                    (own, TILE),
                    (head.extent([features]), FEATURES_OF_WORKGROUP),
                ]
            }
        })
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        if let Self::Product(ProductMethod { tile, lanes, slices, sharing, .. }) = self {
            write!(f, ", {}×{} tiles of {}×{}", lanes[0], lanes[1], tile[0], tile[1])?;
            if let Sharing::Matrices(_) = sharing {
                write!(f, " by cooperative matrices")?;
            } else if *slices > 1 {
                write!(f, " in {slices} slices")?;
            }
        }
        if self.splits() > 1 { write!(f, ", in {} chunks", self.splits()) } else { Ok(()) }
    }
}

/// A product whose m and n end with the axis along which their operand runs, where that lets it load quads. In a
/// filter's gradient that is the image's channels, though the result has the taps last.
pub(super) fn product_shape(head: &Instr) -> Option<Contraction> {
    let mut shape = Contraction::of(head)?;
    for (read, side_axes) in [(&head.reads[shape.a], &mut shape.m), (&head.reads[shape.b], &mut shape.n)] {
        let mut turned = side_axes.clone();
        turned.sort_by_key(|&axis| read.at.strides[axis] == 1 && head.rows_axis != Some(axis));
        if !loads_quads(read, head, side_axes)
            && !loads_quads(read, head, &shape.k)
            && loads_quads(read, head, &turned)
        {
            *side_axes = turned;
        }
    }
    Some(shape)
}

/// [g, m, n, k], unless a tile would be a single row or column. Nor is a strided depthwise convolution's Wᵀ a product
/// here: its tiles would be nearly empty, and each would load one value from many lines of channels.
pub(super) fn product_sizes(head: &Instr, capacity: usize) -> Option<[usize; 4]> {
    let shape = Contraction::of(head)?;
    let runs_along_groups = shape.g.last() == Some(&(head.kept - 1));
    let sizes = [shape.g, shape.m, shape.n, shape.k].map(|axes| head.extent(axes).for_rows(capacity));
    (sizes[1].min(sizes[2]) > if runs_along_groups { 4 } else { 1 }).then_some(sizes)
}

pub(super) fn choose_fold(head: &Instr, target: &Target, instances: usize) -> FoldMethod {
    let Target { class, capacity, .. } = *target;
    let (kept, folded): (Vec<usize>, Vec<usize>) = (0..head.dims.len()).partition(|&axis| axis < head.kept);
    let score = |axes: &[usize]| {
        let wide = head.extent(axes.iter().copied()).len.is_multiple_of(4);
        let vectors =
            head.reads.iter().filter(|read| wide && stride(read, &head.dims, axes) == Stride::Vector).count();
        let dense = head
            .reads
            .iter()
            .filter(|read| axes.last().is_some_and(|&axis| read.at.strides[axis] == 1))
            .count();
        (dense, vectors, wide)
    };
    let along_fold = score(&folded) >= score(&kept);
    let wide = score(if along_fold { &folded } else { &kept }).2;
    let [results, depth] = [kept, folded].map(|axes| head.extent(axes).for_rows(capacity));
    let results = if wide && !along_fold { results / 4 } else { results };

    let (slots, lanes) = if class == AdapterClass::Software {
        (16, 1)
    } else {
        // Share a result among invocations until the chip is full, or so that their loads are adjacent.
        let wanted = (class.busy() / (results * instances)).max(if along_fold { 32 } else { 1 });
        let most = if along_fold { THREADS } else { THREADS / results.min(16) };
        let lanes = 1 << wanted.min(most).min(depth / 8).max(1).ilog2();
        (THREADS / lanes, lanes)
    };
    let wanted = class.busy() / (results * instances * lanes);
    FoldMethod {
        along_fold,
        wide,
        slots,
        lanes,
        subgroups: target.subgroups && lanes > 1,
        split: Split::of(depth, wanted, 64 * lanes.max(8), LONGEST_SUM * lanes),
    }
}
