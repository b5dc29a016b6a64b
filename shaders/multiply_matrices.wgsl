// The operands come from workgroup memory in f16, and each of $UNITS subgroups multiplies a part of the tile by
// cooperative matrices of side $SIDE. The sums are f32.
#if SIDE_SUMS
#if SUMS_A
let sums_here = first_n == 0u && lane < BLOCKS_M;
let summed = lane * 4u;
#else
let sums_here = first_m == 0u && lane < BLOCKS_N;
let summed = HALVES_B + lane * 4u;
#end
var sums = vec4f();
#end
// naga allows no branch around these operations, so any further subgroups repeat the work of the first.
let unit_m = subgroup_number % 2u * 32u;
let unit_n = subgroup_number % $UNITS / 2u * $ACROSS * $SIDE;
#for i in DOWN
#for j in ACROSS
var sum$i_$j = coop_mat$MATRIX<f32, C>();
#end
#end
let origins = find_origins(lane, g, first_m, first_n, end);
var fetched = fetch_last(lane, g, first_m, first_n, end);
for (var k = split * $CHUNK; k < end; k += $STAGE) {
    stage(lane, fetched);
    workgroupBarrier();
    fetched = fetch(origins, k, end);
    for (var c = 0u; c < $STAGE; c += $SIDE) {
#for j in ACROSS
        let b$j = coopLoadT<coop_mat$MATRIX<f16, B>>(&common_halves[HALVES_B + c * HALVES_PITCH + unit_n + $j * $SIDE], HALVES_PITCH);
#end
#for i in DOWN
        let a$i = coopLoad<coop_mat$MATRIX<f16, A>>(&common_halves[c * HALVES_PITCH + unit_m + $i * $SIDE], HALVES_PITCH);
#for j in ACROSS
        sum$i_$j = coopMultiplyAdd(a$i, b$j, sum$i_$j);
#end
#end
    }
#if SIDE_SUMS
    for (var c = 0u; sums_here && c < $STAGE; c++) {
#for r in 4
        sums[$r] += f32(common_halves[summed + c * HALVES_PITCH + $r]);
#end
    }
#end
    workgroupBarrier();
}
#if SIDE_SUMS
if sums_here {
    store_sums(split, first_m + first_n + lane * 4u, sums);
}
#end
// Through workgroup memory, each invocation gets its own results.
#for i in DOWN
#for j in ACROSS
coopStoreT(sum$i_$j, &common_sums[(unit_m + $i * $SIDE) * 64u + unit_n + $j * $SIDE], 64u);
#end
#end
workgroupBarrier();
#for r in 4
#for c in 4
c0_$r_0[$c] = common_sums[(lane_m * 4u + $r) * 64u + lane_n * 4u + $c];
#end
#end
