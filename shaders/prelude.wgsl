#if HALVES
enable f16;

#end
// What every module starts with: the run-time sizes, and the buffers that it reads and writes.

struct Run {
    rows: u32,
    // The rows of the whole batch, which a mean divides by. `rows` can be a piece of it.
    batch_rows: u32,
    capacity: u32,
    batch_capacity: u32,
    // A long dispatch runs in parts.
    first_workgroup: u32,
    zero: u32,
}

@group(0) @binding(0) var<uniform> run: Run;
// Where each tensor starts within its binding. So one kernel serves all layers of its shape. One that is not
// specialised finds its sizes here too.
@group(0) @binding(1) var<uniform> offsets: array<vec4u, $OFFSET_QUADS>;

var<private> rows: u32;

$BINDINGS

// The count may come from the app's own shader, so it is not trusted. WGSL takes a private variable to differ between
// invocations, so whatever decides on a barrier calls this.
fn uniform_rows() -> u32 {
    return min(run.rows, run.capacity);
}

// Returns the workgroup's number. More of them than one axis allows continue on the second.
fn begin(group: vec3u) -> u32 {
    rows = uniform_rows();
#if MATH
    hidden_zero = run.zero;
#end
    return run.first_workgroup + group.y * $GRID_WIDTH + group.x;
}

fn offset(word: u32) -> u32 {
    return offsets[word / 4u][word % 4u];
}

fn batch_rows() -> f32 {
    return f32(min(run.batch_rows, run.batch_capacity));
}

fn ceil_div(a: u32, b: u32) -> u32 {
    return (a + b - 1u) / b;
}
