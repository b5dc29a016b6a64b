//! Turns a kernel into a complete WGSL module, from the templates in `shaders/`.

mod access;
mod body;
mod chain;
mod export;
mod index;
mod product;
mod template;

use super::kernel::{Atomic, Kernel};
use super::method::{FoldMethod, Method, Split};

use crate::program::{Fold, Instr, Size, TensorId};
use access::Storage;
use body::{Body, Needs, extent, type_name};
pub(super) use chain::chain;
pub(crate) use export::export;
use index::{LoopCounter, expression};
pub(super) use index::{Stride, runs, stride};
pub(super) use template::Values;

/// Workgroups along a dispatch's first axis, at most. Every device allows 65,535.
pub(crate) const GRID_WIDTH: usize = 1 << 15;

const MATH: &str = include_str!("../../../../shaders/math.wgsl");

/// `instances` is the number of layers that share the dispatch.
pub(super) fn module(kernel: &Kernel, method: &Method, instances: usize) -> String {
    let mut needs = Needs::default();
    let mut printer = Printer::new(kernel, &mut needs);
    let template = match method {
        Method::Map { wide, threads, repeats } => {
            match kernel.head().fold {
                Fold::Scatter { stride, .. } => printer.scatter(stride),
                _ => printer.finish(*wide, None, None),
            }
            printer.values.count("THREADS", *threads).count("REPEATS", *repeats).count("WIDTH", width(*wide));
            include_str!("../../../../shaders/map.wgsl")
        }
        Method::Fold(method) => printer.fold(method),
        Method::Product(method) => printer.product(method),
    };
    let main = printer.values.expand(template);

    let (mut bindings, mut bases) = (Vec::new(), Vec::new());
    for (number, t) in kernel.bound().enumerate() {
        let operand = &kernel.tensors[t];
        let storage = match operand.atomic {
            Some(atomic) => Storage::Atomic(atomic),
            None if needs.scalars.contains(&t) => Storage::Scalars,
            None => Storage::Vectors,
        };
        bindings.push(storage.binding(number, &format!("t{t}"), operand.writable));
        bindings.push(format!("var<private> base{t}: u32;"));
        bindings.extend(storage.accessors(t, &format!("t{t}"), &format!("base{t}"), operand.stored, &needs));
        bases.push(format!("base{t} = {};", offset("instance", number)));
    }
    assemble(&bindings, &bases, [instances; 2], &needs, main)
}

/// Where a layer's tensor starts within its binding.
fn offset(layer: &str, number: usize) -> String {
    format!("offsets[{layer} * 2u + {}u][{}]", number / 4, number % 4)
}

/// Puts the prelude and the functions that `main` needs before it.
fn assemble(
    bindings: &[String],
    bases: &[String],
    [layers, side_by_side]: [usize; 2],
    needs: &Needs,
    main: String,
) -> String {
    let mut values = Values::default();
    values.text("BINDINGS", bindings.join("\n")).text("BASES", bases.join("\n"));
    values
        .count("OFFSET_WORDS", 2 * layers)
        .text("SHARED_DISPATCH", side_by_side > 1)
        .count("GRID_WIDTH", GRID_WIDTH);
    let mut parts = vec![values.expand(include_str!("../../../../shaders/prelude.wgsl"))];
    parts.extend(needs.math.then(|| MATH.to_owned()));
    parts.push(main);
    parts.join("\n")
}

fn width(wide: bool) -> usize {
    if wide { 4 } else { 1 }
}

struct Printer<'a> {
    kernel: &'a Kernel,
    head: &'a Instr,
    needs: &'a mut Needs,
    values: Values,
}

impl<'a> Printer<'a> {
    fn new(kernel: &'a Kernel, needs: &'a mut Needs) -> Self {
        Self { kernel, head: kernel.head(), needs, values: Values::default() }
    }

    /// Joins step `i` of a scatter into its result.
    fn scatter(&mut self, stride: usize) {
        let (head, out) = (self.head, &self.kernel.tensors[self.head.out]);
        let axes: Vec<usize> = (0..head.dims.len()).collect();
        let counters = [LoopCounter { axes: &axes, value: "i" }];
        let mut body = Body::new(self.kernel, self.needs);
        let [value, index] = [0, 1].map(|read| body.read(head, &head.reads[read], &counters, None));
        let own = expression(&head.reads[2].at, &head.dims, &counters);
        let size = extent(Size { len: out.size.len / out.atomic.map_or(1, Atomic::words), ..out.size });
        let place = format!("min({own} + u32({index}) * {stride}u, {size} - 1u)");
        let add = body.store(head.out, &place, false, &value);
        self.values.text("FINISH", body.end(add)).text("RESULTS", extent(head.extent(axes)));
    }

    /// Computes and stores the kernel's results at index `i`, given the head's `folded` value. The
    /// statements end by returning `result`, if there is one.
    fn finish(&mut self, wide: bool, split: Option<Split>, result: Option<TensorId>) {
        let mut body = Body::new(self.kernel, self.needs);
        let mut index = "i".to_owned();
        if let Some(split) = split {
            body.assume(self.head.out, "i", wide, "folded");
            if split.count > 1 {
                index = format!("split * {}u + i", self.kernel.tensors[self.head.out].size.len / split.count);
            }
            self.values.count("SPLITS", split.count).count("CHUNK", split.chunk);
        }
        // All loads come before the first store, since a result may replace an operand.
        let mut stores = Vec::new();
        let side_sums = self.kernel.side_sums.map(|sums| sums.out);
        for tensor in
            (0..self.kernel.tensors.len()).filter(|&t| self.kernel.tensors[t].stored && Some(t) != side_sums)
        {
            let value = body.element(tensor, "i", wide);
            stores.push(body.store(tensor, &index, wide, &value));
        }
        stores.extend(result.map(|tensor| format!("return {};", body.element(tensor, "i", wide))));
        self.values.text("FINISH", body.end(stores.join("\n"))).text("RESULT_TYPE", type_name(wide));
        self.values.text("RESULTS", extent(self.head.extent(0..self.head.kept)));
    }

    /// The statements that form step `k` of result `i`'s fold, and its value.
    fn element(&mut self, method: &FoldMethod) -> (String, String) {
        let head = self.head;
        let (kept, folded): (Vec<usize>, Vec<usize>) =
            (0..head.dims.len()).partition(|&axis| axis < head.kept);
        let counters = [LoopCounter { axes: &kept, value: "i" }, LoopCounter { axes: &folded, value: "k" }];
        let mut body = Body::new(self.kernel, self.needs);
        let value = body.formula(head, &counters, method.wide.then_some(usize::from(method.along_fold)));
        (body.end(String::new()), value)
    }

    fn fold(&mut self, method: &FoldMethod) -> &'static str {
        let head = self.head;
        let (statements, value) = self.element(method);
        self.values
            .text("ELEMENT", format!("{statements}return {value};"))
            .text("ELEMENT_TYPE", type_name(method.wide));
        let four_parts = method.wide && method.along_fold;
        self.finish(method.wide_results(), Some(method.split), None);
        self.values
            .count("THREADS", method.slots * method.lanes)
            .count("SLOTS", method.slots)
            .count("LANES", method.lanes)
            .text("SHARED", method.lanes > 1)
            .text("SUBGROUPS", method.subgroups)
            .text("ALONG_FOLD", method.along_fold)
            .text("FOUR_PARTS", four_parts)
            .count("STEP", width(four_parts))
            .count("RESULT_WIDTH", width(method.wide_results()))
            .text("DEPTH", extent(head.extent(head.kept..head.dims.len())))
            .text("JOINED", self.needs.joined(head.fold, ["a", "b"], method.wide))
            .text(
                "IDENTITY",
                self.needs.constant(if head.fold == Fold::Sum { 0.0 } else { f32::NEG_INFINITY }),
            );
        include_str!("../../../../shaders/fold.wgsl")
    }
}
