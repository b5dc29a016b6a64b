//! Fills in the templates of the matrix product.

use super::body::{Body, extent};
use super::index::{LoopCounter, expression};
use super::printer::Printer;
use crate::backend::plan::method::product_shape;
use crate::backend::plan::strides::{Stride, loads_quads, stride};
use crate::backend::plan::target::Matrices;
use crate::backend::plan::tiles::{ProductMethod, Sharing};
use crate::program::Read;

const STAGING: &str = include_str!("../../../../shaders/staging.wgsl");

impl Printer<'_> {
    pub(super) fn product(&mut self, method: &ProductMethod) -> &'static str {
        let head = self.head;
        let shape = product_shape(head).expect("the method was chosen for a product");
        for (names, read, side_axes) in
            [(["LOAD_A", "A_ALONG_K"], shape.a, &shape.m), (["LOAD_B", "B_ALONG_K"], shape.b, &shape.n)]
        {
            let (load, along_k) = self.block_load(
                &head.reads[read],
                [&shape.g, side_axes, &shape.k],
                method.sharing.stage().is_some(),
            );
            self.values.text(names[0], load).text(names[1], along_k);
        }
        let result = head.result();
        let counters = [(&shape.g, "g"), (&shape.m, "m"), (&shape.n, "n")]
            .map(|(axes, value)| LoopCounter { axes, value });
        let wide = stride(&result, &head.dims, &shape.n) == Stride::Vector;
        self.finish(wide, Some(method.split), None);

        let sums = self.kernel.side_sums;
        self.values.text("SIDE_SUMS", sums.is_some());
        self.values
            .text("SUMS_A", sums.is_some_and(|sums| sums.of_a))
            .text("SUMS_B", sums.is_some_and(|sums| !sums.of_a));
        if let Some(sums) = sums {
            let len = extent(head.extent(if sums.of_a { &shape.m } else { &shape.n }.iter().copied()));
            let store = Body::new(self.kernel, self.needs).store(
                sums.out,
                &format!("split * {len} + place"),
                false,
                "rest.x",
            );
            self.values.text("SUMS", len).text("STORE_SUM", store);
        }

        let [tile_m, tile_n] = method.tile;
        let [lanes_m, lanes_n] = method.lanes;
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
            .text("LANE_M", lane(lanes_m, format!("lane / {lanes_n}u % {lanes_m}u")))
            .count("SLICES", method.slices)
            .text("SLICED", method.slices > 1)
            .count("THREADS", method.threads())
            .text("LANE_N", lane(lanes_n, format!("lane % {lanes_n}u")))
            .count("STAGE", method.sharing.stage().unwrap_or(0))
            .text("SHUFFLED", method.sharing == Sharing::Shuffled)
            .count("OCTETS", tile_m.div_ceil(32))
            .text("RAGGED", !head.extent(shape.n.iter().copied()).len.is_multiple_of(tile_n * lanes_n))
            .text("MOVE_UP", move_up.join("\n"));
        let summed = sums.map_or(0, |sums| match (sums.of_a, method.sharing) {
            (true, Sharing::Shuffled) => tile_m.div_ceil(32),
            (true, _) => tile_m / 4,
            (false, _) => tile_n / 4,
        });
        let [staging, multiply] = match method.sharing {
            Sharing::Staged(_) => [STAGING, include_str!("../../../../shaders/multiply_staged.wgsl")],
            Sharing::Matrices(Matrices { side, units }) => {
                self.needs.math = true;
                self.values
                    .text("MATRIX", format!("{side}x{side}"))
                    .count("SIDE", side)
                    .count("UNITS", units);
                self.values.count("DOWN", 32 / side).count("ACROSS", 128 / units / side);
                [STAGING, include_str!("../../../../shaders/multiply_matrices.wgsl")]
            }
            _ => ["", include_str!("../../../../shaders/multiply_direct.wgsl")],
        }
        .map(|template| self.values.count("SUMMED", summed).expand(template));
        self.values.text("STAGING", staging).text("MULTIPLY", multiply.trim_end());
        include_str!("../../../../shaders/product.wgsl")
    }

    /// Loads a 4 × 4 block of one operand, and says whether it is read along k. Past the operand's
    /// edges the counters are held back: the surplus results are never stored, and the surplus
    /// terms are zeroed.
    pub(super) fn block_load(
        &mut self,
        read: &Read,
        [g, side_axes, k]: [&[usize]; 3],
        staged: bool,
    ) -> (String, bool) {
        let head = self.head;
        let along_k = !loads_quads(read, head, side_axes) && loads_quads(read, head, k);
        let sizes = [side_axes, k].map(|axes| head.extent(axes.iter().copied()));
        let mut body = Body::new(self.kernel, self.needs);
        let mut first = [("own", sizes[0]), ("k", sizes[1])]
            .map(|(name, size)| body.name(format!("min({name}, ({} - 1u) & ~3u)", extent(size))));
        let across = usize::from(!along_k);
        let start = first[across].clone();
        let lines = [0, 1, 2, 3].map(|lane| {
            first[across] = body.step_on(&start, lane, sizes[across]);
            let counters = [(g, "g"), (side_axes, &first[0]), (k, &first[1])]
                .map(|(axes, value)| LoopCounter { axes, value });
            match along_k || loads_quads(read, head, side_axes) {
                true => body.fetch(head, read, &counters, true),
                false => body.read(head, read, &counters, Some(1)),
            }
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
