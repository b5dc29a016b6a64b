// Kind $KIND of a chain's stages: $N results a row, from $K inputs that are multiplied.
const DEPTH_$KIND = $K;

#if MULTIPLIES
#if FIRST
fn load_input(own: u32, k: u32, end: u32) -> mat4x4f {
    $LOAD_A
}

#end
fn load_weights_$KIND(own: u32, k: u32, end: u32) -> mat4x4f {
    $LOAD_B
}

#end
fn fetch_$KIND(lane: u32, k: u32) -> Block {
#if MULTIPLIES
    // Neighbouring invocations go the way that the data runs.
    let at = select(vec2u(lane % 16u, lane / 16u), vec2u(lane / 8u, lane % 8u), $ALONG_K);
    return Block(at, load_weights_$KIND(at.x * 4u, k + at.y * 4u, $K));
#else
    return Block();
#end
}

fn finish_$KIND(i: u32, folded: $RESULT_TYPE) -> $RESULT_TYPE {
    $FINISH
}

// Finishes four results of a row, and returns what the next stage multiplies.
fn store_$KIND(row: u32, n: u32, sums: vec4f) -> vec4f {
    var rest = sums;
#if VECTOR_STORE
    if n < $N {
        rest = finish_$KIND(row * $N + n, sums);
    }
#else
    for (var column = n; column < n + 4u; column++) {
        if column < $N {
            rest.x = finish_$KIND(row * $N + column, rest.x);
        }
        rest = rest.yzwx;
    }
#end
    return rest;
}
