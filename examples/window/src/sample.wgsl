// Chooses a step's pixels, and writes the network's inputs and targets.

override width: u32;
override height: u32;

@group(0) @binding(0) var<storage, read> picture: array<u32>;
// Kept on the device, so that each of a frame's steps gets other pixels.
@group(0) @binding(1) var<storage, read_write> random_states: array<u32>;
@group(0) @binding(2) var<storage, read_write> places: array<vec2f>;
// Not vec3f, which would pad each row to four numbers.
@group(0) @binding(3) var<storage, read_write> colours: array<array<f32, 3>>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    // A PCG generator for each row.
    let state = random_states[id.x] * 747796405u + 2 * id.x + 1;
    random_states[id.x] = state;
    let word = ((state >> ((state >> 28) + 4)) ^ state) * 277803737u;
    let pixel = ((word >> 22) ^ word) % (width * height);

    places[id.x] = (vec2f(vec2u(pixel % width, pixel / width)) + 0.5) / vec2f(vec2u(width, height));
    let colour = unpack4x8unorm(picture[pixel]);
    colours[id.x] = array(colour.r, colour.g, colour.b);
}
