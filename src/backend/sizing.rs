//! How many rows of a program fit a device at once.

use crate::backend::cpu::Agenda;
use crate::backend::plan::{AdapterClass, Choices, Plan, Target};
use crate::base::{Error, Result};
use crate::program::Program;
use crate::program::precision::Precision;

/// What the rows may take by default, in elements: 2 GiB.
const DEFAULT_ROOM: usize = 1 << 29;
/// Kernels count in 32 bits.
const MOST_STEPS: usize = 1 << 30;

/// What the caller asks of a plan.
#[derive(Clone, Copy)]
pub(crate) struct Constraints {
    /// Shapes the kernels for this class, in place of the adapter's own.
    pub kernels_for: Option<AdapterClass>,
    pub fusion: bool,
    pub precision: Precision,
    /// In bytes.
    pub memory_limit: Option<usize>,
    /// Whether a mirror may trade memory for speed. It doesn't count towards the limit.
    pub mirrors: bool,
}

impl Default for Constraints {
    fn default() -> Self {
        Self { kernels_for: None, fusion: true, precision: Precision::F32, memory_limit: None, mirrors: true }
    }
}

impl Constraints {
    pub fn with_any_memory(self) -> Self {
        Self { memory_limit: Some(usize::MAX - 3), ..self }
    }
}

/// Plans for `rows` rows, or for as many as the bindings and the memory limit allow.
pub(crate) fn plan(
    program: &Program,
    rows: usize,
    constraints: Constraints,
    device: Target,
    choices: &Choices,
) -> Result<Plan> {
    let class = constraints.kernels_for.unwrap_or(device.class);
    let mirror_lines = if constraints.mirrors { device.mirror_lines } else { 0 };
    let target = Target { class, fusion: constraints.fusion, mirror_lines, ..device };
    let shorter = program.with_shortcuts(|shortcut| target.takes_shortcut(shortcut.spares_parts));
    match shorter.map(|shorter| plan_as_written(&shorter, rows, constraints, target, choices)) {
        Some(Ok(plan)) => Ok(plan),
        _ => plan_as_written(program, rows, constraints, target, choices),
    }
}

fn plan_as_written(
    program: &Program,
    rows: usize,
    constraints: Constraints,
    target: Target,
    choices: &Choices,
) -> Result<Plan> {
    let binding_limit = target.binding_limit;
    let mut most_rows = rows;
    for instr in program.phases.iter().flatten() {
        for tensor in instr.tensors_read().chain([instr.out]).map(|tensor| &program.tensors[tensor]) {
            if tensor.size.len > binding_limit {
                return Err(Error::Limit(format!(
                    "\"{}\" takes {} bytes{}, but the device can bind only {} at a time; the CPU path has no such limit",
                    tensor.label,
                    4 * tensor.size.len,
                    if tensor.size.batched { " for each row" } else { "" },
                    4 * binding_limit
                )));
            }
            if tensor.size.batched {
                most_rows = most_rows.min(binding_limit / tensor.size.len);
            }
        }
        let depth = instr.extent(instr.kept..instr.dims.len());
        if depth.len > MOST_STEPS {
            let label = &program.tensors[instr.out].label;
            return Err(Error::Limit(format!(
                "\"{label}\" sums {} terms; the limit is {MOST_STEPS}",
                depth.len
            )));
        }
        if depth.batched {
            most_rows = most_rows.min(MOST_STEPS / depth.len);
        }
    }
    let plan = fit(program, most_rows, constraints, |capacity| {
        // The chunks of a split sum can outgrow a binding when no tensor does.
        let binds = |plan: &Plan| {
            let mut bindings = plan.phases.iter().flatten().flat_map(|dispatch| &dispatch.bindings);
            bindings.all(|binding| binding.range.len() <= binding_limit)
        };
        let plan = Plan::if_it_binds(program, Target { capacity, ..target }, choices).filter(binds);
        (plan.as_ref().map_or(usize::MAX, Plan::elements), plan)
    })?;
    Ok(plan.expect("one that does not bind is beyond any limit"))
}

/// Likewise for the CPU path.
pub(super) fn agenda(program: &Program, rows: usize, constraints: Constraints) -> Result<Agenda> {
    fit(program, rows, constraints, |capacity| {
        let agenda = Agenda::new(program, capacity);
        (elements_on_cpu(program, &agenda), agenda)
    })
}

pub(super) fn elements_on_cpu(program: &Program, agenda: &Agenda) -> usize {
    let slots = program.slots.iter().map(|slot| slot.for_rows(agenda.capacity));
    slots.fold(agenda.elements(), usize::saturating_add)
}

/// Calls `make` with fewer and fewer rows, until the elements that it needs are within the limit.
fn fit<T>(
    program: &Program,
    mut rows: usize,
    constraints: Constraints,
    make: impl Fn(usize) -> (usize, T),
) -> Result<T> {
    let fixed: usize = program.slots.iter().filter(|slot| !slot.batched).map(|slot| slot.len).sum();
    let limit = constraints.memory_limit.map_or(fixed + DEFAULT_ROOM, |bytes| bytes / 4);
    rows = rows.min(MOST_STEPS);
    loop {
        let (needed, made) = make(rows);
        if needed <= limit || rows == 1 && constraints.memory_limit.is_none() && needed < usize::MAX {
            return Ok(made);
        }
        rows = match (rows, needed) {
            (1, usize::MAX) => {
                return Err(Error::Limit("one row is more than the device can bind".to_owned()));
            }
            (1, _) => {
                return Err(Error::Limit(format!(
                    "one row needs {} bytes, but the memory limit is {}",
                    4 * needed,
                    4 * limit
                )));
            }
            (_, usize::MAX) => rows / 2,
            _ => ((rows as f64 * 0.95 * limit.saturating_sub(fixed) as f64
                / (needed - fixed.min(needed - 1)) as f64) as usize)
                .max(1),
        };
    }
}
