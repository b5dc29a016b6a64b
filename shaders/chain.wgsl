// Takes $ROWS rows through $STAGES stages of up to $WIDTH values a row: the layers of a forward pass, the
// sweeps, and the weights' gradients. An invocation forms four columns of four rows. Each stage's result
// stays in workgroup memory for the next, and goes to a buffer only if something else needs it.

// A 4 × 4 block of a stage's other operand, and its place as (column, k) in blocks.
struct Block {
    at: vec2u,
    values: mat4x4f,
}

const ROW_QUADS = $ROWS / 4u;
const QUADS = $WIDTH / 4u;

// The present stage's offsets. FXC takes minutes if each access reads them from the table.
var<private> bases0: vec4u;
var<private> bases1: vec4u;
// The workgroup's number, and the first of its present rows.
var<private> workgroup_number: u32;
var<private> first: u32;
// For each column, the rows; and for $ROWS steps of k, the other operand's columns.
var<workgroup> held: array<vec4f, $WIDTH * ROW_QUADS>;
var<workgroup> other: array<vec4f, $ROWS * QUADS>;

// The first quad of a 4 × 4 block, whose others lie on the next three lines of `quads` each. Each four steps of k have
// their blocks in another order, which spreads the writes over the memory's banks.
fn place(steps: u32, block: u32, quads: u32) -> u32 {
    return steps * 4u * quads + (block ^ (steps % ROW_QUADS));
}

// Blocks, with a column for each step.
fn held_block(steps: u32, block: u32) -> mat4x4f {
    let at = place(steps, block, ROW_QUADS);
    return mat4x4f(held[at], held[at + ROW_QUADS], held[at + 2u * ROW_QUADS], held[at + 3u * ROW_QUADS]);
}

fn other_block(steps: u32, block: u32) -> mat4x4f {
    let at = place(steps, block, QUADS);
    return mat4x4f(other[at], other[at + QUADS], other[at + 2u * QUADS], other[at + 3u * QUADS]);
}

fn hold(lane: u32, block: mat4x4f) {
#for c in 4
    held[place(lane % QUADS, lane / QUADS, ROW_QUADS) + $c * ROW_QUADS] = block[$c];
#end
}

// The terms of each result, and for a weight's gradient the columns that it takes from `held`.
fn shape_of(kind: u32) -> vec2u {
    switch kind {
#for s in KINDS
        case $s: { return k$s_SHAPE; }
#end
        default: { return vec2u(); }
    }
}

fn fetch(kind: u32, lane: u32, k: u32) -> Block {
    switch kind {
#for s in KINDS
        case $s: { return k$s_fetch_block(lane, k); }
#end
        default: { return Block(); }
    }
}

fn store(kind: u32, row: u32, n: u32, sums: vec4f) -> vec4f {
    switch kind {
#for s in KINDS
        case $s: { return k$s_store_quad(row, n, sums); }
#end
        default: { return sums; }
    }
}

#if GATHERS
// A bias's gradient: one column from `held`, summed over the rows.
fn sum_column(kind: u32, column: u32) {
    var parts = vec4f();
    for (var block = 0u; block < ROW_QUADS; block++) {
        parts += held[place(column / 4u, block, ROW_QUADS) + column % 4u * ROW_QUADS];
    }
    let total = (parts.x + parts.y) + (parts.z + parts.w);
    switch kind {
#for s in KINDS
        case $s: { k$s_add_total(column, total); }
#end
        default: {}
    }
}

#end
$BLOCKS
fn enter_stage(number: u32) {
    bases0 = offsets[number * 2u];
    bases1 = offsets[number * 2u + 1u];
}

fn run_stage(lane: u32, kind: u32) {
    let shape = shape_of(kind);
    var sums = mat4x4f();
    for (var k = 0u; k < shape.x; k += $ROWS) {
        let block = fetch(kind, lane, k);
        // The last stage or step may still be reading.
        workgroupBarrier();
#for c in 4
        other[place(block.at.y, block.at.x, QUADS) + $c * QUADS] = block.values[$c];
#end
        // Steps go four at a time, and a zero in `other` would not undo an infinity in a surplus one.
        if shape.x * ROW_QUADS + lane < ceil_div(shape.x, 4u) * 4u * ROW_QUADS {
            held[shape.x * ROW_QUADS + lane] = vec4f();
        }
        workgroupBarrier();
        let count = select(ceil_div(min($ROWS, shape.x - k), 4u), 0u, shape.y > 0u);
        for (var steps = 0u; steps < count; steps++) {
            sums = multiply_add(held_block(k / 4u + steps, lane / QUADS), other_block(steps, lane % QUADS), sums);
        }
    }
#if GATHERS
    if lane < shape.y {
        sum_column(kind, lane);
    }
#end
    for (var part = 0u; part < max(shape.y, 1u); part += $ROWS) {
        var m = first + lane / QUADS * 4u;
        var end = rows;
#if GATHERS
        // A weight's gradient: four columns from `held` times the other operand, summed over the rows.
        if shape.y > 0u {
            m = part + lane / QUADS * 4u;
            end = shape.y;
            sums = mat4x4f();
            for (var quad = 0u; quad < ROW_QUADS; quad++) {
                sums = multiply_add(transpose(held_block(m / 4u, quad)), other_block(quad, lane % QUADS), sums);
            }
        }
#end
        // Each turn finishes the first row and moves it to the end, so the stores are compiled only once.
        for (var row = m; row < m + 4u; row++) {
            var done = vec4f();
            if row < end {
                done = store(kind, row, lane % QUADS * 4u, sums[0]);
            }
            sums = mat4x4f(sums[1], sums[2], sums[3], done);
        }
    }
    if shape.y == 0u {
        workgroupBarrier();
        hold(lane, transpose(sums));
        // A later stage may read from a buffer what another invocation has just stored.
        storageBarrier();
    }
}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    // These decide on barriers, and so cannot be the private variables.
    let own = begin(group);
    let rows = uniform_rows();
    workgroup_number = own;
#if GATHERS
    // A workgroup takes many blocks of rows, and adds to partial gradients of its own. With none, it clears those.
    let end = max(rows, $WORKGROUPS * $ROWS);
    for (var start = own * $ROWS; start < end; start += $WORKGROUPS * $ROWS) {
        workgroupBarrier();
        storageBarrier();
#else
    let start = own * $ROWS;
    if start < rows {
#end
        first = start;
        enter_stage(0u);
#if LOADS_INPUT
        hold(lane, k0_load_input(first + lane / QUADS * 4u, lane % QUADS * 4u, k0_SHAPE.x));
#end
        // The table ends with the count of stages. With a constant, FXC works through every turn while it compiles.
        for (var number = 0u; number < offset($STAGES * 8u); number++) {
            enter_stage(number);
            run_stage(lane, offset(number * 8u + 7u));
        }
    }
}
