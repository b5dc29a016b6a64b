#if GATHERS
// A stage of a chain that adds to a weight's gradient: $M values of each row times $N others.
const SHAPE = vec2u($ROWS, $M);
#else
// A stage of a chain: $N results a row, from $K inputs that are multiplied.
const SHAPE = vec2u($K, 0u);
#end

#if MULTIPLIES
#if FIRST
fn load_input(own: u32, k: u32, end: u32) -> mat4x4f {
    $LOAD_A
}

#end
fn load_other(own: u32, k: u32, end: u32) -> mat4x4f {
    $LOAD_B
}

#end
fn fetch_block(lane: u32, k: u32) -> Block {
#if MULTIPLIES
    // Neighbouring invocations go the way that the data runs.
    let at = select(vec2u(lane % QUADS, lane / QUADS), vec2u(lane / ROW_QUADS, lane % ROW_QUADS), $ALONG_K);
#if GATHERS
    return Block(at, load_other(at.x * 4u, first + at.y * 4u, rows));
#else
    return Block(at, load_other(at.x * 4u, k + at.y * 4u, $K));
#end
#else
    return Block();
#end
}

fn finish(i: u32, folded: $RESULT_TYPE) -> $RESULT_TYPE {
    $FINISH
}

// Beside a weight's gradient, this adds to its bias's.
fn add_total(row: u32, total: f32) {
#if SIDE_SUMS
    $ADD_TOTAL
#end
}

// Finishes four results of a row, and returns what the next stage multiplies.
fn store_quad(row: u32, n: u32, sums: vec4f) -> vec4f {
    var rest = sums;
#if VECTOR_STORE
    if n < $N {
        rest = finish(row * $N + n, sums);
    }
#else
    for (var column = n; column < n + 4u; column++) {
        if column < $N {
            rest.x = finish(row * $ROW_STRIDE + column * $COLUMN_STRIDE, rest.x);
        }
        rest = rest.yzwx;
    }
#end
    return rest;
}
