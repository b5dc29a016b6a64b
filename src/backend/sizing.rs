//! Makes a program fit a device's bindings and its memory: first with fewer rows at once, and then by forming
//! activations again.

use crate::backend::cpu::Agenda;
use crate::backend::plan::{AdapterClass, Choices, Plan, Target};
use crate::backend::spans;
use crate::base::{Error, Result};
use crate::program::Program;
use crate::program::precision::Precision;
use crate::program::recompute::Activations;

/// What the rows may take by default, in words, unless a quarter of the budget is more: 2 GiB. Larger pieces than that
/// would be no faster.
const DEFAULT_ROOM: usize = 1 << 29;
/// Kernels count in 32 bits.
const MOST_STEPS: usize = 1 << 30;

/// What the caller asks of a plan.
#[derive(Clone, Copy)]
pub(crate) struct Constraints {
    /// Shapes the kernels for this class, in place of the adapter's own.
    pub kernels_for: Option<AdapterClass>,
    pub fusion: bool,
    pub specialize: bool,
    pub precision: Precision,
    /// In bytes: the caller's own, and what the device has where that is known.
    pub memory_limit: Option<usize>,
    pub budget: Option<usize>,
    /// Whether to form activations again even where they would fit.
    pub is_frugal: bool,
    /// The most rows to run at once.
    pub piece: Option<usize>,
    /// Whether pieces are of no use, so that what the whole batch lacks is to be told.
    pub at_once: bool,
    /// Whether a mirror may trade memory for speed. It doesn't count towards the limit.
    pub mirrors: bool,
}

impl Default for Constraints {
    fn default() -> Self {
        Self {
            kernels_for: None,
            fusion: true,
            specialize: true,
            precision: Precision::F32,
            memory_limit: None,
            budget: None,
            is_frugal: false,
            piece: None,
            at_once: false,
            mirrors: true,
        }
    }
}

impl Constraints {
    pub fn with_any_memory(self) -> Self {
        Self { memory_limit: Some(usize::MAX - 3), ..self }
    }

    /// The same, but within so many bytes if any. The caller's own limit has then proved too high, and only caps that.
    pub(super) fn below(self, ceiling: Option<usize>) -> Self {
        if ceiling.is_none() {
            return self;
        }
        let budget = [ceiling, self.budget, self.memory_limit].into_iter().flatten().min();
        Self { memory_limit: None, budget, ..self }
    }
}

/// A plan or an agenda that fits.
pub(crate) struct Fitted<T> {
    pub made: T,
    pub footprint: Footprint,
}

impl<T> Fitted<T> {
    pub(super) fn map<U>(self, change: impl FnOnce(T) -> U) -> Fitted<U> {
        Fitted { made: change(self.made), footprint: self.footprint }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Footprint {
    pub rows: usize,
    /// All that it takes, and the part of that which no plan can change.
    pub words: usize,
    pub fixed_words: usize,
    /// The operations that form activations again.
    pub repeated_flops: f64,
}

/// Why nothing fits.
#[derive(Debug)]
pub(crate) enum Misfit {
    /// The least that would do, and the words that the caller or the device allows.
    Memory {
        least: Footprint,
        allowed: usize,
        is_callers: bool,
    },
    Other(Error),
}

impl Misfit {
    /// The words that would do, if more memory is all that it needs.
    pub fn need(&self) -> Option<usize> {
        if let Self::Memory { least, .. } = self { Some(least.words) } else { None }
    }

    fn into_error(self) -> Error {
        let (least, limit, is_callers) = match self {
            Self::Memory { least, allowed, is_callers } => (least, allowed, is_callers),
            Self::Other(error) => return error,
        };
        let holder = if is_callers { "the memory limit is" } else { "the device has room for" };
        let remedy = match 2 * least.fixed_words > least.words {
            true => "quantising the frozen weights, or training fewer, would help",
            false => "shorter or smaller inputs would help",
        };
        Error::Limit(format!(
            "the model needs {} bytes, but {holder} {}; {} are for weights and their state, so {remedy}",
            least.words.saturating_mul(4),
            4 * limit,
            least.fixed_words.saturating_mul(4)
        ))
    }
}

impl From<Misfit> for Error {
    fn from(misfit: Misfit) -> Self {
        misfit.into_error()
    }
}

impl From<Error> for Misfit {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// Plans for `rows` rows, or for as many as the bindings and the memory allow.
pub(crate) fn plan(
    program: &Program,
    rows: usize,
    constraints: Constraints,
    device: Target,
    choices: &Choices,
) -> Result<Fitted<Plan>, Misfit> {
    let class = constraints.kernels_for.unwrap_or(device.class);
    let mirror_lines = if constraints.mirrors { device.mirror_lines } else { 0 };
    let specialize = constraints.specialize || !device.reads_sizes;
    let target = Target { class, fusion: constraints.fusion, specialize, mirror_lines, ..device };
    let shorter = target.takes_shortcuts().then(|| program.with_shortcuts(|_| true)).flatten();
    match shorter.map(|shorter| plan_as_written(&shorter, rows, constraints, target, choices)) {
        None | Some(Err(Misfit::Other(_))) => plan_as_written(program, rows, constraints, target, choices),
        Some(planned) => planned,
    }
}

fn plan_as_written(
    program: &Program,
    rows: usize,
    constraints: Constraints,
    target: Target,
    choices: &Choices,
) -> Result<Fitted<Plan>, Misfit> {
    let binding_limit = target.binding_limit;
    let mut most_rows = rows;
    for instr in program.phases.iter().flatten() {
        for size in instr.tensors_read().chain([instr.out]).map(|tensor| program.tensors[tensor].size) {
            if size.batched {
                most_rows = most_rows.min(binding_limit / size.len).max(1);
            }
        }
        let depth = instr.extent(instr.kept..instr.dims.len());
        if depth.len > MOST_STEPS {
            let label = &program.tensors[instr.out].label;
            return Err(Error::Limit(format!(
                "\"{label}\" sums {} terms; the limit is {MOST_STEPS}",
                depth.len
            ))
            .into());
        }
        if depth.batched {
            most_rows = most_rows.min(MOST_STEPS / depth.len);
        }
    }
    let spanned = spans::within(program, binding_limit)?;
    let most_rows = if spanned.is_some() { 1 } else { most_rows };
    fit(program, (rows, most_rows), constraints, |program, capacity| {
        let spanned = spanned.as_ref().and_then(|_| spans::within(program, binding_limit).ok()?);
        let plan =
            Plan::if_it_binds(spanned.as_ref().unwrap_or(program), Target { capacity, ..target }, choices)?;
        // The chunks of a split sum can outgrow a binding when no tensor does.
        let mut bindings = plan.phases.iter().flatten().flat_map(|dispatch| &dispatch.bindings);
        bindings.all(|binding| binding.range.len() <= binding_limit).then(|| (plan.elements(), plan))
    })
}

/// Likewise for the CPU path.
pub(super) fn agenda(
    program: &Program,
    rows: usize,
    constraints: Constraints,
) -> Result<Fitted<Agenda>, Misfit> {
    let shorter = constraints.fusion.then(|| Agenda::shortened(program, rows)).flatten();
    fit(shorter.as_ref().unwrap_or(program), (rows, rows), constraints, |program, capacity| {
        let agenda = Agenda::new(program, capacity);
        Some((slot_words(program, capacity).saturating_add(agenda.elements()), agenda))
    })
}

fn slot_words(program: &Program, rows: usize) -> usize {
    (0..program.slots.len()).map(|slot| program.words_of(slot, rows)).fold(0, usize::saturating_add)
}

/// Finds the fastest way to run up to `rows` rows of a `batch` that is within the limits. `make` gives the words that a
/// program takes for so many rows, unless the device cannot bind it.
fn fit<T>(
    program: &Program,
    (batch, mut rows): (usize, usize),
    constraints: Constraints,
    make: impl Fn(&Program, usize) -> Option<(usize, T)>,
) -> Result<Fitted<T>, Misfit> {
    let fixed_words = slot_words(program, 0);
    let limit = constraints.memory_limit.or(constraints.budget).map(|bytes| bytes / 4);
    let room = fixed_words.saturating_add(DEFAULT_ROOM.max(limit.unwrap_or(0) / 4));
    let usual =
        limit.map_or(room, |limit| if constraints.memory_limit.is_some() { limit } else { limit.min(room) });
    let attempt = |program: &Program, rows: usize, repeated_flops: f64| {
        let (words, made) = make(program, rows)?;
        Some(Fitted { made, footprint: Footprint { rows, words, fixed_words, repeated_flops } })
    };
    let mut least_whole = None;
    rows = rows.min(constraints.piece.filter(|_| !constraints.at_once).unwrap_or(MOST_STEPS));
    loop {
        let is_last = rows == 1 || (program.needs_whole_batch || constraints.at_once) && rows == batch;
        let allowed = if is_last { limit.unwrap_or(room) } else { usual };
        let Some(mut best) = attempt(program, rows, 0.0) else {
            if rows == 1 {
                return Err(Error::Limit("one row is more than the device can bind".to_owned()).into());
            }
            rows /= 2;
            continue;
        };
        if constraints.is_frugal || is_last && best.footprint.words > allowed {
            best = with_cuts(program, best, if constraints.is_frugal { 0 } else { allowed }, attempt);
        }
        let needed = best.footprint.words;
        // Where the device does not tell its memory, one row is worth a try at any size.
        if needed <= allowed || rows == 1 && limit.is_none() {
            return Ok(best);
        }
        if is_last {
            least_whole.get_or_insert(best.footprint);
        }
        if rows == 1 || is_last && constraints.at_once {
            let least = least_whole.unwrap_or(best.footprint);
            return Err(Misfit::Memory { least, allowed, is_callers: constraints.memory_limit.is_some() });
        }
        let share = usual.saturating_sub(fixed_words) as f64 / (needed - fixed_words.min(needed - 1)) as f64;
        rows = ((0.95 * share * rows as f64) as usize).clamp(1, rows - 1);
    }
}

/// What repeats the least work within `allowed` words, or else what takes the fewest. `best` repeats none.
fn with_cuts<T>(
    program: &Program,
    mut best: Fitted<T>,
    allowed: usize,
    attempt: impl Fn(&Program, usize, f64) -> Option<Fitted<T>>,
) -> Fitted<T> {
    let rows = best.footprint.rows;
    let activations = Activations::of(program, rows);
    let ladder = activations.ladder();
    // The savings are estimates, which each attempt corrects.
    let mut wanted_saving = best.footprint.words.saturating_sub(allowed);
    for (number, cuts) in ladder.iter().enumerate() {
        if cuts.saving < wanted_saving && number + 1 < ladder.len() {
            continue;
        }
        let (shorter, repeated_flops) = activations.cut(cuts, rows);
        let Some(fitted) = attempt(&shorter, rows, repeated_flops) else { continue };
        let words = fitted.footprint.words;
        if words < best.footprint.words {
            best = fitted;
        }
        if words <= allowed {
            break;
        }
        wanted_saving = cuts.saving.saturating_add((words - allowed) / 2);
    }
    best
}
