//! Runs instructions on tensors that are too large for one binding, even for a single row.
//!
//! Such a tensor lies whole in a buffer of its own. Each instruction that touches it is cut into pieces, and a piece
//! binds only the span of the tensor that it needs. The planner cannot see that spans are parts of one tensor, so
//! fences keep the pieces in their place.

use crate::backend::memory::ALIGNMENT;
use crate::base::{Encoding, Error, Result};
use crate::program::formula::Formula;
use crate::program::lifetimes::last_uses;
use crate::program::{Fold, Instr, Join, Location, Program, Read, Size, Tensor, TensorId};

/// The most pieces of one instruction. A large transpose would need a great many.
const MOST_PIECES: usize = 1024;

/// The same program for one row, in which no tensor has more than `limit` words. `None` if none has anyway.
pub(super) fn within(program: &Program, limit: usize) -> Result<Option<Program>> {
    let is_large = Vec::from_iter(program.tensors.iter().map(|tensor| tensor.words(1) > limit));
    let is_cut = |instr: &Instr| instr.tensors_read().chain([instr.out]).any(|tensor| is_large[tensor]);
    if !program.phases.iter().flatten().any(is_cut) {
        return Ok(None);
    }
    let mut spanner = Spanner { program: program.code(), is_large: &is_large, limit, pieces: Vec::new() };
    spanner.give_slots(program, is_cut);
    for (phase, instrs) in program.phases.iter().enumerate() {
        spanner.program.phases[phase].clear();
        let mut follows_pieces = false;
        for instr in instrs {
            match is_cut(instr) {
                true => spanner.cut(instr.clone(), 0).ok_or_else(|| refusal(program, instr, limit))?,
                false => spanner.pieces.push(instr.clone()),
            }
            if follows_pieces || is_cut(instr) || program.fences.contains(&instr.out) {
                spanner.program.fences.insert(spanner.pieces[0].out);
            }
            follows_pieces = is_cut(instr);
            spanner.program.phases[phase].append(&mut spanner.pieces);
        }
    }
    // A kink's choice would be formed where it is read, when its operand's slot may hold something else.
    spanner.program.kinks.clear();
    Ok(Some(spanner.program))
}

fn refusal(program: &Program, instr: &Instr, limit: usize) -> Error {
    let tensors = instr.tensors_read().chain([instr.out]).map(|tensor| &program.tensors[tensor]);
    let largest = tensors.max_by_key(|tensor| tensor.words(1)).expect("an instruction has a result");
    Error::Limit(format!(
        "\"{}\" takes {} bytes{}, the device can bind only {} at a time, and \"{}\" cannot work on it in parts; \
         the CPU path has no such limit",
        largest.label,
        4 * largest.words(1),
        if largest.size.batched { " for each row" } else { "" },
        4 * limit,
        program.tensors[instr.out].label
    ))
}

struct Spanner<'a> {
    program: Program,
    is_large: &'a [bool],
    limit: usize,
    /// Those of the instruction in hand.
    pieces: Vec<Instr>,
}

impl Spanner<'_> {
    /// Puts each result that is formed in pieces into a slot, which later ones of its size use again.
    fn give_slots(&mut self, original: &Program, is_cut: impl Fn(&Instr) -> bool) {
        let uses = original
            .phases
            .iter()
            .map(|phase| phase.iter().map(|instr| instr.tensors_read().chain([instr.out])));
        let deaths = last_uses(original.tensors.len(), uses, original);
        let mut free = Vec::<Location>::new();
        for (instr, dying) in original.phases.iter().flatten().zip(deaths) {
            if is_cut(instr) && original.tensors[instr.out].location.is_none() {
                let size = original.tensors[instr.out].size;
                let reused = free.iter().position(|at| self.program.slots[at.slot] == size);
                let location =
                    reused.map_or_else(|| Location::start(self.program.add_slot(size)), |at| free.remove(at));
                let tensor = &mut self.program.tensors[instr.out];
                tensor.location = Some(location);
                tensor.half = false;
            }
            let temporaries = dying.into_iter().filter(|&tensor| original.tensors[tensor].location.is_none());
            free.extend(temporaries.filter_map(|tensor| self.program.tensors[tensor].location));
        }
    }

    /// Adds the pieces of an instruction whose results start at element `first` of its tensor.
    fn cut(&mut self, instr: Instr, first: usize) -> Option<()> {
        let is_whole = |read: &Read| {
            instr.looks_up(read) || self.program.tensors[read.tensor.unwrap_or(0)].encoding != Encoding::F32
        };
        let large_reads = || {
            instr
                .reads
                .iter()
                .filter(|read| read.tensor.is_some_and(|tensor| self.is_large.get(tensor) == Some(&true)))
        };
        if instr.attending().is_some()
            || instr.fold.puts()
            || large_reads().any(is_whole)
            || self.pieces.len() > MOST_PIECES
        {
            return None;
        }
        // Half a binding leaves room for alignment, and for a sum that is split.
        let is_too_wide = |read: &&Read| {
            let (low, high) = read.at.bounds(&instr.dims);
            (high - low) as usize >= self.limit / 2
        };
        let result = instr.result();
        let Some(widest) = [&result].into_iter().chain(large_reads()).find(is_too_wide) else {
            return self.add_piece(instr, first);
        };
        let reach = |&axis: &usize| widest.at.strides[axis].unsigned_abs() * (instr.dims[axis] - 1);
        let axis = (0..instr.dims.len()).max_by_key(reach)?;
        if axis >= instr.kept {
            return self.cut_terms(instr, axis, first);
        }
        // Only the outermost axis cuts the results into runs, and each must start a quad.
        let axis = (0..instr.kept).find(|&axis| instr.dims[axis] > 1)?;
        let stride = result.at.strides[axis] as usize;
        let [head, tail] = halves(&instr, axis, if stride.is_multiple_of(4) { 1 } else { 4 })?;
        let middle = first + head.dims[axis] * stride;
        self.cut(head, first)?;
        self.cut(tail, middle)
    }

    /// Folds each half of an axis by itself, and then joins the two.
    fn cut_terms(&mut self, instr: Instr, axis: usize, first: usize) -> Option<()> {
        let size = self.result_size(&instr);
        let mut reads = Vec::new();
        for half in halves(&instr, axis, 1)? {
            let location = Some(Location::start(self.program.add_slot(size)));
            let out = self.add_tensor(Tensor { location, ..self.program.tensors[instr.out].helper(size) });
            self.cut(Instr { out, ..half }, 0)?;
            reads.push(Read::plain(Some(out), vec![1]));
        }
        let keeps_largest = matches!(instr.fold, Fold::Max | Fold::Scatter { join: Join::Max, .. });
        let (formula, _) = Formula::record(2, |v| {
            if keeps_largest { v[1].nan().select(v[1], v[0].max(v[1])) } else { v[0] + v[1] }
        });
        self.add_piece(Instr::map(instr.out, vec![size.len], size.batched, formula, reads), first)?;
        self.program.fences.insert(self.pieces.last()?.out);
        Some(())
    }

    fn result_size(&self, instr: &Instr) -> Size {
        match instr.fold {
            Fold::Scatter { .. } => self.program.tensors[instr.out].size,
            _ => instr.extent(0..instr.kept),
        }
    }

    /// Points an instruction at the spans that it touches.
    fn add_piece(&mut self, mut instr: Instr, first: usize) -> Option<()> {
        let len = Some(self.result_size(&instr).len).filter(|&len| len <= self.limit / 2)?;
        instr.out = self.span(instr.out, first, len);
        for read in &mut instr.reads {
            let Some(tensor) = read.tensor.filter(|&tensor| self.is_large.get(tensor) == Some(&true)) else {
                continue;
            };
            // A padded read may lie outside the tensor.
            let last = self.program.tensors[tensor].size.len - 1;
            let [low, high] =
                <[isize; 2]>::from(read.at.bounds(&instr.dims)).map(|at| (at.max(0) as usize).min(last));
            let start = low / ALIGNMENT * ALIGNMENT;
            read.at.offset -= start as isize;
            read.tensor =
                Some(self.span(tensor, start, (high + 1).next_multiple_of(4).min(last + 1) - start));
        }
        self.pieces.push(instr);
        Some(())
    }

    fn span(&mut self, tensor: TensorId, start: usize, len: usize) -> TensorId {
        let whole = &self.program.tensors[tensor];
        let location = whole.location.map(|at| at.plus(start));
        self.add_tensor(Tensor { location, ..whole.helper(Size { len, ..whole.size }) })
    }

    fn add_tensor(&mut self, tensor: Tensor) -> TensorId {
        self.program.tensors.push(tensor);
        self.program.tensors.len() - 1
    }
}

/// The instruction on each half of an axis. The first has a multiple of `grain` steps, and of four if it can.
fn halves(instr: &Instr, axis: usize, grain: usize) -> Option<[Instr; 2]> {
    let len = instr.dims[axis];
    let middle = [4, grain]
        .into_iter()
        .map(|grain| (len / 2).next_multiple_of(grain))
        .find(|&middle| middle > 0 && middle < len)?;
    let [mut head, mut tail] = [instr.clone(), instr.clone()];
    head.dims[axis] = middle;
    tail.dims[axis] = len - middle;
    for linear in tail.reads.iter_mut().flat_map(Read::linears_mut) {
        linear.offset += middle as isize * linear.strides[axis];
    }
    Some([head, tail])
}
