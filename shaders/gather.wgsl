// Copies chosen rows of a data set into a batch. A large set lies in several buffers, and each
// dispatch copies the rows that its own buffer has.

struct Part {
    first_row: u32,
    rows: u32,
    row_len: u32,
}

struct Chosen {
    count: u32,
    // Unless this is 0, the rows are drawn from so many, and not listed.
    among: u32,
    key: u32,
    first_draw: u32,
    rows: array<u32>,
}

@group(0) @binding(0) var<uniform> part: Part;
@group(0) @binding(1) var<storage, read> chosen: Chosen;
@group(0) @binding(2) var<storage, read> table: array<f32>;
@group(0) @binding(3) var<storage, read_write> batch: array<f32>;

fn row_at(place: u32) -> u32 {
    if chosen.among == 0u {
        return chosen.rows[place];
    }
    return scramble(scramble(vec4u(chosen.first_draw + place)) ^ vec4u(chosen.key)).x % chosen.among;
}

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let i = id.y * groups.x * 256u + id.x;
    let place = i / part.row_len;
    if place < chosen.count {
        let row = row_at(place) - part.first_row;
        if row < part.rows {
            batch[i] = table[row * part.row_len + i % part.row_len];
        }
    }
}
