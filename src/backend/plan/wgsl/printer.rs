//! Prints a kernel into its template, and joins kernels into a module.

use super::access::{self, Buffer};
use super::body::{Body, Needs, extent, type_name, width};
use super::index::LoopCounter;
use super::numbers;
use super::template::{Values, with_prefix};
use crate::backend::plan::dispatch::GRID_WIDTH;
use crate::backend::plan::kernel::{Kernel, Operand};
use crate::backend::plan::method::{FoldMethod, Method};
use crate::backend::plan::mirror::{MIRROR_BINDING, MIRROR_WIDTH};
use crate::backend::plan::tiles::{ProductMethod, Sharing, Split};
use crate::program::{Instr, TensorId};

const ENABLE_SUBGROUPS: &str = "enable subgroups;\n";

pub(super) const MATH: &str = include_str!("../../../../shaders/math.wgsl");

/// A kernel's code, before its tensors have bindings.
pub(in crate::backend::plan) struct Printed {
    code: String,
    needs: Needs,
    /// The tensors in memory, with their numbers.
    bound: Vec<(TensorId, Operand)>,
    method: Method,
}

impl Printed {
    pub fn new(kernel: &Kernel, method: &Method) -> Self {
        let mut needs = Needs::default();
        let mut printer = Printer::new(kernel, &mut needs);
        let template = match method {
            Method::Map { wide, threads, repeats } => {
                printer.finish(*wide, None, None);
                printer
                    .values
                    .count("THREADS", *threads)
                    .size("REPEATS", *repeats)
                    .count("WIDTH", width(*wide));
                include_str!("../../../../shaders/map.wgsl")
            }
            Method::Fold(method) => printer.fold(method),
            Method::Product(method) => printer.product(method),
            Method::Attention => printer.attention(),
        };
        let shares = method
            .grid(kernel.head())
            .0
            .into_iter()
            .map(|(size, share)| format!("ceil_div({}, {})", extent(size), numbers::size(share)));
        let grid = format!(
            "\nfn workgroups() -> u32 {{ let rows = uniform_rows(); return {}; }}",
            Vec::from_iter(shares).join(" * ")
        );
        let bound = kernel.bound().map(|t| (t, kernel.tensors[t].clone())).collect();
        Self { code: printer.values.expand(template) + &grid, needs, bound, method: *method }
    }

    pub fn takes_only_vectors(&self, tensor: TensorId) -> bool {
        !self.needs.scalars.contains(&tensor)
    }

    /// The quads of workgroup memory that it needs, and whether it needs subgroups.
    fn shares(&self) -> (usize, bool) {
        match self.method {
            Method::Map { .. } => (0, false),
            Method::Attention => (1024, false),
            Method::Fold(fold) => (if fold.lanes > 1 { self.method.threads() } else { 0 }, fold.subgroups),
            Method::Product(product @ ProductMethod { slices, sharing: Sharing::Staged(stage), .. }) => {
                let staged: usize = product.staged_quads(stage).iter().sum();
                let joined = if slices > 1 { 4 * self.method.threads() } else { 0 };
                (staged.max(joined), false)
            }
            Method::Product(ProductMethod { sharing: Sharing::Matrices(_), .. }) => (1, true),
            Method::Product(product) => (0, product.sharing == Sharing::Shuffled),
        }
    }
}

/// Each kernel comes with the number of layers that it serves, and with the numbers of its tensors' bindings. A
/// tensor with none is in the mirror.
pub(in crate::backend::plan) fn module(
    kernels: &[(&Printed, usize, &[Option<usize>])],
    buffers: &[Buffer],
    specialize: bool,
) -> ModuleText {
    let mut parts = Vec::new();
    if kernels.iter().any(|(_, _, bindings)| bindings.contains(&None)) {
        let mut values = Values::default();
        values.text("BINDING", MIRROR_BINDING).count("WIDTH", MIRROR_WIDTH);
        parts.push(values.expand(include_str!("../../../../shaders/mirror.wgsl")));
    }
    let mut words = 0;
    for (number, &(Printed { code, needs, bound, .. }, layers, bindings)) in kernels.iter().enumerate() {
        let mut lines = vec![format!("const LAYERS = {layers}u;")];
        let mut finding = String::new();
        for (place, ((t, operand), &binding)) in bound.iter().zip(bindings).enumerate() {
            lines.push(format!("var<private> base{t}: u32;"));
            let base = format!("base{t}");
            lines.extend(match binding {
                Some(at) => buffers[at].accessors(*t, &format!("buffer{at}"), &base, operand.stored, needs),
                None => access::mirrored(operand.encoding, *t, &base),
            });
            finding += &format!("    base{t} = offset(layer * {}u + {}u);\n", bound.len(), words + place);
        }
        words += layers * bound.len();
        lines.extend([format!("\nfn find_tensors(layer: u32) {{\n{finding}}}\n"), format!("{code}\n")]);
        parts.push(with_prefix(&lines.join("\n"), &format!("k{number}_")));
    }
    let all = || kernels.iter().map(|kernel| kernel.0);
    let quads = all().map(|kernel| kernel.shares().0).max().unwrap_or(0);
    let matrices = all().any(|kernel| {
        matches!(kernel.method, Method::Product(ProductMethod { sharing: Sharing::Matrices(_), .. }))
    });
    let subgroups = all().any(|kernel| kernel.shares().1);
    let mut values = Values::default();
    values
        .text("MATRICES", matrices)
        .count("KERNELS", kernels.len())
        .count("THREADS", kernels[0].0.method.threads())
        .text("SHARES", quads > 0)
        .count("COMMON_QUADS", quads)
        .text("SUBGROUPS", subgroups);
    parts.push(values.expand(include_str!("../../../../shaders/dispatch.wgsl")));
    let mut module = assemble(buffers, words, all().any(|kernel| kernel.needs.math), parts, specialize);
    let matrices = if matrices { "enable wgpu_cooperative_matrix;\n" } else { "" };
    module.source = [if subgroups { ENABLE_SUBGROUPS } else { "" }, matrices, &module.source].concat();
    module
}

/// A module without the first line that the specification asks for, and that naga refuses.
#[cfg(not(target_family = "wasm"))]
pub(crate) fn for_naga(module: &str) -> &str {
    module.strip_prefix(ENABLE_SUBGROUPS).unwrap_or(module)
}

pub(in crate::backend::plan) struct ModuleText {
    pub source: String,
    /// The words that it expects in its table, after the offsets.
    pub numbers: Vec<u32>,
}

/// Puts the prelude, with room for `words` offsets, and the functions that they need before the parts.
pub(super) fn assemble(
    buffers: &[Buffer],
    words: usize,
    math: bool,
    parts: Vec<String>,
    specialize: bool,
) -> ModuleText {
    let code = parts.join("\n");
    let (code, numbers) = match specialize {
        true => (numbers::as_literals(&code), Vec::new()),
        false => numbers::from_table(&code, words),
    };
    let bindings = buffers.iter().enumerate().map(|(number, buffer)| buffer.declaration(number));
    let mut values = Values::default();
    values.text("BINDINGS", Vec::from_iter(bindings).join("\n")).text("MATH", math);
    values.text("HALVES", buffers.iter().any(|buffer| buffer.storage.is_half()));
    values.count("OFFSET_QUADS", (words + numbers.len()).div_ceil(4)).count("GRID_WIDTH", GRID_WIDTH);
    let prelude = values.expand(include_str!("../../../../shaders/prelude.wgsl"));
    let source =
        Vec::from_iter([&prelude[..]].into_iter().chain(math.then_some(MATH)).chain([&code[..]])).join("\n");
    ModuleText { source, numbers }
}

pub(super) struct Printer<'a> {
    pub kernel: &'a Kernel,
    pub head: &'a Instr,
    pub needs: &'a mut Needs,
    pub values: Values,
}

impl<'a> Printer<'a> {
    pub fn new(kernel: &'a Kernel, needs: &'a mut Needs) -> Self {
        Self { kernel, head: kernel.head(), needs, values: Values::default() }
    }

    /// Computes and stores the kernel's results at index `i`, given the head's `folded` value. The
    /// statements end by returning `result`, if there is one.
    pub fn finish(&mut self, wide: bool, split: Option<Split>, result: Option<TensorId>) {
        let mut body = Body::new(self.kernel, self.needs);
        let mut index = "i".to_owned();
        if let Some(split) = split {
            let folded = body.rounded(self.head.out, "folded".to_owned(), wide);
            body.assume(self.head.out, "i", wide, &folded);
            if split.count > 1 {
                let len = self.kernel.tensors[self.head.out].size.len / split.count;
                index = format!("split * {} + i", numbers::size(len));
            }
            self.values.size("SPLITS", split.count).size("CHUNK", split.chunk);
        }
        let kernel = self.kernel;
        let side_sums = self.kernel.side_sums.map(|sums| sums.out);
        let mut stores = body.stores(|t| Some(t) != side_sums && !kernel.is_spread(t), &index, wide);
        stores.extend(result.map(|tensor| format!("return {};", body.element(tensor, "i", wide))));
        self.values.text("FINISH", body.end(stores.join("\n"))).text("RESULT_TYPE", type_name(wide));
        self.values.text("RESULTS", extent(self.head.extent(0..self.head.kept)));
    }

    /// The statements that form step `k` of result `i`'s fold, and its value.
    pub fn element(&mut self, head: &Instr, method: &FoldMethod) -> (String, String) {
        let (kept, folded): (Vec<usize>, Vec<usize>) =
            (0..head.dims.len()).partition(|&axis| axis < head.kept);
        let counters = [LoopCounter { axes: &kept, value: "i" }, LoopCounter { axes: &folded, value: "k" }];
        let mut body = Body::new(self.kernel, self.needs);
        let value = body.formula(head, &counters, method.wide.then_some(usize::from(method.along_fold)));
        (body.end(String::new()), value)
    }

    pub fn fold(&mut self, method: &FoldMethod) -> &'static str {
        let kernel = self.kernel;
        let head = self.head;
        let four_parts = method.wide && method.along_fold;
        self.finish(method.wide_results(), Some(method.split), None);
        self.values
            .text("ELEMENT_TYPE", type_name(method.wide))
            .text("PART_OF_QUAD", if method.wide { "" } else { ".x" })
            .count("SLOTS", method.slots)
            .count("LANES", method.lanes)
            .text("SHARED", method.lanes > 1)
            .text("SUBGROUPS", method.subgroups)
            .text("ALONG_FOLD", method.along_fold)
            .text("FOUR_PARTS", four_parts)
            .count("STEP", width(four_parts))
            .count("RESULT_WIDTH", width(method.wide_results()))
            .text("DEPTH", extent(head.extent(head.kept..head.dims.len())));
        let later = kernel
            .passes
            .iter()
            .skip(1)
            .filter_map(|&out| kernel.instrs.iter().find(|instr| instr.out == out));
        let mut passes = Vec::new();
        for fold in std::iter::once(head).chain(later) {
            let (statements, value) = self.element(fold, method);
            self.values
                .text("P", passes.len())
                .text("ELEMENT", format!("{statements}return {value};"))
                .text("JOINED", self.needs.joined(fold.fold, ["a", "b"], method.wide))
                .text("IDENTITY", self.needs.constant(fold.fold.identity() as f32));
            passes.push(self.values.expand(include_str!("../../../../shaders/pass.wgsl")));
        }
        let mut body = Body::new(kernel, self.needs);
        let stores = body.stores(|t| kernel.is_spread(t), "i", method.wide);
        self.values.text("SPREADS", !stores.is_empty()).text("SPREAD", body.end(stores.join("\n")));
        self.values
            .count("PASS_COUNT", passes.len())
            .text("PASSES", passes.concat().trim_end().to_owned() + "\n");
        include_str!("../../../../shaders/fold.wgsl")
    }
}
