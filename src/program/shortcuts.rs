//! A second way to some results, which a back end may take. The phases always have the plain way, which the
//! reference runs and tangents follow.

use std::collections::HashMap;

use super::{Instr, Over, Program, Size, TensorId, View, Writer};

#[derive(Clone, Debug)]
pub(crate) struct Shortcut {
    /// Some of them write tensors that plain instructions write too, and take the place of those.
    pub instrs: Vec<Instr>,
}

impl Writer {
    /// Keeps what `write` writes apart, as a shortcut. It may read only what exists before each result that it replaces.
    pub fn shortcut(&mut self, write: impl FnOnce(&mut Self)) {
        let last = self.program.phases.len() - 1;
        let start = self.program.phases[last].len();
        write(self);
        let instrs = self.program.phases[last].split_off(start);
        self.program.shortcuts.push(Shortcut { instrs });
    }

    /// A tensor for a shortcut to write.
    pub fn unwritten(&mut self, dims: &[usize], batched: bool) -> View {
        View::whole(self.tensor(Size { len: dims.iter().product(), batched }, None), dims)
    }

    /// The same, with its axes in the order of `like`, and with rows if that has them.
    pub fn unwritten_like(&mut self, dims: &[usize], like: &View) -> View {
        let size = Size { len: dims.iter().product(), batched: self.is_batched(like) };
        View::laid_out(self.tensor(size, None), dims, &like.order())
    }

    /// Sums `terms` along some axes into the tensor that `result` covers.
    pub fn sum_into(&mut self, result: &View, axes: &[usize], terms: &View) {
        self.compute(Over::sum(axes).in_order(&result.order()), &[terms], |v| v[0]);
        let sum = self.program.phases.last_mut().and_then(|phase| phase.last_mut());
        sum.expect("it has just been written").out = result.read.tensor.expect("a result is a tensor");
    }
}

impl Program {
    /// For each tensor that a shortcut writes, the number of that.
    pub(super) fn shortcuts_by_result(&self) -> HashMap<TensorId, usize> {
        let numbered = self.shortcuts.iter().enumerate();
        numbered
            .flat_map(|(number, shortcut)| shortcut.instrs.iter().map(move |instr| (instr.out, number)))
            .collect()
    }

    /// With those shortcuts in place of the plain way that have a `wanted` instruction; `None` if there are none.
    pub fn with_shortcuts(&self, wanted: impl Fn(&Instr) -> bool) -> Option<Self> {
        let mut by_result = self.shortcuts_by_result();
        by_result.retain(|_, number| self.shortcuts[*number].instrs.iter().any(&wanted));
        // Tangents read the plain way's inner results, so nothing would be saved.
        if by_result.is_empty() || self.has_tangents {
            return None;
        }
        let mut program = self.clone();
        let mut shortcuts = std::mem::take(&mut program.shortcuts);
        for phase in &mut program.phases {
            let replaced = |instr: Instr| match by_result.get(&instr.out) {
                Some(&number) => std::mem::take(&mut shortcuts[number].instrs),
                None => vec![instr],
            };
            *phase = std::mem::take(phase).into_iter().flat_map(replaced).collect();
        }
        program.form_masks_in_attention();
        Some(program.pruned(&[]))
    }
}
