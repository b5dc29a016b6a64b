// Takes 32 rows through $STAGES stages of up to 64 values a row: the layers of a forward pass, or
// the sweeps. An invocation forms four columns of four rows. Each stage's result stays in
// workgroup memory for the next, and goes to a buffer only if something else needs it.

// A 4 × 4 block of a weight, and its place as (column, k) in blocks.
struct Block {
    at: vec2u,
    values: mat4x4f,
}

var<private> stage: u32;
// For each k, the 32 rows; and for 32 steps of k, the weight's 64 columns.
var<workgroup> held: array<vec4f, 64u * 8u>;
var<workgroup> weights: array<vec4f, 32u * 16u>;

// Where a quad lies within the line of step k. It spreads the writes over the memory's banks.
fn swizzle(quad: u32, k: u32) -> u32 {
    return quad ^ ((k / 4u) % 8u);
}

fn hold(lane: u32, block: mat4x4f) {
    let k = lane % 16u * 4u;
#for c in 4
    held[(k + $c) * 8u + swizzle(lane / 16u, k)] = block[$c];
#end
}

fn depth_of(kind: u32) -> u32 {
    switch kind {
#for s in KINDS
        case $s: { return DEPTH_$s; }
#end
        default: { return 0u; }
    }
}

fn fetch(kind: u32, lane: u32, k: u32) -> Block {
    switch kind {
#for s in KINDS
        case $s: { return fetch_$s(lane, k); }
#end
        default: { return Block(); }
    }
}

fn store(kind: u32, row: u32, n: u32, sums: vec4f) -> vec4f {
    switch kind {
#for s in KINDS
        case $s: { return store_$s(row, n, sums); }
#end
        default: { return sums; }
    }
}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let first = begin(group) * 32u;
    if first >= rows {
        return;
    }
    let m = first + lane / 16u * 4u;
    let n = lane % 16u * 4u;
#if LOADS_INPUT
    hold(lane, load_input(m, n, DEPTH_0));
#end
    for (var number = 0u; number < $STAGES; number++) {
        stage = number;
        let kind = offsets[number * 2u + 1u].w;
        let depth = depth_of(kind);
        var sums = mat4x4f();
        for (var k = 0u; k < depth; k += 32u) {
            let block = fetch(kind, lane, k);
            let line = block.at.y * 4u;
#for c in 4
            weights[(line + $c) * 16u + swizzle(block.at.x, line)] = block.values[$c];
#end
            workgroupBarrier();
            for (var c = 0u; c < min(32u, depth - k); c++) {
                let a = held[(k + c) * 8u + swizzle(lane / 16u, c)];
                let b = weights[c * 16u + swizzle(lane % 16u, c)];
#for r in 4
                sums[$r] = fma(vec4f(a[$r]), b, sums[$r]);
#end
            }
            workgroupBarrier();
        }
        // Each turn finishes the first row and moves it to the end, so the stores are compiled only once.
        for (var row = m; row < m + 4u; row++) {
            var done = vec4f();
            if row < rows {
                done = store(kind, row, n, sums[0]);
            }
            sums = mat4x4f(sums[1], sums[2], sums[3], done);
        }
        hold(lane, transpose(sums));
        // A later stage may read from a buffer what another invocation has just stored.
        storageBarrier();
    }
}
