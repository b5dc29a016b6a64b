// C[g, m, n] = Σₖ A[g, m, k] · B[g, k, n], then further formulas on the result. With other loads
// and another store, this is the forward pass, Wᵀ, the weight gradient and convolution.
//
// An invocation keeps $TILE_M × $TILE_N results in registers, and a workgroup has $LANES_M × $LANES_N
// invocations. A long sum is cut into $SPLITS chunks, whose results another dispatch adds.

// The loads give a 4 × 4 block, one column for each k. Columns from `end` on are zero.
fn load_a(g: u32, own: u32, k: u32, end: u32) -> mat4x4f {
    $LOAD_A
}

fn load_b(g: u32, own: u32, k: u32, end: u32) -> mat4x4f {
    $LOAD_B
}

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

#if STAGED
// On a GPU, a workgroup fetches each value once and shares it. A software adapter has no such
// memory and slow barriers, so there each invocation loads for itself.
var<workgroup> staged_a: array<vec4f, BLOCKS_M * $STAGE>;
var<workgroup> staged_b: array<vec4f, BLOCKS_N * $STAGE>;

// Which block, as (own, k), an invocation fetches: neighbours go the way that the data runs.
fn block_at(number: u32, blocks: u32, along_k: bool) -> vec2u {
    let depth = $STAGE / 4u;
    return select(vec2u(number % blocks, number / blocks), vec2u(number / depth, number % depth), along_k);
}

fn stage(lane: u32, g: u32, m: u32, n: u32, k: u32, end: u32) {
    let threads = $LANES_M * $LANES_N;
    for (var number = lane; number < BLOCKS_M * $STAGE / 4u; number += threads) {
        let at = block_at(number, BLOCKS_M, $A_ALONG_K);
        let block = load_a(g, m + at.x * 4u, k + at.y * 4u, end);
#for c in 4
        staged_a[(at.y * 4u + $c) * BLOCKS_M + at.x] = block[$c];
#end
    }
    // Starting from the other end puts both halves of a large workgroup to work.
    for (var number = (lane + threads / 2u) % threads; number < BLOCKS_N * $STAGE / 4u; number += threads) {
        let at = block_at(number, BLOCKS_N, $B_ALONG_K);
        let block = load_b(g, n + at.x * 4u, k + at.y * 4u, end);
#for c in 4
        staged_b[(at.y * 4u + $c) * BLOCKS_N + at.x] = block[$c];
#end
    }
}
#end

@compute @workgroup_size($LANES_M * $LANES_N)
#if SHUFFLED
fn main(@builtin(workgroup_id) group: vec3u, @builtin(subgroup_invocation_id) lane: u32) {
#else
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
#end
    let number = begin(group);
    let groups_m = ceil_div($M, BLOCKS_M * 4u);
    let groups_n = ceil_div($N, BLOCKS_N * 4u);
    let groups = groups_m * groups_n;
    if number >= groups * $G * $SPLITS {
        return;
    }
    let first_n = number % groups_n * BLOCKS_N * 4u;
    let first_m = number / groups_n % groups_m * BLOCKS_M * 4u;
    let g = number / groups % $G;
    let split = number / groups / $G;
    let end = min($K, (split + 1u) * $CHUNK);

    // An invocation's rows are adjacent. Its blocks of columns are interleaved with its neighbours'.
    let lane_m = $LANE_M;
    let lane_n = $LANE_N;
    let m = first_m + lane_m * $TILE_M;
    let n = first_n + lane_n * 4u;
#for i in QUADS_M
#for r in 4
#for j in QUADS_N
    var c$i_$r_$j = vec4f();
#end
#end
#end

#if STAGED
    for (var k = split * $CHUNK; k < end; k += $STAGE) {
        stage(lane, g, first_m, first_n, k, end);
        workgroupBarrier();
        for (var c = 0u; c < $STAGE; c++) {
#for j in QUADS_N
            let b$j = staged_b[c * BLOCKS_N + $j * $LANES_N + lane_n];
#end
#for i in QUADS_M
            let a$i = staged_a[c * BLOCKS_M + lane_m * $QUADS_M + $i];
#for r in 4
#for j in QUADS_N
            c$i_$r_$j = fma(vec4f(a$i[$r]), b$j, c$i_$r_$j);
#end
#end
#end
        }
        workgroupBarrier();
    }
#else
    for (var k = split * $CHUNK; k < end; k += 4u) {
#for j in QUADS_N
        let b$j = load_b(g, n + $j * $LANES_N * 4u, k, end);
#end
#if SHUFFLED
        // All eight invocations want the same rows of A, so each loads an eighth of them.
        let own = array(
#for o in OCTETS
            transpose(load_a(g, m + ($o * 8u + lane) * 4u, k, end)),
#end
        );
#end
#for i in QUADS_M
#if SHUFFLED
#for r in 4
        let a$i_$r = subgroupShuffle(own[$i / 8][$r], $i % 8u);
#end
#else
        let a$i = transpose(load_a(g, m + $i * 4u, k, end));
#for r in 4
        let a$i_$r = a$i[$r];
#end
#end
#for r in 4
#for j in QUADS_N
        c$i_$r_$j += b$j * a$i_$r;
#end
#end
#end
    }
#end

    // Each turn stores the first row and moves the others up, so the store is compiled only once.
    for (var row = m; row < min(m + $TILE_M, $M); row++) {
#for j in QUADS_N
        store(split, g, row, n + $j * $LANES_N * 4u, c0_0_$j);
#end
        $MOVE_UP
    }
}
