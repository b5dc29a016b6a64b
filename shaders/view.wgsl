// Moves rows between an app's texture or buffer, which it uses where it lies, and a program's `f32`.

// A part of a slot: the values of a row, its first row, how many rows it has, and how many of them a row of the graph is.
struct Window {
    width: u32,
    first: u32,
    rows: u32,
    rows_each: u32,
}

@group(0) @binding(0) $DECLARATION;
@group(1) @binding(0) var<uniform> window: Window;
@group(1) @binding(1) var<uniform> graph_rows: vec4u;
@group(1) @binding(2) var<storage, read_write> values: array<f32>;

// An invocation takes one texel of one layer, or one number of a buffer.
@compute @workgroup_size($THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let item = (group.y * $GRID_WIDTH + group.x) * $THREADS + lane;
    let parts = (window.width + $CHANNELS - 1u) / $CHANNELS;
    let part = item % parts;
    let row = window.first + item / parts;
    if item / parts >= window.rows || row >= graph_rows.x * window.rows_each {
        return;
    }
    let at = item / parts * window.width + part * $CHANNELS;
#if TEXTURE
    let texel = vec2u(row % $PITCH, row / $PITCH);
    let count = min($CHANNELS, window.width - part * $CHANNELS);
#if WRITES
    var colour = vec4f(0.0, 0.0, 0.0, 1.0);
#for c in CHANNELS
    if $c < count { colour[$c] = values[at + $c]; }
#end
    textureStore(app, texel, part, vec4<$SAMPLE>($ROUNDED(colour)));
#else
    let colour = vec4f(textureLoad(app, texel, part, 0));
#for c in CHANNELS
    if $c < count { values[at + $c] = colour[$c]; }
#end
#end
#else
    let place = $FIRST + row * $PITCH + part;
#if HALVES
#if WRITES
    // The other half of the word may be another invocation's, or the app's own.
    let value = values[at];
    let infinity = 0x7c00u | (bitcast<u32>(value) >> 16u & 0x8000u);
    let bits = select(pack2x16float(vec2f(value, 0.0)), infinity, abs(value) >= 65520.0);
    atomicAnd(&app[place / 2u], 0xffff0000u >> (place % 2u * 16u));
    atomicOr(&app[place / 2u], bits << (place % 2u * 16u));
#else
    values[at] = unpack2x16float(app[place / 2u])[place % 2u];
#end
#else
#if WRITES
    app[place] = values[at];
#else
    values[at] = app[place];
#end
#end
#end
}
