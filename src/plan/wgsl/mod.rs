//! Turns a kernel into a complete WGSL module, from the templates in `shaders/`.

mod access;
mod body;
mod chain;
mod export;
mod index;
mod template;

use super::kernel::Kernel;
use super::method::{FoldMethod, Method, Split};
use super::tiles::{ProductMethod, Sharing};
use crate::program::{Contraction, Fold, Instr, Linear, Read, TensorId, contiguous_strides};
use access::Storage;
use body::{Body, Needs, extent, type_name};
pub(super) use chain::chain;
pub(crate) use export::export;
use index::{Counter, expression};
pub(super) use index::{Stride, stride};
use template::Values;

/// Workgroups along a dispatch's first axis, at most. Every device allows 65,535.
pub(crate) const GRID_WIDTH: usize = 1 << 15;

const MATH: &str = include_str!("../../../shaders/math.wgsl");

/// `instances` is the number of layers that share the dispatch.
pub(super) fn module(kernel: &Kernel, method: &Method, instances: usize) -> String {
    let mut needs = Needs::default();
    let mut printer = Printer::new(kernel, &mut needs);
    let template = match method {
        Method::Map { wide, threads, repeats } => {
            match kernel.head().fold {
                Fold::Scatter(row_len) => printer.scatter(row_len),
                _ => printer.finish(*wide, None, None),
            }
            printer.values.count("THREADS", *threads).count("REPEATS", *repeats).count("WIDTH", width(*wide));
            include_str!("../../../shaders/map.wgsl")
        }
        Method::Fold(method) => printer.fold(method),
        Method::Product(method) => printer.product(method),
    };
    let main = printer.values.expand(template);

    let (mut bindings, mut bases) = (Vec::new(), Vec::new());
    for (number, t) in kernel.bound().enumerate() {
        let operand = &kernel.tensors[t];
        let storage = match operand.fixed_point {
            true => Storage::FixedPoint,
            false if needs.scalars.contains(&t) => Storage::Scalars,
            false => Storage::Vectors,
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
    let mut parts = vec![values.expand(include_str!("../../../shaders/prelude.wgsl"))];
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

    /// Adds step `i` of a scatter to its sum.
    fn scatter(&mut self, row_len: usize) {
        let head = self.head;
        let axes: Vec<usize> = (0..head.dims.len()).collect();
        let mut body = Body::new(self.kernel, self.needs);
        let [value, row, column] = [0, 1, 2]
            .map(|read| body.read(head, &head.reads[read], &[Counter { axes: &axes, value: "i" }], None));
        let last = self.kernel.tensors[head.out].size.len / 2 - 1;
        let place = format!("min(u32({row}) * {row_len}u + u32({column}), {last}u)");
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
        for tensor in (0..self.kernel.tensors.len()).filter(|&tensor| self.kernel.tensors[tensor].stored) {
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
        let counters = [Counter { axes: &kept, value: "i" }, Counter { axes: &folded, value: "k" }];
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
            .text("ALONG_FOLD", method.along_fold)
            .text("FOUR_PARTS", four_parts)
            .count("STEP", width(four_parts))
            .count("RESULT_WIDTH", width(method.wide_results()))
            .text("DEPTH", extent(head.extent(head.kept..head.dims.len())))
            .text("SUM", head.fold == Fold::Sum)
            .text("IDENTITY", if head.fold == Fold::Sum { "0.0" } else { "-3.4028234e38" });
        include_str!("../../../shaders/fold.wgsl")
    }

    fn product(&mut self, method: &ProductMethod) -> &'static str {
        let head = self.head;
        let shape = Contraction::of(head).expect("the method was chosen for a product");
        for (names, read, own) in
            [(["LOAD_A", "A_ALONG_K"], shape.a, &shape.m), (["LOAD_B", "B_ALONG_K"], shape.b, &shape.n)]
        {
            let (load, along_k) = self.block_load(
                &head.reads[read],
                [&shape.g, own, &shape.k],
                matches!(method.sharing, Sharing::Staged(_)),
            );
            self.values.text(names[0], load).text(names[1], along_k);
        }
        let mut strides = contiguous_strides(&head.dims[..head.kept]);
        strides.resize(head.dims.len(), 0);
        let result = Read { tensor: None, at: Linear { offset: 0, strides }, guards: Vec::new() };
        let counters =
            [(&shape.g, "g"), (&shape.m, "m"), (&shape.n, "n")].map(|(axes, value)| Counter { axes, value });
        let wide = stride(&result, &head.dims, &shape.n) == Stride::Vector;
        self.finish(wide, Some(method.split), None);

        let ([tile_m, tile_n], [lanes_m, lanes_n]) = (method.tile, method.lanes);
        let register = |row: usize, j: usize| format!("c{}_{}_{j}", row / 4, row % 4);
        let move_up: Vec<String> = (1..tile_m)
            .map(|row| {
                (0..tile_n / 4)
                    .map(|j| format!("{} = {};", register(row - 1, j), register(row, j)))
                    .collect::<Vec<_>>()
                    .join(" ")
            })
            .collect();
        for (name, axes) in [("G", &shape.g), ("M", &shape.m), ("N", &shape.n), ("K", &shape.k)] {
            self.values.text(name, extent(head.extent(axes.iter().copied())));
        }
        // A plain 0 shows the compiler that all invocations load the same address.
        let lane = |lanes: usize, index: String| if lanes == 1 { "0u".to_owned() } else { index };
        self.values
            .text("RESULT_INDEX", expression(&result.at, &head.dims, &counters))
            .text("VECTOR_STORE", wide)
            .count("TILE_M", tile_m)
            .count("TILE_N", tile_n)
            .count("QUADS_M", tile_m / 4)
            .count("QUADS_N", tile_n / 4)
            .count("LANES_M", lanes_m)
            .count("LANES_N", lanes_n)
            .text("LANE_M", lane(lanes_m, format!("lane / {lanes_n}u")))
            .text("LANE_N", lane(lanes_n, format!("lane % {lanes_n}u")))
            .text("STAGED", matches!(method.sharing, Sharing::Staged(_)))
            .count("STAGE", if let Sharing::Staged(depth) = method.sharing { depth } else { 0 })
            .text("SHUFFLED", method.sharing == Sharing::Shuffled)
            .count("OCTETS", tile_m / 32)
            .text("MOVE_UP", move_up.join("\n"));
        include_str!("../../../shaders/product.wgsl")
    }

    /// Loads a 4 × 4 block of one operand, and says whether it is read along k. Past the operand's
    /// edges the counters are held back: the surplus results are never stored, and the surplus
    /// terms are zeroed.
    fn block_load(&mut self, read: &Read, [g, own, k]: [&[usize]; 3], staged: bool) -> (String, bool) {
        let head = self.head;
        let along_k =
            stride(read, &head.dims, own) != Stride::Vector && stride(read, &head.dims, k) == Stride::Vector;
        let sizes = [own, k].map(|axes| head.extent(axes.iter().copied()));
        let mut body = Body::new(self.kernel, self.needs);
        let mut first = [("own", sizes[0]), ("k", sizes[1])]
            .map(|(name, size)| body.name(format!("min({name}, ({} - 1u) & ~3u)", extent(size))));
        let across = usize::from(!along_k);
        let start = first[across].clone();
        let lines = [0, 1, 2, 3].map(|lane| {
            first[across] = body.step_on(&start, lane, sizes[across]);
            let counters =
                [(g, "g"), (own, &first[0]), (k, &first[1])].map(|(axes, value)| Counter { axes, value });
            body.read(head, read, &counters, Some(1 + usize::from(along_k)))
        });
        let mut block = format!("mat4x4f({})", lines.join(", "));
        if along_k {
            block = format!("transpose({block})");
        }
        if staged || sizes[1].len % 4 != 0 {
            let loaded = body.name(block);
            let columns = [0, 1, 2, 3].map(|c| format!("select(vec4f(), {loaded}[{c}], k + {c}u < end)"));
            block = format!("mat4x4f(\n    {},\n)", columns.join(",\n    "));
        }
        (body.end(format!("return {block};")), along_k)
    }
}
