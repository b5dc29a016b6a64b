//! Fills in the templates of the matrix product.

use super::body::{Body, extent};
use super::index::{LoopCounter, expression};
use super::operand::Multiplicand;
use super::printer::Printer;
use crate::backend::plan::method::product_shape;
use crate::backend::plan::strides::{Stride, stride};
use crate::backend::plan::target::Matrices;
use crate::backend::plan::tiles::{ProductMethod, Sharing};

impl Printer<'_> {
    pub(super) fn product(&mut self, method: &ProductMethod) -> &'static str {
        let head = self.head;
        let shape = product_shape(head).expect("the method was chosen for a product");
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
        let rows_a_turn = if method.slices > 1 { 16 / tile_n } else { 1 };
        let move_up: Vec<String> = (rows_a_turn..tile_m)
            .map(|row| {
                (0..tile_n / 4)
                    .map(|j| format!("{} = {};", register(row - rows_a_turn, j), register(row, j)))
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
            .text("SEVERAL_STAGES", Some(method.split.chunk) > method.sharing.stage())
            .text("SHUFFLED", method.sharing == Sharing::Shuffled)
            .count("OCTETS", tile_m.div_ceil(8))
            .text("RAGGED", !head.extent(shape.n.iter().copied()).len.is_multiple_of(tile_n * lanes_n))
            .count("ROWS_A_TURN", rows_a_turn)
            .text("MOVE_UP", move_up.join("\n"));
        let summed = sums.map_or(0, |sums| if sums.of_a { tile_m / 4 } else { tile_n / 4 });
        let factors = [(shape.a, &shape.m), (shape.b, &shape.n)].map(|(read, side)| Multiplicand {
            read: &head.reads[read],
            g: &shape.g,
            side,
            k: &shape.k,
        });
        self.operands(factors, method);
        let multiply = match method.sharing {
            Sharing::Staged(_) => include_str!("../../../../shaders/multiply_staged.wgsl"),
            Sharing::Matrices(Matrices { side, units }) => {
                self.needs.math = true;
                self.values
                    .text("MATRIX", format!("{side}x{side}"))
                    .count("SIDE", side)
                    .count("UNITS", units);
                self.values.count("DOWN", 32 / side).count("ACROSS", 128 / units / side);
                include_str!("../../../../shaders/multiply_matrices.wgsl")
            }
            _ => include_str!("../../../../shaders/multiply_direct.wgsl"),
        };
        let multiply = self.values.count("SUMMED", summed).expand(multiply);
        self.values.text("MULTIPLY", multiply.trim_end());
        include_str!("../../../../shaders/product.wgsl")
    }

    fn operands(&mut self, factors: [Multiplicand; 2], method: &ProductMethod) {
        self.values.text("STAGED", method.sharing.stage().is_some());
        if let Some(stage) = method.sharing.stage() {
            let staging = self.staging(factors, method, stage);
            self.values.text("STAGING", staging).text("B_ALONG_K", factors[1].is_along_k(self.head));
        } else {
            let a = match method.sharing {
                Sharing::Shuffled => self.line_load(factors[0]),
                _ => self.block_load(factors[0], false),
            };
            let b = self.block_load(factors[1], false);
            self.values
                .text("LOAD_A", a)
                .text("LOAD_B", b)
                .text("A_ALONG_K", factors[0].is_along_k(self.head));
        }
    }
}
