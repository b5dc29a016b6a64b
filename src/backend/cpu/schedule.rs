//! Gathers instructions into jobs and jobs into waves, and finds their tensors a place.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::TASK;
use super::attention::CpuAttention;
use super::finish::Finish;
use super::group::{CACHED, CORES, Group, Member, Runner};
use super::job::{CpuJob, JobKind};
use super::loops::Loop;
use super::places::Home;
use super::prepare::{overlap, prepare};
use super::product::{Product, ROWS};
use super::scatter::Scatter;
use crate::backend::memory::Slabs;
use crate::base::Encoding;
use crate::program::lines::{Cut, common_lines};
use crate::program::{Fold, Instr, Location, Program, Size, Tensor, TensorId};

/// A job of fewer cycles may leave cores idle, and so shares a wave.
const SMALL: usize = 1 << 20;
/// The elements that a group may keep alive for work that waits for its end, and may hold packed.
const HELD: usize = 1 << 20;

/// What the CPU path runs, for up to `capacity` rows.
pub(crate) struct Agenda {
    pub capacity: usize,
    pub(super) phases: Vec<Vec<Wave>>,
    /// For each tensor. The arena is the buffer after the slots.
    pub(super) places: Vec<Home>,
    pub(super) arena: usize,
    scratch: usize,
}

/// Jobs that run side by side.
#[derive(Default)]
pub(super) struct Wave {
    pub jobs: Vec<CpuJob>,
    pub cycles: usize,
}

impl Agenda {
    /// `program` with the shortcuts that the CPU path gains from, if any. With few keys the plain way keeps its weights,
    /// and is faster. It is also faster where the scores are needed anyway, as for a learned bias.
    pub fn shortened(program: &Program, capacity: usize) -> Option<Program> {
        // The shortcuts' own small sums do not count as more work.
        const LEEWAY: f64 = 1.001;
        let flops = |program: &Program| {
            (0..program.phases.len()).map(|phase| program.flops(phase, capacity)).sum::<f64>()
        };
        let shorter = program.with_shortcuts(Instr::attends_to_many)?;
        (CpuAttention::can_run(&shorter, capacity) && flops(&shorter) < LEEWAY * flops(program))
            .then_some(shorter)
    }

    pub fn new(program: &Program, capacity: usize) -> Self {
        let (tensors, phases) = prepare(program, capacity);
        let mut readers = vec![0; tensors.len()];
        phases.iter().flatten().flat_map(Instr::tensors_read).for_each(|tensor| readers[tensor] += 1);
        let mut scheduler = Scheduler {
            tensors,
            readers,
            capacity,
            replaced: HashSet::new(),
            runners: HashMap::new(),
            jobs: Vec::new(),
        };
        let phases = Vec::from_iter(phases.into_iter().map(|instrs| scheduler.phase(instrs)));
        let tensors = scheduler.tensors;

        let touched = |wave: &Wave| {
            Vec::from_iter(
                wave.jobs
                    .iter()
                    .flat_map(|job| job.reads.iter().chain(&job.writes).chain([&job.workspace]))
                    .copied(),
            )
        };
        let uses = Vec::from_iter(phases.iter().map(|waves| waves.iter().map(touched).collect()));
        let mut slabs = Slabs::unlimited();
        let places = slabs.lay_out(program, &tensors, &uses, |tensor| tensor.size.for_rows(capacity).max(1));
        let home = |(tensor, location): (&Tensor, Location)| Home { location, size: tensor.size };
        let scratch = phases.iter().flatten().flat_map(|wave| &wave.jobs).map(|job| match &job.work {
            JobKind::Group(group) => group.scratch * group.runs.min(rayon::current_num_threads()),
            _ => 0,
        });
        let scratch = scratch.max().unwrap_or(0);
        let arena = slabs.lens.into_iter().fold(0, usize::saturating_add);
        Self { places: tensors.iter().zip(places).map(home).collect(), phases, capacity, arena, scratch }
    }

    /// The memory that it takes besides the slots.
    pub fn elements(&self) -> usize {
        self.arena.saturating_add(self.scratch)
    }
}

struct Scheduler {
    tensors: Vec<Tensor>,
    /// For each tensor, the reads of it in the whole program.
    readers: Vec<usize>,
    capacity: usize,
    /// The stored tensors that the present phase reads and overwrites.
    replaced: HashSet<TensorId>,
    /// Equal layers share these, which keeps a deep network's instructions in the cache.
    runners: HashMap<(Instr, bool, Option<Finish>), Runner>,
    jobs: Vec<CpuJob>,
}

/// An instruction and what runs it, unless it is a scatter.
struct Runnable {
    instr: Instr,
    runner: Option<Runner>,
}

/// A group while it grows.
#[derive(Default)]
struct Open {
    members: Vec<Member>,
    lines: Option<Size>,
    /// The results that its members form line by line.
    made: HashSet<TensorId>,
    /// What runs before it and after it, and the results that exist only after it.
    before: Vec<Runnable>,
    after: Vec<Runnable>,
    late: HashSet<TensorId>,
    /// Of the members so far: the most elements that one touches, their time, and the elements of [`HELD`].
    touched: usize,
    cycles: usize,
    held: usize,
}

impl Scheduler {
    fn len(&self, tensor: TensorId) -> usize {
        self.tensors[tensor].size.for_rows(self.capacity)
    }

    /// `instr` with its runner. A product ends with `finish`, whose reads follow its own two.
    fn compiled(&mut self, instr: Instr, finish: Option<Finish>) -> Runnable {
        if matches!(instr.fold, Fold::Scatter { .. }) {
            return Runnable { instr, runner: None };
        }
        let mut kind = Instr { out: 0, ..instr.clone() };
        kind.reads.iter_mut().filter_map(|read| read.tensor.as_mut()).for_each(|tensor| *tensor = 0);
        kind.reads.truncate(if finish.is_some() { 2 } else { usize::MAX });
        let is_coded = instr.tensors_read().any(|tensor| self.tensors[tensor].encoding != Encoding::F32);
        let capacity = self.capacity;
        let compile =
            |(kind, _, finish): &(Instr, bool, Option<Finish>)| match Product::of(kind, capacity, is_coded) {
                Some(mut product) => {
                    product.finish = finish.clone();
                    Runner::Product { product: Arc::new(product), shares_b: false }
                }
                None => Runner::Loop(Arc::new(Loop::new(kind, capacity))),
            };
        let runner = self.runners.entry((kind, is_coded, finish)).or_insert_with_key(compile).clone();
        Runnable { instr, runner: Some(runner) }
    }

    /// Few results leave too few parts for all cores, unless their sums are cut into so many chunks too.
    fn chunks(&self, instr: &Instr, product: &Product) -> usize {
        let most = product.k.size.for_rows(self.capacity) / 256;
        // The parts of a layer's result pass from core to core, and rule out a finish.
        let room = if instr.rows_axis == Some(0) { CACHED / 2 } else { 2 * CACHED };
        1 << (room / self.len(instr.out)).min(most).clamp(1, CORES).ilog2()
    }

    /// `last` with `map` as its finish, if it is a product that forms its rows whole, and for `map` alone.
    fn finished(&mut self, last: &Runnable, map: &Instr) -> Option<Runnable> {
        let Runnable { instr, runner: Some(Runner::Product { product, .. }) } = last else { return None };
        let is_passed_on = self.readers[instr.out] == 1 && self.tensors[instr.out].location.is_none();
        if !is_passed_on || product.finish.is_some() || instr.rows_axis != Some(0) {
            return None;
        }
        let is_apart = instr.tensors_read().all(|read| !overlap(&self.tensors[read], &self.tensors[map.out]));
        let is_plain = map.tensors_read().all(|read| self.tensors[read].encoding == Encoding::F32);
        if !is_apart || !is_plain || self.chunks(instr, product) > 1 {
            return None;
        }
        let (both, finish) = Finish::of(instr, product, map)?;
        Some(self.compiled(both, Some(finish)))
    }

    fn runnables(&mut self, instrs: &[Instr]) -> Vec<Runnable> {
        let mut runnables = Vec::<Runnable>::new();
        for instr in instrs {
            let both = runnables.last().and_then(|last| self.finished(last, instr));
            runnables.pop_if(|_| both.is_some());
            runnables.push(both.unwrap_or_else(|| self.compiled(instr.clone(), None)));
        }
        runnables
    }

    fn phase(&mut self, instrs: Vec<Instr>) -> Vec<Wave> {
        self.replaced = self.replaced_by(&instrs);
        let attends = |instr: &Instr| instr.attending().is_some();
        for stretch in
            instrs.chunk_by(|last, next| !attends(last) && !attends(next) || CpuAttention::joins(last, next))
        {
            if attends(&stretch[0]) {
                self.add_attention(stretch);
            } else {
                let runnables = self.runnables(stretch);
                self.gather(runnables);
            }
        }
        self.waves()
    }

    /// The stored tensors that these instructions read and overwrite.
    fn replaced_by(&self, instrs: &[Instr]) -> HashSet<TensorId> {
        let mut written: HashMap<usize, Vec<TensorId>> = HashMap::new();
        // A put is a job of its own, and waits for the results of those who read what it replaces.
        for instr in instrs.iter().filter(|instr| !instr.fold.puts()) {
            self.tensors[instr.out]
                .location
                .iter()
                .for_each(|at| written.entry(at.slot).or_default().push(instr.out));
        }
        let made = HashSet::<_>::from_iter(instrs.iter().map(|instr| instr.out));
        let is_replaced = |&read: &TensorId| {
            let others = self.tensors[read]
                .location
                .and_then(|at| written.get(&at.slot))
                .filter(|_| !made.contains(&read));
            others.is_some_and(|others| {
                others.iter().any(|&other| overlap(&self.tensors[read], &self.tensors[other]))
            })
        };
        instrs.iter().flat_map(Instr::tensors_read).filter(is_replaced).collect()
    }

    /// Takes the jobs that have been added.
    fn waves(&mut self) -> Vec<Wave> {
        let mut waves = Vec::<Wave>::new();
        let mut written = HashSet::new();
        let mut open = false;
        for job in self.jobs.drain(..) {
            let small = job.cycles < SMALL && !job.reads.iter().any(|tensor| self.replaced.contains(tensor));
            let has_room = waves.last().is_some_and(|wave| wave.cycles < CORES * SMALL);
            if !(open && small && has_room) || job.reads.iter().any(|tensor| written.contains(tensor)) {
                waves.push(Wave::default());
                written.clear();
            }
            written.extend(job.writes.iter().copied());
            let wave = waves.last_mut().expect("one was added");
            wave.cycles = wave.cycles.saturating_add(job.cycles);
            open = small;
            wave.jobs.push(job);
        }
        waves
    }

    fn gather(&mut self, runnables: Vec<Runnable>) {
        let mut open = Open::default();
        for runnable in runnables {
            let instr = &runnable.instr;
            let reads = |set: &HashSet<TensorId>| instr.tensors_read().any(|tensor| set.contains(&tensor));
            let is_late = reads(&open.late);
            let is_free = !reads(&open.made);
            let by_rows = open.lines.is_some_and(|lines| lines.batched);
            if !is_late && self.join(&mut open, &runnable) {
                continue;
            }
            // Work on the parameters, and their gradients, need not end a group of rows.
            if by_rows && !is_late && is_free && instr.rows_axis.is_none() {
                open.before.push(runnable);
                continue;
            }
            let held: usize = instr
                .tensors_read()
                .filter(|tensor| open.made.contains(tensor))
                .map(|tensor| self.len(tensor))
                .sum();
            if by_rows && !self.tensors[instr.out].size.batched && open.held + held <= HELD {
                open.held += held;
                open.late.insert(instr.out);
                open.after.push(runnable);
                continue;
            }
            self.close(std::mem::take(&mut open));
            if !self.join(&mut open, &runnable) {
                self.add_alone(runnable);
            }
        }
        self.close(open);
    }

    /// Adds an instruction to the group, unless that leaves too few lines, or lines too long for the cache.
    fn join(&self, open: &mut Open, runnable: &Runnable) -> bool {
        let Runnable { instr, runner: Some(runner) } = runnable else { return false };
        let [results, terms] = [Cut::Results, Cut::Terms].map(|cut| instr.extent(instr.side(cut)));
        let few_results = instr.folds() && !results.batched && results.len <= CACHED / 4;
        let prefers_terms =
            few_results && terms.for_rows(self.capacity) >= if open.lines.is_some() { 1 } else { 4 * CORES };
        let cuts = [prefers_terms.then_some(Cut::Terms), Some(Cut::Results)];
        for (member, member_lines) in
            cuts.into_iter().flatten().filter_map(|cut| self.member(instr, runner, cut))
        {
            let by_lines = |tensor: &TensorId| open.made.contains(tensor) || self.replaced.contains(tensor);
            let reads = instr.reads.iter().filter_map(|read| Some((read, read.tensor.filter(by_lines)?)));
            let read_lines =
                reads.map(|(read, tensor)| instr.lines(member.cut, read, self.tensors[tensor].size));
            let Some(lines) =
                read_lines.chain(open.lines.map(Some)).try_fold(member_lines, |a, b| common_lines(a, b?))
            else {
                continue;
            };
            let count = lines.for_rows(self.capacity);
            let touched = open.touched.max(member.touched);
            let cycles = open.cycles.saturating_add(member.cycles);
            let mut held = open.held;
            if let Runner::Product { product, shares_b: true } = &member.runner {
                held += product.packed_len(self.capacity);
                if instr.reads[product.reads[1]].tensor.as_ref().is_some_and(by_lines) || held > HELD {
                    continue;
                }
            }
            let spreads = (count >= CORES || cycles < 2 * TASK) && touched / count <= 2 * CACHED;
            if spreads || open.lines.is_none() && matches!(member.runner, Runner::Loop(_)) {
                open.lines = Some(lines);
                open.touched = touched;
                open.cycles = cycles;
                open.held = held;
                if member.cut == Cut::Terms { &mut open.late } else { &mut open.made }.insert(instr.out);
                open.members.push(member);
                return true;
            }
        }
        false
    }

    /// `instr` as a member that is cut this way, with the most lines that it allows. `None` if it runs better alone.
    fn member(&self, instr: &Instr, runner: &Runner, cut: Cut) -> Option<(Member, Size)> {
        let side = instr.side(cut);
        let capacity = self.capacity;
        let steps = instr.steps(capacity) as usize;
        let moves = instr.reads.iter().filter(|read| side.is_empty() || read.varies_with(side.start));
        let touched = moves.filter_map(|read| Some(self.len(read.tensor?).min(steps))).sum::<usize>()
            + if cut == Cut::Results { self.len(instr.out) } else { 0 };
        let member = |runner, cycles| Member { instr: instr.clone(), runner, cut, touched, cycles };
        let Runner::Product { product, .. } = runner else {
            let cycles = (steps / 8).saturating_mul(instr.formula.steps.len()).saturating_add(100);
            return Some((member(runner.clone(), cycles), instr.extent(side)));
        };
        let sides = if cut == Cut::Terms { vec![&product.k] } else { vec![&product.m, &product.g] };
        let along = sides.iter().position(|candidate| candidate.axes.first() == Some(&side.start))?;
        let leading = sides[along].axes.iter().zip(side).take_while(|(axis, next)| **axis == *next);
        let lines = instr.extent(leading.map(|(_, axis)| axis));
        let len = sides[along].size.for_rows(capacity);
        let shares_b = cut == Cut::Results && along == 0;
        let pays = match (cut, product.packed_len(capacity)) {
            (Cut::Terms, _) => len >= CORES * 2 * ROWS,
            (_, packed) => !shares_b || packed <= CACHED / 4 || len >= CORES * ROWS && packed <= 2 * CACHED,
        };
        let cycles = product.cycles(capacity);
        pays.then(|| (member(Runner::Product { product: product.clone(), shares_b }, cycles), lines))
    }

    fn close(&mut self, open: Open) {
        let Some(lines) = open.lines else { return };
        self.gather(open.before);
        let mut inner: HashMap<TensorId, usize> = HashMap::new();
        let all_reads = Vec::from_iter(open.members.iter().flat_map(|member| member.instr.tensors_read()));
        all_reads.iter().for_each(|&tensor| *inner.entry(tensor).or_default() += 1);
        let leaves = |tensor: TensorId| {
            self.tensors[tensor].location.is_some()
                || self.readers[tensor] > inner.get(&tensor).copied().unwrap_or(0)
        };
        let replaced = all_reads.iter().filter(|tensor| self.replaced.contains(tensor));
        let by_lines: HashMap<TensorId, bool> =
            open.made.iter().chain(replaced).map(|&tensor| (tensor, leaves(tensor))).collect();
        let in_memory = |tensor: &TensorId| by_lines.get(tensor) != Some(&false);
        let writes = open.members.iter().map(|member| member.instr.out).filter(in_memory).collect();
        let reads = all_reads.into_iter().filter(|tensor| !open.made.contains(tensor)).collect();
        let group = Group::new(open.members, lines, &by_lines, &self.tensors, self.capacity);
        self.add(group.workspace(), JobKind::Group(group), (reads, writes), open.cycles);
        self.gather(open.after);
    }

    fn add_alone(&mut self, Runnable { instr, runner }: Runnable) {
        let tensors = (instr.tensors_read().collect(), vec![instr.out]);
        let len = self.len(instr.out);
        if let Some(scatter) = Scatter::of(&instr, self.capacity) {
            let cycles = (4.0 * instr.steps(self.capacity) + (len / 8) as f64) as usize;
            return self.add(0, JobKind::Scatter(instr, Box::new(scatter)), tensors, cycles);
        }
        let Some(Runner::Product { product, .. }) = runner else {
            unreachable!("a loop can always start a group")
        };
        let chunks = self.chunks(&instr, &product);
        let cycles = product.cycles(self.capacity);
        self.add(
            if chunks > 1 { chunks * len } else { 0 },
            JobKind::Product(instr, product, chunks),
            tensors,
            cycles,
        );
    }

    fn add_attention(&mut self, instrs: &[Instr]) {
        let writes = Vec::from_iter(instrs.iter().map(|instr| instr.out));
        let reads =
            instrs.iter().flat_map(Instr::tensors_read).filter(|read| !writes.contains(read)).collect();
        let cycles = instrs.iter().map(|instr| instr.flops(self.capacity) / 32.0).sum::<f64>() as usize;
        let attention = CpuAttention::new(instrs, self.capacity);
        self.add(attention.workspace(), JobKind::Attention(attention), (reads, writes), cycles);
    }

    fn add(
        &mut self,
        workspace: usize,
        work: JobKind,
        (reads, writes): (Vec<TensorId>, Vec<TensorId>),
        cycles: usize,
    ) {
        self.tensors.push(Tensor::temporary(Size::fixed(workspace), "".into()));
        self.jobs.push(CpuJob { work, reads, writes, workspace: self.tensors.len() - 1, cycles });
    }
}
