//! Prints how a product reads one of its operands.

use super::body::{Body, extent};
use super::index::{LoopCounter, expression};
use super::numbers;
use super::printer::Printer;
use crate::backend::plan::strides::{loads_quads, runs};
use crate::backend::plan::tiles::{ProductMethod, Sharing};
use crate::base::Encoding;
use crate::program::{Instr, Linear, Read, Size, TensorId};

/// An operand, with the axes of the groups, of its own side (m or n) and of the sum.
#[derive(Clone, Copy)]
pub(super) struct Multiplicand<'a> {
    pub read: &'a Read,
    pub g: &'a [usize],
    pub side: &'a [usize],
    pub k: &'a [usize],
}

impl Multiplicand<'_> {
    /// Whether its quads run along k, and not along its side.
    pub fn is_along_k(&self, head: &Instr) -> bool {
        !loads_quads(self.read, head, self.side) && loads_quads(self.read, head, self.k)
    }

    /// The loads that a quad takes: one, or one for each value.
    fn loads(&self, head: &Instr) -> usize {
        if self.is_along_k(head) || loads_quads(self.read, head, self.side) { 1 } else { 4 }
    }

    fn sizes(&self, head: &Instr) -> [Size; 2] {
        [self.side, self.k].map(|axes| head.extent(axes.iter().copied()))
    }

    /// Loads a quad of the block at `own` and `k`. `step` moves the counter that goes from line to line.
    fn line(&self, head: &Instr, body: &mut Body, step: impl Fn(&mut Body, &str, Size) -> String) -> String {
        let sizes = self.sizes(head);
        let mut first = [("own", sizes[0]), ("k", sizes[1])]
            .map(|(name, size)| body.name(format!("min({name}, ({} - 1u) & ~3u)", extent(size))));
        let across = usize::from(!self.is_along_k(head));
        first[across] = step(body, &first[across], sizes[across]);
        let counters = [(self.g, "g"), (self.side, &first[0]), (self.k, &first[1])]
            .map(|(axes, value)| LoopCounter { axes, value });
        match self.loads(head) {
            1 => body.fetch(head, self.read, &counters, true),
            _ => body.read(head, self.read, &counters, Some(1)),
        }
    }

    /// Whether each stage of the sum lies like the first. An invocation's step within a stage then adds the same to
    /// each address, and what is left of k is the same for the whole workgroup.
    fn has_even_stages(&self, head: &Instr, stage: usize) -> bool {
        self.linears().all(|linear| {
            let runs = runs(&linear.strides, &head.dims, self.k);
            let inner_len = |outer: usize| runs[outer..].iter().map(|run| run.0).product::<usize>();
            (1..runs.len()).map(inner_len).all(|len| len.is_multiple_of(stage) || stage.is_multiple_of(len))
        })
    }

    /// Its address, and then each of its tests for padding.
    fn linears(&self) -> impl Iterator<Item = &Linear> {
        std::iter::once(&self.read.at).chain(self.read.guards.iter().map(|(guard, _)| guard))
    }
}

/// An operand's place in workgroup memory: `stage` steps of so many 4 × 4 blocks, from the quad `start` on.
#[derive(Clone, Copy)]
pub(super) struct Staged<'a> {
    pub name: &'a str,
    pub blocks: usize,
    pub start: usize,
    pub stage: usize,
    pub threads: usize,
}

impl Staged<'_> {
    /// The quads that an invocation fetches.
    fn parts(&self) -> usize {
        (self.blocks * self.stage).div_ceil(self.threads)
    }
}

impl Printer<'_> {
    /// Loads a 4 × 4 block. Past the operand's edges the counters are held back: the surplus results are never
    /// stored, and the surplus terms are zeroed, if k can reach `end` within a block or `may_pass_end`.
    pub(super) fn block_load(&mut self, factor: Multiplicand, may_pass_end: bool) -> String {
        let head = self.head;
        let along_k = factor.is_along_k(head);
        let sizes = factor.sizes(head);
        let mut body = Body::new(self.kernel, self.needs);
        let lines = [0, 1, 2, 3]
            .map(|line| factor.line(head, &mut body, |body, start, size| body.step_on(start, line, size)));
        let mut block = format!("mat4x4f({})", lines.join(", "));
        if along_k {
            block = format!("transpose({block})");
        }
        if may_pass_end || !sizes[1].len.is_multiple_of(4) {
            let loaded = body.name(block);
            let columns = [0, 1, 2, 3].map(|c| format!("select(vec4f(), {loaded}[{c}], k + {c}u < end)"));
            block = format!("mat4x4f(\n    {},\n)", columns.join(",\n    "));
        }
        body.end(format!("return {block};"))
    }

    /// Likewise loads one of a block's lines.
    pub(super) fn line_load(&mut self, factor: Multiplicand) -> String {
        let head = self.head;
        let mut body = Body::new(self.kernel, self.needs);
        let line = factor.line(head, &mut body, |body, start, size| {
            body.name(format!("min({start} + line, {} - 1u)", extent(size)))
        });
        let steps = if factor.is_along_k(head) { "vec4u(0u, 1u, 2u, 3u)" } else { "vec4u(line)" };
        body.end(match factor.sizes(head)[1].len.is_multiple_of(4) {
            true => format!("return {line};"),
            false => format!("return select(vec4f(), {line}, k + {steps} < vec4u(end));"),
        })
    }

    /// Both operands' ways into workgroup memory.
    pub(super) fn staging(
        &mut self,
        factors: [Multiplicand; 2],
        method: &ProductMethod,
        stage: usize,
    ) -> String {
        self.values.text("MATRICES", matches!(method.sharing, Sharing::Matrices(_)));
        let mut operands = String::new();
        for (side, factor) in factors.into_iter().enumerate() {
            let name = ["a", "b"][side];
            let staged = Staged {
                name,
                blocks: method.blocks()[side],
                start: side * method.staged_quads(stage)[0],
                stage,
                threads: method.threads(),
            };
            self.values
                .count(["PARTS_A", "PARTS_B"][side], staged.parts())
                .text("HALVES_START", ["0u", "HALVES_B"][side]);
            operands += &self.staged_operand(factor, staged);
        }
        self.values.text("OPERANDS", operands.trim_end().to_owned() + "\n");
        self.values.expand(include_str!("../../../../shaders/staging.wgsl"))
    }

    pub(super) fn staged_operand(&mut self, factor: Multiplicand, staged: Staged) -> String {
        let Staged { name, blocks, start, stage, threads } = staged;
        let is_half = factor.read.tensor.is_some_and(|tensor| self.kernel.tensors[tensor].half);
        // A quad in another encoding is decoded only when it is staged.
        let is_coded = |&tensor: &TensorId| self.kernel.tensors[tensor].encoding != Encoding::F32;
        let coded = factor.read.tensor.filter(is_coded).filter(|_| factor.loads(self.head) == 1);
        let plain_type = if is_half { "vec4h" } else { "vec4f" };
        let along_k = factor.is_along_k(self.head);
        let [_, depth] = factor.sizes(self.head);
        let origin_words = self.origin_words(factor, stage);
        let fetch = self.quad_fetch(factor, stage, plain_type, coded);
        self.values
            .text("X", name)
            .count("PARTS", staged.parts())
            .count("FETCHERS", blocks * stage / staged.parts())
            .count("BLOCKS", blocks)
            .count("START", start)
            .count("STAGE", stage)
            .count("THREADS", threads)
            .text("ALONG_K", along_k)
            .text("RAGGED_K", !depth.len.is_multiple_of(stage))
            .text("RAGGED_QUAD", along_k && !depth.len.is_multiple_of(4))
            .text("QUAD_TYPE", coded.map_or(plain_type.to_owned(), |tensor| format!("Stored_{tensor}")))
            .text("WIDEN", coded.map_or("vec4f".to_owned(), |tensor| format!("decode4_{tensor}")))
            .count("ORIGIN_WORDS", factor.loads(self.head) * factor.linears().count())
            .text("ORIGIN", origin_words)
            .text("FETCH", fetch)
            .expand(include_str!("../../../../shaders/operand.wgsl"))
    }

    /// For each load of a quad, the value of each of [`Multiplicand::linears`] as far as k does not change it.
    fn origin_words(&mut self, factor: Multiplicand, stage: usize) -> String {
        let head = self.head;
        let [size, _] = factor.sizes(head);
        let mut body = Body::new(self.kernel, self.needs);
        let whole_quads = if factor.is_along_k(head) { "" } else { " & ~3u" };
        let first = body.name(format!("min(first + share.x, ({} - 1u){whole_quads})", extent(size)));
        let mut words = Vec::new();
        for load in 0..factor.loads(head) {
            let own = body.step_on(&first, load, size);
            let within_stage = if factor.has_even_stages(head, stage) { factor.k } else { &[] };
            let counters = [(factor.g, "g"), (factor.side, &own), (within_stage, "step")]
                .map(|(axes, value)| LoopCounter { axes, value });
            words.extend(factor.linears().map(|linear| expression(linear, &head.dims, &counters)));
        }
        body.end(format!("let words = array({});", words.join(", ")))
    }

    /// Loads a quad, and says which of its values count.
    fn quad_fetch(
        &mut self,
        factor: Multiplicand,
        stage: usize,
        quad_type: &str,
        coded: Option<TensorId>,
    ) -> String {
        let head = self.head;
        let mut body = Body::new(self.kernel, self.needs);
        let k = if factor.has_even_stages(head, stage) { "start" } else { "(start + origin.step)" };
        let counters = [LoopCounter { axes: factor.k, value: k }];
        let moves = Vec::from_iter(factor.linears().map(|linear| {
            body.name(expression(&Linear { offset: 0, ..linear.clone() }, &head.dims, &counters))
        }));

        let mut values = Vec::new();
        let mut inside = Vec::new();
        let loads = factor.loads(head);
        for load in 0..loads {
            let word =
                |number: usize| format!("origin.words[{}] + {}", load * moves.len() + number, moves[number]);
            let address = body.name(word(0));
            values.push(match coded {
                Some(tensor) => format!("fetch4_{tensor}({})", body.held_inside(factor.read, address, true)),
                None => body.at_address(factor.read, address, loads == 1),
            });
            let guards = factor.read.guards.iter().zip(1..);
            let tests =
                guards.map(|((_, len), number)| format!("({} < {})", word(number), numbers::size(*len)));
            inside.push(tests.reduce(|a, b| format!("{a} & {b}")).unwrap_or("true".to_owned()));
        }
        let values = values.join(", ");
        let values = if coded.is_some() { values } else { format!("{quad_type}(vec4f({values}))") };
        let inside = inside.join(", ");
        body.end(format!("let values = {values};\nlet inside = vec4({inside});"))
    }
}
