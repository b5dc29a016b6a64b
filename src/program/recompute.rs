//! Keeps activations only at cuts through the forward pass, and forms the others again just before the sweeps that
//! need them. It is a pass from program to program, so B and the sweeps stay as they are.
//!
//! The copies are the same instructions on the same operands. So they give the same masks of dropout, and the same
//! statistics of a batch.

use std::collections::HashMap;

use super::{Instr, Kink, Program, Stages, TensorId};

/// Each rung of the ladder has segments of this share of the last one's size.
const STEP: f64 = 0.8;

/// A program's forward pass, and what the rest reads of it.
pub(crate) struct Activations<'a> {
    program: &'a Program,
    forward: &'a [Instr],
    /// For each of those instructions: the words of its result, and the number of the last that reads it.
    words: Vec<usize>,
    last_reader: Vec<usize>,
    /// Whether the sweeps read it, and whether something does that cannot take a copy.
    is_saved: Vec<bool>,
    is_pinned: Vec<bool>,
}

/// One way to cut the forward pass into segments. The last is kept whole.
pub(crate) struct Cuts {
    /// The first instruction of each segment, but for the first.
    starts: Vec<usize>,
    /// Roughly, the words that it saves.
    pub saving: usize,
}

impl<'a> Activations<'a> {
    pub fn of(program: &'a Program, rows: usize) -> Self {
        let first_phase = program.phases.first().map_or(&[][..], Vec::as_slice);
        let forward = &first_phase[..first_phase.partition_point(|instr| instr.out < program.forward_end)];
        let numbers = HashMap::<TensorId, usize>::from_iter(forward.iter().map(|instr| instr.out).zip(0..));
        let tensors = || forward.iter().map(|instr| &program.tensors[instr.out]);
        let mut activations = Self {
            program,
            forward,
            words: tensors()
                .map(|tensor| if tensor.location.is_some() { 0 } else { tensor.words(rows) })
                .collect(),
            last_reader: (0..forward.len()).collect(),
            is_saved: vec![false; forward.len()],
            is_pinned: tensors().map(|tensor| tensor.location.is_some()).collect(),
        };
        for (phase, instrs) in program.phases.iter().enumerate() {
            for (at, instr) in instrs.iter().enumerate() {
                for &number in instr.tensors_read().filter_map(|tensor| numbers.get(&tensor)) {
                    match phase {
                        0 if at < forward.len() => activations.last_reader[number] = at,
                        _ if activations.takes_copies(phase) => activations.is_saved[number] = true,
                        _ => activations.is_pinned[number] = true,
                    }
                }
            }
        }
        activations
    }

    fn takes_copies(&self, phase: usize) -> bool {
        self.program.stages.phases(Stages::STEP).contains(&phase) && !self.program.cycles.includes(phase)
    }

    fn saved_words(&self, number: usize) -> usize {
        if self.is_saved[number] && !self.is_pinned[number] { self.words[number] } else { 0 }
    }

    /// Ways to cut it, each of which saves more than the one before it, and repeats more work.
    pub fn ladder(&self) -> Vec<Cuts> {
        // Before each instruction: the words that the forward pass still needs, and those saved so far.
        let mut ending = vec![0; self.forward.len()];
        let mut crossing = vec![0_usize];
        let mut saved = vec![0_usize];
        for number in 0..self.forward.len() {
            ending[self.last_reader[number]] += self.words[number];
            crossing.push(crossing[number].saturating_add(self.words[number]) - ending[number]);
            saved.push(saved[number].saturating_add(self.saved_words(number)));
        }
        let all = saved[self.forward.len()];
        let mut ladder = Vec::<Cuts>::new();
        let sizes = std::iter::successors(Some(STEP * all as f64), |size| Some(STEP * size));
        for size in sizes.take_while(|&size| size * self.forward.len() as f64 > all.max(1) as f64) {
            let starts = self.starts(size as usize, &crossing, &saved);
            let saving = all.saturating_sub(self.held(&starts));
            if saving > ladder.last().map_or(0, |cuts| cuts.saving) {
                ladder.push(Cuts { starts, saving });
            }
        }
        ladder
    }

    /// Cuts segments of up to `size` saved words off the end, each where the least crosses.
    fn starts(&self, size: usize, crossing: &[usize], saved: &[usize]) -> Vec<usize> {
        let mut starts = Vec::new();
        let mut end = self.forward.len();
        while saved[end] > size {
            let reaching = |words: usize| saved[..end].partition_point(|&before| before < saved[end] - words);
            let earliest = reaching(size).min(end - 1);
            let places = earliest..reaching(size / 3).clamp(earliest + 1, end);
            end = places.min_by_key(|&place| crossing[place]).unwrap_or(earliest);
            starts.push(end);
        }
        starts.reverse();
        starts
    }

    /// For each instruction, its segment if its result is dropped.
    fn dropped(&self, starts: &[usize]) -> Vec<Option<usize>> {
        let segment = |number: usize| starts.partition_point(|&start| start <= number);
        let alone = |number: usize| {
            let is_inner = !self.is_pinned[number] && segment(self.last_reader[number]) == segment(number);
            Some(segment(number)).filter(|&own| is_inner && own < starts.len())
        };
        // Attention's statistics and its result come from one kernel, and so stay or go together.
        let with_partner = |number: usize| {
            let first = number - usize::from(number > 0 && self.forward[number - 1].is_statistics());
            if self.forward[first].is_statistics() {
                alone(first).and(alone(first + 1))
            } else {
                alone(number)
            }
        };
        (0..self.forward.len()).map(with_partner).collect()
    }

    /// The most words of activations that exist at a time.
    fn held(&self, starts: &[usize]) -> usize {
        let last_start = starts.last().copied().unwrap_or(0);
        let mut kept = 0;
        let mut segments = vec![0; starts.len() + 1];
        for (number, dropped) in self.dropped(starts).into_iter().enumerate() {
            match dropped.or((number >= last_start).then_some(starts.len())) {
                Some(segment) => segments[segment] += self.saved_words(number),
                None if self.is_pinned[number] => {}
                None => kept += self.words[number],
            }
        }
        kept + segments.into_iter().max().unwrap_or(0)
    }

    /// The program with these cuts, and the operations that it adds for `rows` rows.
    pub fn cut(&self, cuts: &Cuts, rows: usize) -> (Program, f64) {
        let outs = self.forward.iter().map(|instr| instr.out);
        let segments = HashMap::<TensorId, usize>::from_iter(
            outs.zip(self.dropped(&cuts.starts)).filter_map(|(out, segment)| Some((out, segment?))),
        );
        let mut waiting = self.needed_again(&segments, cuts.starts.len());
        let flops = waiting.iter().flatten().map(|instr| instr.flops(rows)).sum();
        let mut program = self.program.code();
        let mut copies = HashMap::new();
        for phase in (0..program.phases.len()).filter(|&phase| self.takes_copies(phase)) {
            let later = program.phases[phase].split_off(if phase == 0 { self.forward.len() } else { 0 });
            for instr in later {
                for &segment in instr.tensors_read().filter_map(|tensor| segments.get(&tensor)) {
                    for (number, original) in std::mem::take(&mut waiting[segment]).into_iter().enumerate() {
                        let out = program.tensors.len();
                        program.tensors.push(program.tensors[original.out].clone());
                        program.fences.extend((number == 0).then_some(out));
                        program.phases[phase].push(Instr { out, ..reading(original.clone(), &copies) });
                        copies.insert(original.out, out);
                    }
                }
                program.phases[phase].push(reading(instr, &copies));
            }
        }
        let copied_kink = |kink: &Kink| Some(Kink { choice: *copies.get(&kink.choice)?, ..*kink });
        program.kinks.extend(self.program.kinks.iter().filter_map(copied_kink));
        (program.pruned(&[]), flops)
    }

    /// For each segment, the instructions that lead to what the sweeps read of its dropped results.
    fn needed_again(&self, segments: &HashMap<TensorId, usize>, count: usize) -> Vec<Vec<&'a Instr>> {
        let mut is_needed = vec![false; self.program.tensors.len()];
        let mut needed = vec![Vec::new(); count];
        for (number, instr) in self.forward.iter().enumerate().rev() {
            let is_partner =
                number > 0 && self.forward[number - 1].is_statistics() && self.is_saved[number - 1];
            let is_wanted = self.is_saved[number] || is_needed[instr.out] || is_partner;
            if let Some(&segment) = segments.get(&instr.out).filter(|_| is_wanted) {
                instr.tensors_read().for_each(|tensor| is_needed[tensor] = true);
                needed[segment].push(instr);
            }
        }
        needed.iter_mut().for_each(|instrs| instrs.reverse());
        needed
    }
}

/// `instr`, with each tensor that it reads replaced by its copy if it has one.
fn reading(mut instr: Instr, copies: &HashMap<TensorId, TensorId>) -> Instr {
    for tensor in instr.reads.iter_mut().filter_map(|read| read.tensor.as_mut()) {
        *tensor = copies.get(tensor).copied().unwrap_or(*tensor);
    }
    instr
}
