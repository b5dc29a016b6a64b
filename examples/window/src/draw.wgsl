// Fills the viewport with the network's colours. `net_forward` comes from `Model::to_wgsl`.

struct Corner {
    @builtin(position) position: vec4f,
    @location(0) uv: vec2f,
}

// One triangle that covers the viewport.
@vertex
fn corner(@builtin(vertex_index) index: u32) -> Corner {
    let uv = 2 * vec2f(vec2u(index % 2, index / 2));
    return Corner(vec4f(2 * uv.x - 1, 1 - 2 * uv.y, 0, 1), uv);
}

// The network learns sRGB values as they are stored, which is what egui's target takes.
@fragment
fn colour(at: Corner) -> @location(0) vec4f {
    return vec4f(net_forward(at.uv), 1);
}
