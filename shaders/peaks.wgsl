// Two kernels that do one thing each, to measure a device's greatest rates.

@group(0) @binding(2) var<storage, read> source: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> result: array<vec4f>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
#if ARITHMETIC
    // Four chains that don't wait for each other, of values that the compiler cannot know.
    let factor = source[id.x];
#for c in 4
    var x$c = factor + $c.0;
#end
    for (var turn = 0u; turn < $TURNS; turn++) {
#for r in 16
#for c in 4
        x$c = fma(x$c, factor, vec4f(1.0));
#end
#end
    }
    result[id.x] = x0 + x1 + x2 + x3;
#else
    for (var turn = 0u; turn < $TURNS; turn++) {
        let i = (id.x / 64u * $TURNS + turn) * 64u + id.x % 64u;
        result[i] = source[i];
    }
#end
}
