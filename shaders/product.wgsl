// C[g, m, n] = Σₖ A[g, m, k] · B[g, k, n], then further formulas on the result. With other loads
// and another store, this is the forward pass, Wᵀ, the weight gradient and convolution.
//
// An invocation keeps $TILE_M × $TILE_N results in registers. A workgroup has $SLICES slices of $LANES_M × $LANES_N
// invocations, which share the terms out. A long sum is cut into chunks, whose results another kernel adds.
// The loop over k comes from `multiply_staged.wgsl` or `multiply_direct.wgsl`.

#if STAGED
$STAGING
#else
// The loads give a 4 × 4 block, one column for each k. Columns from `end` on are zero.
#if SHUFFLED
// One of the four quads in which such a block of A lies in memory.
fn load_line(g: u32, own: u32, k: u32, line: u32, end: u32) -> vec4f {
    $LOAD_A
}

// The block whose lines four invocations hold, transposed.
fn shared_block(line: vec4f, first: u32) -> mat4x4f {
    let lines = mat4x4f(
#for l in 4
        subgroupShuffle(line, first + $l),
#end
    );
#if A_ALONG_K
    return lines;
#else
    return transpose(lines);
#end
}
#else
fn load_a(g: u32, own: u32, k: u32, end: u32) -> mat4x4f {
    $LOAD_A
}
#end

fn load_b(g: u32, own: u32, k: u32, end: u32) -> mat4x4f {
    $LOAD_B
}

#end
fn finish(split: u32, i: u32, folded: $RESULT_TYPE) {
    $FINISH
}

fn result_index(g: u32, m: u32, n: u32) -> u32 {
    return $RESULT_INDEX;
}

fn store(split: u32, g: u32, m: u32, n: u32, values: vec4f) {
#if VECTOR_STORE
    if n < $N {
        finish(split, result_index(g, m, n), values);
    }
#else
    var rest = values;
    for (var column = n; column < min(n + 4u, $N); column++) {
        finish(split, result_index(g, m, column), rest.x);
        rest = rest.yzwx;
    }
#end
}

const BLOCKS_M = $LANES_M * $TILE_M / 4u;
const BLOCKS_N = $LANES_N * $TILE_N / 4u;

#if SIDE_SUMS
// One operand is summed over k on the way: beside a weight's gradient, that is its bias's.
fn store_sums(split: u32, first: u32, sums: vec4f) {
    var rest = sums;
    for (var place = first; place < min(first + 4u, $SUMS); place++) {
        $STORE_SUM
        rest = rest.yzwx;
    }
}

#end
fn work(number: u32, lane: u32, subgroup_size: u32) {
    let rows = uniform_rows();
    let groups_m = ceil_div($M, BLOCKS_M * 4u);
    let groups_n = ceil_div($N, BLOCKS_N * 4u);
    let groups = groups_m * groups_n;
    let first_n = number % groups_n * BLOCKS_N * 4u;
    let first_m = number / groups_n % groups_m * BLOCKS_M * 4u;
    let g = number / groups % $G;
    let split = number / groups / $G;
    let end = min($K, (split + 1u) * $CHUNK);

    // An invocation's rows are adjacent. Its blocks of columns are interleaved with its neighbours'.
    let lane_m = $LANE_M;
    let lane_n = $LANE_N;
    let slice = lane / ($LANES_M * $LANES_N);
    let m = first_m + lane_m * $TILE_M;
    let n = first_n + lane_n * 4u;
#for i in QUADS_M
#for r in 4
#for j in QUADS_N
    var c$i_$r_$j = vec4f();
#end
#end
#end

    $MULTIPLY

    // Each turn stores the first rows and moves the others up, so the store is compiled only once.
#if SLICED
    // A turn takes four quads of each invocation, and the slices share out the adding and the storing.
    for (var turn = 0u; turn < $TILE_M; turn += $ROWS_A_TURN) {
        workgroupBarrier();
#for r in ROWS_A_TURN
#for j in QUADS_N
        common_quads[($r * $QUADS_N + $j) * $THREADS + lane] = c0_$r_$j;
#end
#end
        workgroupBarrier();
        for (var quad = slice; quad < 4u; quad += $SLICES) {
            let first = quad * $THREADS + lane % ($LANES_M * $LANES_N);
            var sum = common_quads[first];
            for (var other = 1u; other < $SLICES; other++) {
                sum += common_quads[first + other * $LANES_M * $LANES_N];
            }
            let row = m + turn + quad / $QUADS_N;
            if row < $M {
                store(split, g, row, n + quad % $QUADS_N * $LANES_N * 4u, sum);
            }
        }
#else
    for (var row = m; row < min(m + $TILE_M, $M); row++) {
#for j in QUADS_N
        store(split, g, row, n + $j * $LANES_N * 4u, c0_0_$j);
#end
#end
        $MOVE_UP
    }
}
