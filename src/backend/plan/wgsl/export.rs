//! Prints a forward pass for one row as a plain WGSL function, which an app's own shader can call.

use super::access::Storage;
use super::body::Needs;
use super::template::with_prefix;
use super::{MATH, Printer, width};
use crate::backend::plan::fuse::{Room, fuse};
use crate::backend::plan::kernel::{Kernel, Operand};
use crate::backend::plan::method::{FoldMethod, Split, choose_fold};
use crate::backend::plan::{AdapterClass, Target};
use crate::base::{Error, Result};
use crate::program::{Fold, Program, SlotId};

/// Lavapipe 22 silently ends an invocation's loops after 65,535 turns in all. This leaves the app some.
const MOST_TURNS: usize = 1 << 15;
/// Values that an invocation holds, and constants written into the source.
const MOST_VALUES: usize = 1 << 13;

/// `program` computes slot `output` from slot `input`. The slot `weights` is read from a buffer at
/// (group, binding), and other slots' contents become part of the source. Each name starts with `prefix`.
pub(crate) fn export(
    program: &Program,
    [input, output]: [SlotId; 2],
    weights: Option<SlotId>,
    prefix: &str,
    (group, binding): (u32, u32),
) -> Result<String> {
    let (mut needs, mut loops, mut turns) = (Needs::default(), String::new(), 0_usize);
    for draft in
        fuse(program, Room { tensors: &program.tensors, shares_bindings: true }, true).into_iter().flatten()
    {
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
            atomic: None,
        };
        let kernel = Kernel {
            tensors: program.tensors.iter().enumerate().map(operand).collect(),
            instrs: draft.instrs,
            side_sums: None,
            passes: Vec::new(),
        };
        let (code, more) = print_loop(&kernel, &mut needs);
        loops += &code;
        turns = turns.saturating_add(more);
        require_small(turns, MOST_TURNS, "turns of its loops")?;
    }

    let mut lines = vec!["const rows = 1u;".to_owned()];
    lines.push(format!("@group({group}) @binding({binding}) var<storage, read> weights: array<vec4f>;"));
    let mut held = 0;
    for (slot, size) in program.slots.iter().enumerate().filter(|&(slot, _)| Some(slot) != weights) {
        held += size.len;
        require_small(held, MOST_VALUES, "values beside its weights")?;
        lines.push(match size.batched {
            true => format!("var<private> slot{slot}: array<f32, {}>;", size.len),
            false => format!("const slot{slot} = array({});", constants(program, slot)),
        });
    }
    for (t, tensor) in program.tensors.iter().enumerate() {
        let scalar = needs.scalars.contains(&t);
        let (storage, array) = match tensor.location {
            Some(location) if Some(location.slot) == weights => (Storage::Vectors, "weights".to_owned()),
            Some(location) => (Storage::Scalars, format!("slot{}", location.slot)),
            None if scalar || needs.vectors.contains(&t) => {
                let storage = if scalar { Storage::Scalars } else { Storage::Vectors };
                let len = tensor.size.len.div_ceil(width(!scalar));
                lines.push(format!("var<private> t{t}: array<{}, {len}>;", storage.element()));
                held += tensor.size.len;
                (storage, format!("t{t}"))
            }
            None => continue,
        };
        let base = format!("{}u", tensor.location.map_or(0, |location| location.offset));
        let puts = tensor.location.is_none_or(|location| location.slot == output);
        lines.extend(storage.accessors(t, &array, &base, puts, &needs));
    }
    require_small(held, MOST_VALUES, "values beside its weights")?;
    lines.extend(needs.math.then(|| MATH.to_owned()));
    lines.push(signature(program, [input, output], &loops));
    Ok(with_prefix(&lines.join("\n"), prefix))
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
    let (results, depth) = (head.extent(0..head.kept).len, head.extent(head.kept..head.dims.len()).len);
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
        printer.finish(results % 4 == 0, None, None);
        printer.values.count("RESULT_WIDTH", width(results % 4 == 0));
        results
    };
    printer.values.text("FOLDS", head.folds());
    (printer.values.expand(include_str!("../../../../shaders/export.wgsl")), turns)
}

fn constants(program: &Program, slot: SlotId) -> String {
    let values = program.first_contents(slot);
    // WGSL has no infinity, which a mask may hold.
    let literals: Vec<String> =
        values.iter().map(|value| format!("{:e}f", value.clamp(f32::MIN, f32::MAX))).collect();
    literals.join(", ")
}

/// The function that the app calls. Up to four values are a scalar or a vector, and more an array.
fn signature(program: &Program, [input, output]: [SlotId; 2], loops: &str) -> String {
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
    format!("\nfn forward(input: {}) -> {} {{\n    {body}\n}}\n", kind(inputs), kind(outputs))
}
