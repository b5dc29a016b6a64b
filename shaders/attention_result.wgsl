// The coefficients of one own line for four others, from the pairings `x` and `y`.
fn formula_$R(g: u32, own: u32, other: u32, x: vec4f, y: vec4f) -> vec4f {
    $FORMULA
}

// Those of an invocation's block, with `beyond` for the others past the end.
fn coefficients_$R(g: u32, own: u32, other: u32, x: mat4x4f, y: mat4x4f, beyond: f32) -> mat4x4f {
    let inside = other + vec4u(0u, 1u, 2u, 3u) < vec4u($OTHERS);
    let held_back = min(other, ($OTHERS - 1u) & ~3u);
    return mat4x4f(
#for r in 4
        select(vec4f(beyond), formula_$R(g, min(own + $r, $OWNS - 1u), held_back, x[$r], y[$r]), inside),
#end
    );
}

// Four features of four own lines.
fn store_$R(g: u32, first_own: u32, first: u32, block: mat4x4f) {
    var lines = block;
    for (var own = first_own; own < min(first_own + 4u, $OWNS); own++) {
        var values = lines[0];
#if VECTOR_STORE
        let feature = first;
        if feature < $WIDTH {
            $STORE
        }
#else
        for (var feature = first; feature < min(first + 4u, $WIDTH); feature++) {
            $STORE
            values = values.yzwx;
        }
#end
        lines = mat4x4f(lines[1], lines[2], lines[3], values);
    }
}

