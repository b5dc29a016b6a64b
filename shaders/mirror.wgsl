// Copies of the operands, which this adapter loads much faster than buffers.
@group(0) @binding($BINDING) var mirror: texture_storage_2d<rgba32uint, read>;

// The quad that holds a word.
fn mirrored_words(i: u32) -> vec4u {
    return textureLoad(mirror, vec2u(i % $WIDTH / 4u, i / $WIDTH));
}
