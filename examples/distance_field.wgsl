// The app's side of distance_field.rs: where to look, and how wrong the network is there.

@group(0) @binding(0) var<storage, read_write> random_states: array<u32>;
// Not vec3f, which would pad each row to four numbers.
@group(0) @binding(1) var<storage, read_write> points: array<array<f32, 3>>;
// The network's distances, and then ∂loss/∂distance in their place.
@group(0) @binding(2) var<storage, read_write> outputs: array<f32>;
// Each point's loss and absolute error.
@group(0) @binding(3) var<storage, read_write> errors: array<vec2f>;

// The signed distance to a ring around a cube, in the middle of the unit cube.
fn shape(point: vec3f) -> f32 {
    let p = point - 0.5;
    let ring = length(vec2f(length(p.xz) - 0.35, p.y)) - 0.07;
    let beyond = abs(p) - 0.14;
    let cube = length(max(beyond, vec3f(0))) + min(max(beyond.x, max(beyond.y, beyond.z)), 0);
    return min(ring, cube);
}

fn gradient(p: vec3f) -> vec3f {
    let h = vec2f(0.001, 0);
    return (vec3f(shape(p + h.xyy), shape(p + h.yxy), shape(p + h.yyx)) - shape(p)) / h.x;
}

// From 0 to 1, by a PCG generator for each row.
fn random(row: u32) -> f32 {
    let state = random_states[row] * 747796405u + 2 * row + 1;
    random_states[row] = state;
    let word = ((state >> ((state >> 28) + 4)) ^ state) * 277803737u;
    return f32(((word >> 22) ^ word) >> 8) / 16777216;
}

// Half of the points lie anywhere, and half near the surface, where the field matters most.
@compute @workgroup_size(64)
fn choose_points(@builtin(global_invocation_id) id: vec3u) {
    var p = vec3f(random(id.x), random(id.x), random(id.x));
    if id.x % 2 == 1 {
        p = saturate(p - gradient(p) * (shape(p) + 0.04 * (random(id.x) - 0.5)));
    }
    points[id.x] = array(p.x, p.y, p.z);
}

// The loss is the mean of |error| / (|distance| + 0.01), which is strictest at the surface.
@compute @workgroup_size(64)
fn differentiate_loss(@builtin(global_invocation_id) id: vec3u) {
    let truth = shape(vec3f(points[id.x][0], points[id.x][1], points[id.x][2]));
    let error = outputs[id.x] - truth;
    let weight = 1 / (abs(truth) + 0.01);
    errors[id.x] = vec2f(weight * abs(error), abs(error));
    outputs[id.x] = weight * sign(error) / f32(arrayLength(&outputs));
}
