//! Prints the formulas of a kernel as WGSL statements.

use std::collections::HashMap;

use super::index::{LoopCounter, expression};
use super::numbers;
use crate::backend::plan::kernel::{Atomic, Kernel};
use crate::backend::plan::strides::{Stride, stride};
use crate::program::formula::{Primitive, Step, hash_factors};
use crate::program::{Fold, Instr, Read, Size, TensorId};

/// What the bodies printed so far need from the rest of the module.
#[derive(Default)]
pub(super) struct Needs {
    /// The tensors that are read or written one element at a time, and four at a time.
    pub scalars: Vec<TensorId>,
    pub vectors: Vec<TensorId>,
    pub math: bool,
}

impl Needs {
    /// A call into `math.wgsl`, which has `vec4f` forms only. For a scalar, the compiler drops the spare lanes.
    fn call(&mut self, function: &str, operands: &[&str], wide: bool) -> String {
        self.math = true;
        let operands: Vec<String> = operands.iter().map(|operand| format!("vec4f({operand})")).collect();
        format!("{function}({}){}", operands.join(", "), if wide { "" } else { ".x" })
    }

    pub fn constant(&mut self, value: f32) -> String {
        self.math |= !value.is_finite();
        if value.is_finite() { numbers::float(value) } else { format!("from_bits({}u)", value.to_bits()) }
    }

    /// One step of a fold.
    pub fn joined(&mut self, fold: Fold, [a, b]: [&str; 2], wide: bool) -> String {
        if fold == Fold::Sum { format!("({a} + {b})") } else { self.call("larger", &[a, b], wide) }
    }
}

/// The statements of one function. A value is an `f32` or, if `wide`, a `vec4f` of four
/// neighbouring elements.
pub(super) struct Body<'a> {
    kernel: &'a Kernel,
    needs: &'a mut Needs,
    lines: Vec<String>,
    names: HashMap<String, String>,
    /// Elements computed already, by tensor, index and width.
    known: HashMap<(TensorId, String, bool), String>,
}

pub(super) fn type_name(wide: bool) -> &'static str {
    if wide { "vec4f" } else { "f32" }
}

/// A size at run time.
pub(super) fn extent(size: Size) -> String {
    let len = numbers::size(size.len);
    if size.batched { format!("(rows * {len})") } else { len }
}

impl<'a> Body<'a> {
    pub fn new(kernel: &'a Kernel, needs: &'a mut Needs) -> Self {
        Self { kernel, needs, lines: Vec::new(), names: HashMap::new(), known: HashMap::new() }
    }

    pub fn end(mut self, last: String) -> String {
        self.lines.push(last);
        self.lines.join("\n")
    }

    /// Gives an expression a name, once.
    pub fn name(&mut self, expression: String) -> String {
        if expression.chars().all(|c| c.is_ascii_alphanumeric()) {
            return expression;
        }
        let fresh = format!("v{}", self.names.len());
        let known = self.names.entry(expression).or_insert_with_key(|expression| {
            self.lines.push(format!("let {fresh} = {expression};"));
            fresh.clone()
        });
        known.clone()
    }

    /// Says that `value` is the element at `index`.
    pub fn assume(&mut self, tensor: TensorId, index: &str, wide: bool, value: &str) {
        self.known.insert(self.key(tensor, index, wide), value.to_owned());
    }

    /// A tensor of one element is read at a plain 0 and written at the loop's counter: the same place.
    fn key(&self, tensor: TensorId, index: &str, wide: bool) -> (TensorId, String, bool) {
        let index = if self.kernel.tensors[tensor].size == Size::fixed(1) { "0u" } else { index };
        (tensor, index.to_owned(), wide)
    }

    /// The statement that stores a value.
    pub fn store(&mut self, tensor: TensorId, index: &str, wide: bool, value: &str) -> String {
        format!("put{}({index}, {value});", self.accessor(tensor, wide))
    }

    /// Computes element `i` of some of the kernel's stored results, and returns the statements that store them at
    /// `index`. All loads come before the first store, since a result may replace an operand.
    pub fn stores(&mut self, chosen: impl Fn(TensorId) -> bool, index: &str, wide: bool) -> Vec<String> {
        let kernel = self.kernel;
        let store = |tensor: TensorId| {
            if let Some(instr @ Instr { fold: Fold::Scatter { stride, .. }, .. }) =
                kernel.instrs.iter().find(|instr| instr.out == tensor)
            {
                return self.scatter(instr, *stride, wide);
            }
            let value = self.element(tensor, "i", wide);
            self.store(tensor, index, wide, &value)
        };
        (0..kernel.tensors.len()).filter(|&t| kernel.tensors[t].stored && chosen(t)).map(store).collect()
    }

    /// The statements that join step `i` of a scatter, or four from there, into its result.
    fn scatter(&mut self, instr: &Instr, stride: usize, wide: bool) -> String {
        let axes = Vec::from_iter(0..instr.dims.len());
        let out = &self.kernel.tensors[instr.out];
        let size = extent(Size { len: out.size.len / out.atomic.map_or(1, Atomic::words), ..out.size });
        let stride = numbers::size(stride);
        let counters = [LoopCounter { axes: &axes, value: "i" }];
        let pair = [0, 1].map(|read| self.read(instr, &instr.reads[read], &counters, wide.then_some(0)));
        let lane = |lane: usize| {
            let [value, index] =
                pair.each_ref().map(|all| if wide { format!("{all}[{lane}]") } else { all.clone() });
            let step = self.step_on("i", lane, instr.extent(0..axes.len()));
            let base =
                expression(&instr.reads[2].at, &instr.dims, &[LoopCounter { axes: &axes, value: &step }]);
            let store = self.store(
                instr.out,
                &format!("min({base} + u32({index}) * {stride}, {size} - 1u)"),
                false,
                &value,
            );
            if instr.fold.puts() { format!("if {index} >= 0.0 {{ {store} }}") } else { store }
        };
        Vec::from_iter((0..width(wide)).map(lane)).join("\n")
    }

    /// A tensor in f16 is rounded where it is computed, so that all who read it see the same value.
    pub fn rounded(&mut self, tensor: TensorId, value: String, wide: bool) -> String {
        let value = if self.kernel.tensors[tensor].half {
            self.needs.call("to_half", &[&value], wide)
        } else {
            value
        };
        self.name(value)
    }

    /// An element as it is in memory.
    pub fn load(&mut self, tensor: TensorId, index: &str, wide: bool) -> String {
        let load = format!("get{}({index})", self.accessor(tensor, wide));
        self.name(load)
    }

    fn accessor(&mut self, tensor: TensorId, wide: bool) -> String {
        if wide { &mut self.needs.vectors } else { &mut self.needs.scalars }.push(tensor);
        format!("{}_{tensor}", if wide { "4" } else { "" })
    }

    /// A tensor's element: computed if the kernel has its instruction, else loaded.
    pub fn element(&mut self, tensor: TensorId, index: &str, wide: bool) -> String {
        if let Some(value) = self.known.get(&self.key(tensor, index, wide)) {
            return value.clone();
        }
        // Whatever reads a fold along the lines reads that of its own line.
        if let Some(pass) = self.kernel.passes.iter().position(|&fold| fold == tensor) {
            return self.rounded(tensor, format!("{}(folded{pass})", type_name(wide)), wide);
        }
        let value = match self.kernel.instrs.iter().find(|instr| instr.out == tensor) {
            Some(instr) => {
                assert!(!instr.folds(), "a kernel reads its fold only at the element that it has formed");
                let axes: Vec<usize> = (0..instr.dims.len()).collect();
                let value =
                    self.formula(instr, &[LoopCounter { axes: &axes, value: index }], wide.then_some(0));
                self.rounded(tensor, value, wide)
            }
            None => self.load(tensor, index, wide),
        };
        self.assume(tensor, index, wide, &value);
        value
    }

    /// An instruction's formula at one step of its loop, or at four steps of the counter `along`.
    pub fn formula(&mut self, instr: &Instr, counters: &[LoopCounter], along: Option<usize>) -> String {
        self.formula_given(instr, counters, along, &[])
    }

    /// The same, where some operands have their values already.
    pub fn formula_given(
        &mut self,
        instr: &Instr,
        counters: &[LoopCounter],
        along: Option<usize>,
        given: &[(usize, &str)],
    ) -> String {
        let kind = type_name(along.is_some());
        let mut values: Vec<String> = Vec::new();
        for step in &instr.formula.steps {
            let value = match *step {
                Step::Operand(number) => match given.iter().find(|(operand, _)| *operand == number) {
                    Some((_, value)) => (*value).to_owned(),
                    None => self.read(instr, &instr.reads[number], counters, along),
                },
                Step::Constant(bits) => {
                    format!("{kind}({})", self.needs.constant(f64::from_bits(bits) as f32))
                }
                Step::BatchRows => format!("{kind}(batch_rows())"),
                Step::Apply(Primitive::Lookup(stride), [table, index, _]) => {
                    let Step::Operand(table) = instr.formula.steps[table] else {
                        unreachable!("a table is an operand")
                    };
                    self.lookup(instr, &instr.reads[table], counters, along, (&values[index], stride))
                }
                Step::Apply(primitive, from) => {
                    self.apply(primitive, from.map(|step| &values[step][..]), along.is_some())
                }
            };
            values.push(self.name(value));
        }
        values.pop().expect("a formula has a step")
    }

    pub fn read(
        &mut self,
        instr: &Instr,
        read: &Read,
        counters: &[LoopCounter],
        along: Option<usize>,
    ) -> String {
        let Some(along) = along else { return self.fetch(instr, read, counters, false) };
        let value = match stride(read, &instr.dims, counters[along].axes) {
            Stride::Vector => return self.fetch(instr, read, counters, true),
            Stride::Same => self.fetch(instr, read, counters, false),
            Stride::Scattered => {
                // A grid's two features share their corner's weight and entry.
                let is_shared = |&axis: &usize| instr.dims[axis].is_multiple_of(2) && !read.varies_with(axis);
                let alike = if counters[along].axes.last().is_some_and(is_shared) { 2 } else { 1 };
                self.each_lane(instr, counters, (along, alike), |body, counters, _| {
                    body.fetch(instr, read, counters, false)
                })
            }
        };
        self.name(format!("vec4f({value})"))
    }

    /// `value` at each of four steps of the counter `along`, as a list. So many in a row are `alike`.
    fn each_lane(
        &mut self,
        instr: &Instr,
        counters: &[LoopCounter],
        (along, alike): (usize, usize),
        value: impl Fn(&mut Self, &[LoopCounter], usize) -> String,
    ) -> String {
        let size = instr.extent(counters[along].axes.iter().copied());
        let lanes = [0, 1, 2, 3].map(|lane| {
            let step = self.step_on(counters[along].value, lane - lane % alike, size);
            let mut counters = counters.to_vec();
            counters[along].value = &step;
            value(self, &counters, lane)
        });
        lanes.join(", ")
    }

    /// `counter + lane`, for a counter at a multiple of four, held inside its size.
    pub fn step_on(&mut self, counter: &str, lane: usize, size: Size) -> String {
        match (lane, size.len % 4) {
            (0, _) => counter.to_owned(),
            (_, 0) => self.name(format!("{counter} + {lane}u")),
            _ => self.name(format!("min({counter} + {lane}u, {} - 1u)", extent(size))),
        }
    }

    /// One element, or an aligned quad.
    pub fn fetch(&mut self, instr: &Instr, read: &Read, counters: &[LoopCounter], wide: bool) -> String {
        let address = self.name(expression(&read.at, &instr.dims, counters));
        let value = self.at_address(read, address, wide);
        if read.guards.is_empty() {
            return value;
        }
        let inside: Vec<String> = read
            .guards
            .iter()
            .map(|(guard, len)| {
                format!("({} < {})", expression(guard, &instr.dims, counters), numbers::size(*len))
            })
            .collect();
        self.name(format!("select({}(), {value}, {})", type_name(wide), inside.join(" & ")))
    }

    /// The same before the read's tests for padding. Where they fail, it is some other element of the tensor.
    pub fn at_address(&mut self, read: &Read, address: String, wide: bool) -> String {
        match read.tensor {
            None if wide => self.name(format!("f32({address}) + vec4f(0.0, 1.0, 2.0, 3.0)")),
            None => self.name(format!("f32({address})")),
            Some(tensor) => {
                let address = self.held_inside(read, address, wide);
                self.element(tensor, &address, wide)
            }
        }
    }

    /// An address that lies in the read's tensor, even where that is padded.
    pub fn held_inside(&mut self, read: &Read, address: String, wide: bool) -> String {
        let Some(tensor) = read.tensor.filter(|_| !read.guards.is_empty()) else { return address };
        // A product fetches ahead even if there are no rows.
        let size = format!("max({}, 1u)", extent(self.kernel.tensors[tensor].size));
        let last = if wide { format!("({size} - 1u) & ~3u") } else { format!("{size} - 1u") };
        self.name(format!("min({address}, {last})"))
    }

    /// The element of `table` that lies `index` strides after the one that it reads.
    fn lookup(
        &mut self,
        instr: &Instr,
        table: &Read,
        counters: &[LoopCounter],
        along: Option<usize>,
        (index, stride): (&str, usize),
    ) -> String {
        let tensor = table.tensor.expect("a table is a tensor");
        let size = extent(self.kernel.tensors[tensor].size);
        let stride = numbers::size(stride);
        let element = |body: &mut Self, counters: &[LoopCounter], index: &str| {
            let base = expression(&table.at, &instr.dims, counters);
            let place = body.name(format!("min({base} + u32({index}) * {stride}, {size} - 1u)"));
            body.element(tensor, &place, false)
        };
        let Some(along) = along else { return element(self, counters, index) };
        let lanes = self.each_lane(instr, counters, (along, 1), |body, counters, lane| {
            element(body, counters, &format!("{index}[{lane}]"))
        });
        format!("vec4f({lanes})")
    }

    fn apply(&mut self, primitive: Primitive, [a, b, c]: [&str; 3], wide: bool) -> String {
        let kind = type_name(wide);
        let truth = |test: &str| format!("select({kind}(), {kind}(1.0), {a} {test} {b})");
        let mut call = |function: &str, operands: &[&str]| self.needs.call(function, operands, wide);
        match primitive {
            Primitive::Add => format!("{a} + {b}"),
            Primitive::Sub => format!("{a} - {b}"),
            Primitive::Mul => format!("{a} * {b}"),
            Primitive::Div => format!("{a} / {b}"),
            Primitive::Greater => truth(">"),
            Primitive::AtLeast => truth(">="),
            Primitive::Equal => truth("=="),
            Primitive::Select => format!("select({c}, {b}, {a} != {kind}())"),
            Primitive::Neg => format!("-{a}"),
            Primitive::Abs => format!("abs({a})"),
            Primitive::Floor => format!("floor({a})"),
            Primitive::Exp => format!("exp({a})"),
            Primitive::Difference => call("difference", &[a, b]),
            Primitive::Quotient => call("quotient", &[a, b]),
            Primitive::Sqrt => call("square_root", &[a]),
            Primitive::Pow => call("power", &[a, b]),
            Primitive::ExpM1 => call("exp_m1", &[a]),
            Primitive::Log => call("logarithm", &[a]),
            Primitive::Log1p => call("log_1p", &[a]),
            Primitive::Tanh => call("hyperbolic_tangent", &[a]),
            Primitive::Erf => call("error_function", &[a]),
            Primitive::Erfc => call("error_complement", &[a]),
            Primitive::Sin => call("sine", &[a]),
            Primitive::Cos => call("cosine", &[a]),
            Primitive::Atan => call("arctangent", &[a]),
            Primitive::IsFinite => call("is_finite", &[a]),
            Primitive::IsNan => call("is_nan", &[a]),
            Primitive::Binade => call("binade", &[a]),
            Primitive::PowerOfTwo => call("power_of_two", &[a]),
            Primitive::Mix => call("mix_bits", &[a, b, c]),
            Primitive::Hash(first) => {
                let whole = if wide { "vec4u" } else { "u32" };
                let terms: Vec<String> = [a, b, c]
                    .iter()
                    .zip(hash_factors(first))
                    .map(|(x, factor)| format!("({whole}({x}) * {factor}u)"))
                    .collect();
                format!("{kind}(({}) & {whole}(0xffffff))", terms.join(" ^ "))
            }
            Primitive::Lookup(_) => unreachable!("a look-up needs its table"),
        }
    }
}

pub(super) fn width(wide: bool) -> usize {
    if wide { 4 } else { 1 }
}
