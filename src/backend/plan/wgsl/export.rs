//! Prints phases for one row as plain WGSL functions, which an app's own shader can call.

use super::access::{Buffer, Storage};
use super::body::{Needs, width};
use super::numbers::{as_literals, literal};
use super::packing::{WeightBuffer, WeightForm};
use super::printer::{MATH, Printer};
use super::template::with_prefix;
use crate::backend::plan::fuse::{Room, fuse};
use crate::backend::plan::kernel::{Draft, Kernel, Operand};
use crate::backend::plan::method::{FoldMethod, choose_fold};
use crate::backend::plan::target::{AdapterClass, Target};
use crate::backend::plan::tiles::Split;
use crate::base::{Error, Result};
use crate::program::{Fold, Location, Program, SlotId};

/// Lavapipe 22 silently ends an invocation's loops after 65,535 turns in all. This leaves the app some.
pub(crate) const MOST_TURNS: usize = 1 << 15;
/// Values that an invocation holds, and constants written into the source.
const MOST_VALUES: usize = 1 << 13;

/// The parts of a program that an app's shader gets.
pub(crate) struct Export {
    /// The functions' arguments.
    pub inputs: Vec<SlotId>,
    pub functions: Vec<ExportedFunction>,
    /// What is read from the buffer at (group, binding), each from its element on. The contents of other slots become
    /// part of the source.
    pub weights: Vec<(Location, WeightForm, usize)>,
    pub buffer: WeightBuffer,
    pub binding: (u32, u32),
    /// The slots of weights, whether the buffer has them or not.
    pub banks: Vec<SlotId>,
    pub declarations: Vec<String>,
}

pub(crate) struct ExportedFunction {
    pub name: &'static str,
    /// Each with the statements that follow it. Those know slot N as the array `slotN`.
    pub phases: Vec<(usize, String)>,
    pub outputs: Vec<SlotId>,
}

/// A phase's loops, whose turns it adds to the count.
fn print_phase(program: &Program, drafts: &[Draft], needs: &mut Needs, turns: &mut usize) -> Result<String> {
    let mut loops = String::new();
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
        *turns = turns.saturating_add(more);
        require_small(*turns, MOST_TURNS, "turns of its loops")?;
    }
    Ok(loops)
}

/// Each name starts with `prefix`.
pub(crate) fn export(program: &Program, export: &Export, prefix: &str) -> Result<String> {
    let phases = fuse(program, Room { tensors: &program.tensors, shares_bindings: true }, true);
    let slots = || program.slots.iter().enumerate().filter(|(slot, _)| !export.banks.contains(slot));
    let mut needs = Needs::default();
    let mut functions = Vec::new();
    for function in &export.functions {
        let mut body = String::new();
        let mut turns = 0;
        for (phase, after) in &function.phases {
            body += &print_phase(program, &phases[*phase], &mut needs, &mut turns)?;
            body += after;
        }
        let stored =
            function.phases.iter().flat_map(|(phase, _)| &phases[*phase]).flat_map(|draft| &draft.stored);
        let temporaries = stored.map(|&t| &program.tensors[t]).filter(|tensor| tensor.location.is_none());
        let held = slots().map(|(_, size)| size.len).chain(temporaries.map(|tensor| tensor.size.len)).sum();
        require_small(held, MOST_VALUES, "values beside its weights")?;
        functions.push(signature(program, function, &export.inputs, &body));
    }

    let mut lines = vec!["const rows = 1u;".to_owned()];
    lines.extend(export.buffer.declarations(export.binding));
    lines.extend(export.declarations.iter().cloned());
    let is_constant = |slot: SlotId| program.contents.iter().any(|(at, _)| at.slot == slot);
    let variables = slots().filter(|&(slot, _)| !is_constant(slot));
    lines.extend(
        variables.map(|(slot, size)| format!("var<private> slot{slot}: array<f32, {}>;", size.len.max(1))),
    );
    let is_stored = |t| phases.iter().flatten().any(|draft| draft.stored.contains(&t));
    for (t, tensor) in program.tensors.iter().enumerate() {
        let scalar = needs.scalars.contains(&t);
        if let Some(&(_, form, first)) = export.weights.iter().find(|(at, ..)| Some(*at) == tensor.location) {
            lines.extend(export.buffer.accessors(t, form, first, &needs));
            continue;
        }
        let (storage, array, offset) = match tensor.location {
            _ if !scalar && !needs.vectors.contains(&t) => continue,
            // A compiler may turn a computed index into a choice among all of an array, so each constant has its own.
            Some(location) if is_constant(location.slot) => {
                lines.push(format!("const t{t} = array({});", constants(program, location, tensor.size.len)));
                (Storage::Scalars, format!("t{t}"), 0)
            }
            Some(location) => (Storage::Scalars, format!("slot{}", location.slot), location.offset),
            None => {
                let storage = if scalar { Storage::Scalars } else { Storage::Vectors };
                let len = tensor.size.len.div_ceil(width(!scalar));
                lines.push(format!("var<private> t{t}: array<{}, {len}>;", storage.element()));
                (storage, format!("t{t}"), 0)
            }
        };
        let base = format!("{offset}u");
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
    (as_literals(&printer.values.expand(include_str!("../../../../shaders/export.wgsl"))), turns)
}

/// So many values from this place on, as whole quads.
fn constants(program: &Program, at: Location, len: usize) -> String {
    let mut values = program.first_contents(at.slot).split_off(at.offset);
    values.resize(len.max(1).next_multiple_of(4), 0.0);
    // WGSL has no infinity, which a mask may hold.
    let literals: Vec<String> = values.iter().map(|value| literal(value.clamp(f32::MIN, f32::MAX))).collect();
    literals.join(", ")
}

/// The function that the app calls. Up to four values are a scalar or a vector, and more an array. Several outputs are
/// the members of a structure.
fn signature(program: &Program, function: &ExportedFunction, inputs: &[SlotId], loops: &str) -> String {
    let len = |slot: SlotId| program.slots[slot].len;
    let kind = |slot: SlotId| match len(slot) {
        1 => "f32".to_owned(),
        len @ 2..=4 => format!("vec{len}f"),
        len => format!("array<f32, {len}>"),
    };
    let each = |name: &str, slot: SlotId| {
        Vec::from_iter((0..len(slot)).map(|at| format!("{name}[{at}]"))).join(", ")
    };
    let mut arguments = Vec::new();
    let mut body = String::new();
    for (number, &slot) in inputs.iter().enumerate() {
        let name = if inputs.len() == 1 { "input".to_owned() } else { format!("input{number}") };
        arguments.push(format!("{name}: {}", kind(slot)));
        body += &match len(slot) {
            1 => format!("slot{slot}[0] = {name};\n"),
            2..=4 => (0..len(slot)).map(|at| format!("slot{slot}[{at}] = {name}[{at}];\n")).collect(),
            _ => format!("slot{slot} = {name};\n"),
        };
    }
    let result = |&slot: &SlotId| match format!("slot{slot}") {
        array if len(slot) > 4 => array,
        array => format!("{}({})", kind(slot), each(&array, slot)),
    };
    let (declaration, returned, result) = match &function.outputs[..] {
        [only] => (String::new(), kind(*only), result(only)),
        all => {
            let members =
                (b'a'..).zip(all).map(|(letter, &slot)| format!("{}: {}", char::from(letter), kind(slot)));
            let declaration = format!("\nstruct Outputs {{ {} }}\n", Vec::from_iter(members).join(", "));
            (
                declaration,
                "Outputs".to_owned(),
                format!("Outputs({})", Vec::from_iter(all.iter().map(result)).join(", ")),
            )
        }
    };
    let body = format!("{body}{loops}return {result};").replace('\n', "\n    ");
    format!(
        "{declaration}\nfn {}({}) -> {returned} {{\n    {body}\n}}\n",
        function.name,
        arguments.join(", ")
    )
}
