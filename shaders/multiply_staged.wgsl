// The operands come from workgroup memory, $STAGE steps at a time.
#if SUMS_A
let sums_here = first_n == 0u && lane < BLOCKS_M;
var sums = vec4f();
#end
#if SUMS_B
let sums_here = first_m == 0u && lane < BLOCKS_N;
var sums = vec4f();
#end
let own = own_block(lane);
var block = fetch(own, g, first_m, first_n, split * $CHUNK, end);
for (var k = split * $CHUNK; k < end; k += $STAGE) {
    stage(own, block);
    workgroupBarrier();
    // The next block is on its way while this one is multiplied.
    if k + $STAGE < end {
        block = fetch(own, g, first_m, first_n, k + $STAGE, end);
    }
    for (var step = 0u; step < $STAGE / $SLICES; step++) {
        let c = step * $SLICES + slice;
#for j in QUADS_N
        let b$j = common_quads[place_b(c, $j * $LANES_N + lane_n)];
#end
#for i in QUADS_M
        let a$i = common_quads[place_a(c, lane_m * $QUADS_M + $i)];
#for r in 4
#for j in QUADS_N
        c$i_$r_$j = fma(vec4f(a$i[$r]), b$j, c$i_$r_$j);
#end
#end
#end
    }
#if SIDE_SUMS
    for (var c = 0u; sums_here && c < $STAGE; c++) {
#if SUMS_A
        sums += common_quads[place_a(c, lane)];
#else
        sums += common_quads[place_b(c, lane)];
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
