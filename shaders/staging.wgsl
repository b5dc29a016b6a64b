// On a GPU, a workgroup fetches each value of a product's operands once and shares it. Each invocation
// fetches one 4 × 4 block at most.
const QUADS_K = $STAGE / 4u;

// Where a quad of step k lies. Invocations that fetch along k would all write to one bank of the memory, so
// each four steps have their quads in another order.
fn swizzle(k: u32, quad: u32, blocks: u32, along_k: bool) -> u32 {
    let turned = k / 4u * (8u / min(QUADS_K, 8u)) % min(blocks, 8u);
    return k * blocks + (quad ^ select(0u, turned, along_k));
}

fn place_a(k: u32, quad: u32) -> u32 {
    return swizzle(k, quad, BLOCKS_M, $A_ALONG_K);
}

fn place_b(k: u32, quad: u32) -> u32 {
    return BLOCKS_M * $STAGE + swizzle(k, quad, BLOCKS_N, $B_ALONG_K);
}

// An invocation's block: its quad, its first step, and 0 for A, 1 for B or 2 for none. Neighbours go the way
// that the data runs.
fn own_block(lane: u32) -> vec3u {
    let of_b = lane >= BLOCKS_M * QUADS_K;
    let number = lane - select(0u, BLOCKS_M * QUADS_K, of_b);
    let blocks = select(BLOCKS_M, BLOCKS_N, of_b);
    let across = vec2u(number % blocks, number / blocks);
    let at = select(across, vec2u(number / QUADS_K, number % QUADS_K), select($A_ALONG_K, $B_ALONG_K, of_b));
    return vec3u(at.x, at.y * 4u, u32(of_b) + u32(number >= blocks * QUADS_K));
}

fn fetch(own: vec3u, g: u32, m: u32, n: u32, k: u32, end: u32) -> mat4x4f {
    var block = mat4x4f();
    if own.z == 0u {
        block = load_a(g, m + own.x * 4u, k + own.y, end);
    } else if own.z == 1u {
        block = load_b(g, n + own.x * 4u, k + own.y, end);
    }
    return block;
}

fn stage(own: vec3u, block: mat4x4f) {
    if own.z < 2u {
#for c in 4
        common_quads[select(place_a(own.y + $c, own.x), place_b(own.y + $c, own.x), own.z == 1u)] = block[$c];
#end
    }
}
