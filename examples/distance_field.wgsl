// The app's side of distance_field.rs. It follows the exported `net_forward` and `net_normal`, whose weights are binding 0.

@group(0) @binding(1) var<storage, read_write> random_states: array<u32>;
// Not vec3f, which would pad each row to four numbers.
@group(0) @binding(2) var<storage, read_write> points: array<array<f32, 3>>;
// Each point's distance, and 1 where that is known.
@group(0) @binding(3) var<storage, read_write> distances: array<f32>;
@group(0) @binding(4) var<storage, read_write> known: array<f32>;
@group(0) @binding(5) var<storage, read_write> normals: array<array<f32, 3>>;
// How far each pixel's ray has come, and its colour.
@group(0) @binding(6) var<storage, read_write> depths: array<f32>;
@group(0) @binding(7) var<storage, read_write> colours: array<array<f32, 3>>;

// From −1 to 1, by a PCG generator for each row.
fn random(row: u32) -> f32 {
    let state = random_states[row] * 747796405u + 2 * row + 1;
    random_states[row] = state;
    let word = ((state >> ((state >> 28) + 4)) ^ state) * 277803737u;
    return f32(((word >> 22) ^ word) >> 8) / 8388608 - 1;
}

fn anywhere(row: u32) -> vec3f {
    return vec3f(random(row), random(row), random(row));
}

// The middle of a tube that is tied into a trefoil.
fn knot(angle: f32) -> vec3f {
    let radius = 0.48 + 0.2 * cos(3 * angle);
    return vec3f(radius * cos(2 * angle), radius * sin(2 * angle), 0.24 * sin(3 * angle));
}

// Stands for a scanner, which gives points of the tube's surface and the side that they face. Half of the rows lie on
// it or just off it. The others lie anywhere: their distance is unknown, and the eikonal loss alone shapes the field there.
@compute @workgroup_size(64)
fn scan(@builtin(global_invocation_id) id: vec3u) {
    var p = anywhere(id.x);
    distances[id.x] = array(0.0, 0.0, 0.03, -0.03)[id.x / 2 % 4];
    known[id.x] = f32(id.x % 2);
    if id.x % 2 == 1 {
        let angle = 3.1415927 * random(id.x);
        let outwards = normalize(cross(knot(angle + 0.01) - knot(angle - 0.01), p));
        p = knot(angle) + (0.12 + distances[id.x]) * outwards;
    }
    points[id.x] = array(p.x, p.y, p.z);
}

// Fresh points, and the exported function's normals there.
@compute @workgroup_size(64)
fn probe(@builtin(global_invocation_id) id: vec3u) {
    let p = anywhere(id.x);
    let normal = net_normal(p);
    points[id.x] = array(p.x, p.y, p.z);
    normals[id.x] = array(normal.x, normal.y, normal.z);
}

// The rays are parallel, and cross the cube from −1 to 1 obliquely.
const AHEAD = vec3f(0, 0.5, -0.8660254);
const UP = vec3f(0, 0.8660254, 0.5);
const FAR = 1.6;

fn place(pixel: u32) -> vec3f {
    let screen = 0.9 * ((vec2f(vec2u(pixel % SIDE, pixel / SIDE)) + 0.5) * 2 / f32(SIDE) - 1);
    return vec3f(screen.x, 0, 0) - screen.y * UP + (abs(depths[pixel]) - FAR / 2) * AHEAD;
}

// One step of sphere tracing: no surface is nearer than the field says. A ray that has arrived gets a negative depth.
@compute @workgroup_size(64)
fn march(@builtin(global_invocation_id) id: vec3u) {
    if depths[id.x] >= 0 && depths[id.x] < FAR {
        let distance = net_forward(clamp(place(id.x), vec3f(-1), vec3f(1)));
        depths[id.x] = (depths[id.x] + distance) * select(1.0, -1.0, distance < 0.001);
    }
}

@compute @workgroup_size(64)
fn shade(@builtin(global_invocation_id) id: vec3u) {
    var colour = vec3f(0.96);
    if depths[id.x] < FAR {
        let normal = normalize(net_normal(place(id.x)));
        let light = normalize(UP - AHEAD - vec3f(0.6, 0, 0));
        let gloss = pow(max(dot(normal, normalize(light - AHEAD)), 0), 40);
        colour = (0.55 + 0.4 * normal) * (0.35 + 0.65 * max(dot(normal, light), 0)) + 0.4 * gloss;
    }
    colours[id.x] = array(colour.x, colour.y, colour.z);
}
