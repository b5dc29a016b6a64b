// Copies of the operands, which this adapter loads much faster than buffers.
@group(0) @binding($BINDING) var mirror: texture_storage_2d<rgba32uint, read>;

// The quad that holds an element.
fn mirrored(i: u32) -> vec4f {
    return bitcast<vec4f>(textureLoad(mirror, vec2u(i % $WIDTH / 4u, i / $WIDTH)));
}
