//! Recognises an instruction as a matrix product: C[g, m, n] = Σₖ A[g, m, k] · B[g, k, n].
//! Each of g, m, n and k stands for some of the loop's axes, so convolutions are products too.

use super::{Fold, Instr};

#[derive(Clone, Debug)]
pub(crate) struct Contraction {
    /// The numbers of the reads that are A and B.
    pub a: usize,
    pub b: usize,
    pub g: Vec<usize>,
    pub m: Vec<usize>,
    /// Holds the result's innermost axis, unless g does.
    pub n: Vec<usize>,
    pub k: Vec<usize>,
}

impl Contraction {
    /// A layer on vectors: each row of A times a B that is the same for all rows. n may have no axis.
    pub fn of_rows(instr: &Instr) -> Option<Self> {
        let plain =
            instr.fold == Fold::Sum && instr.formula.is_product() && instr.tensors_read().count() == 2;
        let vectors = instr.rows_axis == Some(0) && instr.dims[0] == 1 && (1..=2).contains(&instr.kept);
        if !(plain && vectors && instr.dims.len() == instr.kept + 1) {
            return None;
        }
        let b = instr.reads.iter().position(|read| !read.varies_with(0))?;
        let n: Vec<usize> = (1..instr.kept).collect();
        let shared = n.iter().all(|&axis| !instr.reads[1 - b].varies_with(axis));
        shared.then(|| Self { a: 1 - b, b, g: Vec::new(), m: vec![0], n, k: vec![instr.kept] })
    }

    /// `None` unless each element of one operand is used for several results, or of both.
    pub fn of(instr: &Instr) -> Option<Self> {
        let multiplies = instr.folds() && instr.fold == Fold::Sum && instr.formula.is_product();
        if !multiplies || instr.tensors_read().count() != 2 {
            return None;
        }
        let only = |read: usize, axis: usize| {
            instr.reads[read].varies_with(axis) && !instr.reads[1 - read].varies_with(axis)
        };
        let innermost = (0..instr.kept).rev().find(|&axis| only(0, axis) || only(1, axis))?;
        let (a, b) = if only(1, innermost) { (0, 1) } else { (1, 0) };
        let kept = |belongs: &dyn Fn(usize) -> bool| (0..instr.kept).filter(|&axis| belongs(axis)).collect();
        Some(Self {
            a,
            b,
            g: kept(&|axis| !only(a, axis) && !only(b, axis)),
            m: kept(&|axis| only(a, axis)),
            n: kept(&|axis| only(b, axis)),
            k: (instr.kept..instr.dims.len()).collect(),
        })
    }
}
