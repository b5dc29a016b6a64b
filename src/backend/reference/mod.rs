//! Runs a program plainly, instruction by instruction, with the library's functions. It shares no pass and no
//! kernel with the CPU path or the planner, and in `f64` it is the reference that both are checked against.

pub(crate) mod dense;
pub(crate) mod eigen;
mod elementwise;
mod product;
mod walk;

use std::collections::HashMap;

use crate::base::{Error, Result};
use crate::program::real::Real;
use crate::program::{Contraction, Instr, Location, Program, Rows, Stages, TensorId};

pub(crate) struct Interpreter<T> {
    program: Program,
    /// The slots, then the temporaries' buffers.
    buffers: Vec<Vec<T>>,
    /// Each tensor's buffer and offset.
    places: Vec<Location>,
    /// Takes the result of an instruction that reads the buffer it writes.
    spare: Vec<T>,
}

impl<T: Real> Interpreter<T> {
    pub fn new(program: Program, capacity: usize) -> Result<Self> {
        let (lens, places) = assign_buffers(&program, capacity);
        let mut buffers = Vec::new();
        for len in lens {
            let mut buffer = Vec::new();
            buffer
                .try_reserve_exact(len)
                .map_err(|cause| Error::OutOfMemory(format!("{len} numbers: {cause}")))?;
            buffer.resize(len, T::ZERO);
            buffers.push(buffer);
        }
        let mut cpu = Self { program, buffers, places, spare: Vec::new() };
        for (location, values) in std::mem::take(&mut cpu.program.contents) {
            cpu.write(location, values.values());
        }
        Ok(cpu)
    }

    pub fn write(&mut self, location: Location, values: &[f32]) {
        let place = &mut self.buffers[location.slot][location.offset..][..values.len()];
        place.iter_mut().zip(values).for_each(|(to, &value)| *to = T::from(value));
    }

    pub fn read(&self, location: Location, len: usize) -> &[T] {
        &self.buffers[location.slot][location.offset..][..len]
    }

    pub fn read_all(&self, places: &[(Location, usize)]) -> Vec<Vec<T>> {
        places.iter().map(|&(location, len)| self.read(location, len).to_vec()).collect()
    }

    pub fn run(&mut self, stages: Stages, rows: Rows) {
        self.run_watched(stages, rows, |_, _| {});
    }

    /// Calls `watch` after each instruction, with the tensor just written.
    pub fn run_watched(&mut self, stages: Stages, rows: Rows, mut watch: impl FnMut(&mut Self, TensorId)) {
        for phase in self.program.cycles.order(self.program.stages.phases(stages), rows.labels) {
            let instrs = std::mem::take(&mut self.program.phases[phase]);
            for instr in &instrs {
                self.execute(instr, rows);
                watch(self, instr.out);
            }
            self.program.phases[phase] = instrs;
        }
    }

    /// A tensor's values. A temporary's are valid until its last reader has run.
    pub fn tensor_mut(&mut self, tensor: TensorId, rows: usize) -> &mut [T] {
        let location = self.places[tensor];
        &mut self.buffers[location.slot][location.offset..]
            [..self.program.tensors[tensor].size.for_rows(rows)]
    }

    fn execute(&mut self, instr: &Instr, rows: Rows) {
        let len = |tensor: TensorId| self.program.tensors[tensor].size.for_rows(rows.here);
        let location = self.places[instr.out];
        let in_place = instr.tensors_read().any(|tensor| self.places[tensor].slot == location.slot);
        let mut buffer =
            std::mem::take(if in_place { &mut self.spare } else { &mut self.buffers[location.slot] });
        if in_place {
            buffer.resize(buffer.len().max(len(instr.out)), T::ZERO);
        }
        let out = &mut buffer[if in_place { 0 } else { location.offset }..][..len(instr.out)];
        let sources: Vec<&[T]> = instr
            .reads
            .iter()
            .map(|read| read.tensor.map_or(&[][..], |t| self.read(self.places[t], len(t))))
            .collect();
        match Contraction::of(instr) {
            Some(shape) => product::run(instr, &shape, rows.here, &sources, out),
            None => elementwise::run(instr, rows, &sources, out),
        }
        if in_place {
            self.buffers[location.slot][location.offset..][..out.len()].copy_from_slice(out);
            self.spare = buffer;
        } else {
            self.buffers[location.slot] = buffer;
        }
    }
}

/// Gives each temporary a buffer that one of its size has finished with, or a new one.
fn assign_buffers(program: &Program, capacity: usize) -> (Vec<usize>, Vec<Location>) {
    let mut lens: Vec<usize> = program.slots.iter().map(|slot| slot.for_rows(capacity)).collect();
    let mut places: Vec<Location> =
        program.tensors.iter().map(|tensor| tensor.location.unwrap_or(Location::start(0))).collect();
    let uses =
        program.phases.iter().map(|phase| phase.iter().map(|instr| instr.tensors_read().chain([instr.out])));
    let deaths = crate::program::lifetimes::last_uses(program.tensors.len(), uses, program);
    let mut free: HashMap<usize, Vec<usize>> = HashMap::new();
    for (instr, dying) in program.phases.iter().flatten().zip(deaths) {
        if program.tensors[instr.out].location.is_none() {
            let len = program.tensors[instr.out].size.for_rows(capacity);
            let reused = free.get_mut(&len).and_then(Vec::pop);
            places[instr.out] = Location::start(reused.unwrap_or_else(|| {
                lens.push(len);
                lens.len() - 1
            }));
        }
        for tensor in dying.into_iter().filter(|&tensor| program.tensors[tensor].location.is_none()) {
            free.entry(lens[places[tensor].slot]).or_default().push(places[tensor].slot);
        }
    }
    (lens, places)
}
