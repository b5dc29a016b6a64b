// On a GPU, a workgroup fetches each value of a product's operands once and shares it.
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
