//! Prints phases for one row as plain WGSL functions, which an app's own shader can call.

use super::access::{Buffer, Storage};
use super::body::{Needs, literal, width};
use super::printer::{MATH, Printer};
use super::template::with_prefix;
use crate::backend::plan::fuse::{Room, fuse};
use crate::backend::plan::kernel::{Draft, Kernel, Operand};
use crate::backend::plan::method::{FoldMethod, choose_fold};
use crate::backend::plan::target::{AdapterClass, Target};
use crate::backend::plan::tiles::Split;
use crate::base::{Error, Result};
use crate::program::{Fold, Program, SlotId};

/// Lavapipe 22 silently ends an invocation's loops after 65,535 turns in all. This leaves the app some.
pub(crate) const MOST_TURNS: usize = 1 << 15;
/// Values that an invocation holds, and constants written into the source.
const MOST_VALUES: usize = 1 << 13;
const UNPACK: &str =
    "fn unpacked(quad: vec2u) -> vec4f { return vec4f(unpack2x16float(quad.x), unpack2x16float(quad.y)); }";

/// The parts of a program that an app's shader gets.
pub(crate) struct Export {
    pub input: SlotId,
    /// Each function's name, its phase, and the slot of its result.
    pub functions: Vec<(&'static str, usize, SlotId)>,
    /// The slot that is read from a buffer at (group, binding). Other slots' contents become part of the source.
    pub weights: Option<SlotId>,
    pub binding: (u32, u32),
    /// Whether that buffer holds f16.
    pub half: bool,
}

/// A phase's loops.
fn print_phase(program: &Program, drafts: &[Draft], needs: &mut Needs) -> Result<String> {
    let mut loops = String::new();
    let mut turns = 0_usize;
    for draft in drafts {
        if let Fold::Scatter { .. } = draft.instrs[0].fold {
            let node = &program.tensors[draft.instrs[0].out].label;
            return Err(Error::Model(format!(
                "\"{node}\" is a scatter, which an exported function cannot run"
            )));
        }
        let operand = |(t, tensor): (usize, &crate::program::Tensor)| Operand {
            size: tensor.size,
            stored: draft.stored.contains(&t),
            half: false,
            encoding: tensor.encoding,
            atomic: None,
        };
        let kernel = Kernel {
            tensors: program.tensors.iter().enumerate().map(operand).collect(),
            instrs: draft.instrs.clone(),
            side_sums: None,
            passes: Vec::new(),
        };
        let (code, more) = print_loop(&kernel, needs);
        loops += &code;
        turns = turns.saturating_add(more);
        require_small(turns, MOST_TURNS, "turns of its loops")?;
    }
    Ok(loops)
}

/// Each name starts with `prefix`.
pub(crate) fn export(program: &Program, export: &Export, prefix: &str) -> Result<String> {
    let &Export { input, weights, binding: (group, binding), half, .. } = export;
    let phases = fuse(program, Room { tensors: &program.tensors, shares_bindings: true }, true);
    let slots = || program.slots.iter().enumerate().filter(|&(slot, _)| Some(slot) != weights);
    let mut needs = Needs::default();
    let mut functions = Vec::new();
    for &(name, phase, output) in &export.functions {
        let loops = print_phase(program, &phases[phase], &mut needs)?;
        let stored = phases[phase].iter().flat_map(|draft| &draft.stored).map(|&t| &program.tensors[t]);
        let temporaries = stored.filter(|tensor| tensor.location.is_none()).map(|tensor| tensor.size.len);
        let held = slots().map(|(_, size)| size.len).chain(temporaries).sum();
        require_small(held, MOST_VALUES, "values beside its weights")?;
        functions.push(signature(program, name, [input, output], &loops));
    }

    let stored_as = if half { Storage::Packed } else { Storage::Vectors };
    let mut lines = vec!["const rows = 1u;".to_owned()];
    lines.push(format!(
        "@group({group}) @binding({binding}) var<storage, read> weights: array<{}>;",
        stored_as.element()
    ));
    lines.extend(half.then(|| UNPACK.to_owned()));
    lines.extend(slots().map(|(slot, size)| match size.batched {
        true => format!("var<private> slot{slot}: array<f32, {}>;", size.len),
        false => format!("const slot{slot} = array({});", constants(program, slot)),
    }));
    let is_stored = |t| phases.iter().flatten().any(|draft| draft.stored.contains(&t));
    for (t, tensor) in program.tensors.iter().enumerate() {
        let scalar = needs.scalars.contains(&t);
        let (storage, array) = match tensor.location {
            _ if !scalar && !needs.vectors.contains(&t) => continue,
            Some(location) if Some(location.slot) == weights => (stored_as, "weights".to_owned()),
            Some(location) => (Storage::Scalars, format!("slot{}", location.slot)),
            None => {
                let storage = if scalar { Storage::Scalars } else { Storage::Vectors };
                let len = tensor.size.len.div_ceil(width(!scalar));
                lines.push(format!("var<private> t{t}: array<{}, {len}>;", storage.element()));
                (storage, format!("t{t}"))
            }
        };
        let base = format!("{}u", tensor.location.map_or(0, |location| location.offset));
        lines.extend(Buffer { storage, writable: is_stored(t) }.accessors(
            t,
            &array,
            &base,
            is_stored(t),
            &needs,
        ));
    }
    lines.extend(needs.math.then(|| MATH.to_owned()));
    Ok(with_prefix(&[lines, functions].concat().join("\n"), prefix))
}

fn require_small(count: usize, limit: usize, what: &str) -> Result<()> {
    if count <= limit {
        return Ok(());
    }
    Err(Error::Limit(format!(
        "the model is too large for one shader invocation: it needs more than {limit} {what}"
    )))
}

/// One kernel as a loop, and how many turns it takes.
fn print_loop(kernel: &Kernel, needs: &mut Needs) -> (String, usize) {
    let head = kernel.head();
    let results = head.extent(0..head.kept).len;
    let depth = head.extent(head.kept..head.dims.len()).len;
    let mut printer = Printer::new(kernel, needs);
    let turns = if head.folds() {
        let method = FoldMethod {
            split: Split { count: 1, chunk: depth },
            ..choose_fold(head, &Target::plain(AdapterClass::Software), 1)
        };
        printer.fold(&method);
        let (statements, value) = printer.element(head, &method);
        let mut join = |a: &str, b: &str, wide: bool| printer.needs.joined(head.fold, [a, b], wide);
        let term = format!("{statements}sum = {};", join("sum", &value, method.wide));
        let pairs = [join("sum.x", "sum.y", false), join("sum.z", "sum.w", false)];
        let four_parts = join(&pairs[0], &pairs[1], false);
        printer.values.text("TERM", term);
        printer.values.text("FOLDED", if method.wide && method.along_fold { &four_parts } else { "sum" });
        results + results.saturating_mul(depth) / width(method.wide)
    } else {
        printer.finish(results.is_multiple_of(4), None, None);
        printer.values.count("RESULT_WIDTH", width(results.is_multiple_of(4)));
        results
    };
    printer.values.text("FOLDS", head.folds());
    (printer.values.expand(include_str!("../../../../shaders/export.wgsl")), turns)
}

fn constants(program: &Program, slot: SlotId) -> String {
    let values = program.first_contents(slot);
    // WGSL has no infinity, which a mask may hold.
    let literals: Vec<String> = values.iter().map(|value| literal(value.clamp(f32::MIN, f32::MAX))).collect();
    literals.join(", ")
}

/// The function that the app calls. Up to four values are a scalar or a vector, and more an array.
fn signature(program: &Program, name: &str, [input, output]: [SlotId; 2], loops: &str) -> String {
    let [inputs, outputs] = [input, output].map(|slot| program.slots[slot].len);
    let kind = |len: usize| match len {
        1 => "f32".to_owned(),
        2..=4 => format!("vec{len}f"),
        _ => format!("array<f32, {len}>"),
    };
    let each =
        |name: &str, len: usize| (0..len).map(|at| format!("{name}[{at}]")).collect::<Vec<_>>().join(", ");
    let given = match inputs {
        1 => "array(input)".to_owned(),
        2..=4 => format!("array({})", each("input", inputs)),
        _ => "input".to_owned(),
    };
    let result = format!("slot{output}");
    let result = if outputs > 4 { result } else { format!("{}({})", kind(outputs), each(&result, outputs)) };
    let body = format!("slot{input} = {given};\n{loops}return {result};").replace('\n', "\n    ");
    format!("\nfn {name}(input: {}) -> {} {{\n    {body}\n}}\n", kind(inputs), kind(outputs))
}
