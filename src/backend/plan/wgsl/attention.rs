//! Fills in the templates of attention.

use super::body::Body;
use super::index::{LoopCounter, expression};
use super::operand::{Multiplicand, Staged};
use super::printer::Printer;
use crate::backend::plan::method::{FEATURES_OF_WORKGROUP, THREADS};
use crate::backend::plan::strides::{Stride, stride};
use crate::program::attending::{Band, TILE};
use crate::program::{Instr, Read};

/// The steps of an operand that lie in workgroup memory at a time. Two such parts fill 16 KiB.
const STAGE: usize = 32;

/// The axes of an attending instruction.
struct AttendedAxes {
    stacks: Vec<usize>,
    own: [usize; 1],
    other: [usize; 1],
    features: [usize; 1],
}

impl Printer<'_> {
    pub(super) fn attention(&mut self) -> &'static str {
        let (kernel, head) = (self.kernel, self.head);
        let (own, other, Band(lowest, highest)) = head.attended_axes();
        let features = head.dims.len() - 1;
        let axes = AttendedAxes {
            stacks: Vec::from_iter(0..features - 2),
            own: [own],
            other: [other],
            features: [features],
        };
        self.values.size("OWNS", head.dims[own]).size("OTHERS", head.dims[other]);

        let mut parts = String::new();
        let uses_second =
            |instr: &&Instr| instr.attending().is_some_and(|attending| attending.pairings[1].is_some());
        let second = kernel.instrs.iter().find(uses_second).map(|instr| instr.roles().pairings[1]);
        for (number, pairing) in [head.roles().pairings[0]].into_iter().chain(second).enumerate() {
            let [a, b] = if own < other { pairing } else { [pairing[1], pairing[0]] };
            parts +=
                &self.tile_operand(&format!("own{number}"), 0, a, [&axes.stacks, &axes.own, &axes.features]);
            parts += &self.tile_operand(
                &format!("other{number}"),
                1,
                b,
                [&axes.stacks, &axes.other, &axes.features],
            );
        }
        let results = Vec::from_iter(
            kernel.instrs.iter().filter(|instr| instr.attending().is_some() && !instr.is_statistics()),
        );
        for (number, instr) in results.iter().enumerate() {
            let summed = instr.roles().summed;
            parts += &self.tile_operand(
                &format!("summed{number}"),
                1,
                summed,
                [&axes.stacks, &axes.features, &axes.other],
            );
            parts += &self.attention_result(&number.to_string(), instr, &axes);
        }
        if head.is_statistics() {
            parts += &self.attention_result("scores", head, &axes);
        }

        // The band's ends are shifted, since they may be negative.
        let shift = lowest.min(0).unsigned_abs();
        let blocks = self.values.expand(include_str!("../../../../shaders/blocks.wgsl"));
        self.values
            .text("PARTS", parts.trim_end().to_owned() + "\n")
            .text("BLOCKS", blocks)
            .text("FORWARD", head.is_statistics())
            .count("PAIRINGS", 1 + usize::from(second.is_some()))
            .text("TWO_PAIRINGS", second.is_some())
            .count("RESULTS", results.len())
            .text("TWO_RESULTS", results.len() > 1)
            .count("FEATURES", head.dims[features])
            .count("CHUNKS", head.dims[features].min(FEATURES_OF_WORKGROUP).div_ceil(TILE))
            .count("SHARES", head.dims[features].div_ceil(FEATURES_OF_WORKGROUP))
            .size("BAND_SHIFT", shift)
            .size("BAND_START", shift.saturating_add_signed(lowest))
            .size("BAND_END", shift.saturating_add_signed(highest + 1))
            .text("LOWEST", self.needs.constant(f32::MIN))
            .text("MINUS_INFINITY", self.needs.constant(f32::NEG_INFINITY));
        include_str!("../../../../shaders/attention.wgsl")
    }

    /// An operand that is staged in the first or the second half of the workgroup's memory.
    fn tile_operand(&mut self, name: &str, half: usize, read: &Read, [g, side, k]: [&[usize]; 3]) -> String {
        let blocks = TILE / 4;
        let staged = Staged { name, blocks, start: half * blocks * STAGE, stage: STAGE, threads: THREADS };
        self.values.text("MATRICES", false);
        let operand = self.staged_operand(Multiplicand { read, g, side, k }, staged);
        self.values
            .text("OPERAND", operand)
            .expand(include_str!("../../../../shaders/attention_operand.wgsl"))
    }

    fn attention_result(&mut self, name: &str, instr: &Instr, axes: &AttendedAxes) -> String {
        let counter = |axes, value| LoopCounter { axes, value };
        let pairings = instr.attending().into_iter().flat_map(|attending| attending.pairings).zip(["x", "y"]);
        let given =
            Vec::from_iter(pairings.filter_map(|(operand, name)| Some((usize::from(operand?), name))));
        let mut body = Body::new(self.kernel, self.needs);
        let counters = [counter(&axes.stacks, "g"), counter(&axes.own, "own"), counter(&axes.other, "other")];
        let value = body.formula_given(instr, &counters, Some(2), &given);
        self.values.text("FORMULA", body.end(format!("return {value};")));

        let result = instr.roles().result;
        let wide = stride(result, &instr.dims, &axes.features) == Stride::Vector;
        let mut index = expression(
            &result.at,
            &instr.dims,
            &[counters[0], counters[1], counter(&axes.features, "feature")],
        );
        if instr.is_statistics() {
            index += " + feature";
        }
        let mut body = Body::new(self.kernel, self.needs);
        let value = body.rounded(instr.out, if wide { "values" } else { "values.x" }.to_owned(), wide);
        body.assume(instr.out, "i", wide, &value);
        let stores = body.stores(|tensor| self.kernel.follows(tensor, instr.out), "i", wide);
        self.values
            .text("STORE", format!("let i = {index};\n{}", body.end(stores.join("\n"))))
            .text("R", name)
            .text("VECTOR_STORE", wide)
            .count("WIDTH", if instr.is_statistics() { 2 } else { instr.dims[axes.features[0]] })
            .expand(include_str!("../../../../shaders/attention_result.wgsl"))
    }
}
