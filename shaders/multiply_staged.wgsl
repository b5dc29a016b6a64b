// The operands come from workgroup memory, $STAGE steps at a time.
#if SUMS_A
let sums_here = first_n == 0u && lane < BLOCKS_M;
var sums = vec4f();
#end
#if SUMS_B
let sums_here = first_m == 0u && lane < BLOCKS_N;
var sums = vec4f();
#end
let origins = find_origins(lane, g, first_m, first_n, end);
let first_a = place_a(slice, lane_m * $QUADS_M);
let first_b = place_b(slice, lane_n);
stage(lane, fetch_last(lane, g, first_m, first_n, end));
for (var k = split * $CHUNK; k < end; k += $STAGE) {
    workgroupBarrier();
#if SIDE_SUMS
    for (var steps = 0u; sums_here && steps < $STAGE / 4u; steps++) {
#if SUMS_A
        let block = block_a(place_a(steps, lane));
#else
        let block = block_b(place_b(steps, lane));
#end
        sums += (block[0] + block[1]) + (block[2] + block[3]);
    }
#end
#if SEVERAL_STAGES
    // The next steps are on their way while these are multiplied. A branch between here and their staging would let a
    // compiler put the loads off.
    let fetched = fetch(origins, k, end);
#end
    for (var steps = 0u; steps < $STAGE / 4u; steps += $SLICES) {
#for i in QUADS_M
        let a$i = block_a(moved_a(first_a, steps, $i));
#end
        // B comes a quad at a time, which saves registers.
#for j in QUADS_N
        let place$j = moved_b(first_b, steps, $j * $LANES_N);
#for c in 4
        let b$j_$c = common_quads[place$j + $c * BLOCKS_N];
#if B_ALONG_K
#for s in 4
#for i in QUADS_M
#for r in 4
        c$i_$r_$j[$c] = fma(a$i[$s][$r], b$j_$c[$s], c$i_$r_$j[$c]);
#end
#end
#end
#else
#for i in QUADS_M
#for r in 4
        c$i_$r_$j = fma(vec4f(a$i[$c][$r]), b$j_$c, c$i_$r_$j);
#end
#end
#end
#end
#end
    }
#if SEVERAL_STAGES
    workgroupBarrier();
    stage(lane, fetched);
#end
}
#if SIDE_SUMS
if sums_here {
    store_sums(split, first_m + first_n + lane * 4u, sums);
}
#end
