// From a count of rows that only the device knows: a piece's share of them, and each dispatch's workgroups.

struct Piece {
    valid: u32,
    first: u32,
    rows: u32,
    batch_rows: u32,
}

struct Counts {
    rows: u32,
    batch_rows: u32,
    workgroups: array<array<u32, 3>>,
}

@group(0) @binding(0) var<uniform> piece: Piece;
// Where each dispatch's terms start in this array, and where the last ones end. Then the terms: factor, len and share.
@group(0) @binding(1) var<storage, read> terms: array<u32>;
@group(0) @binding(2) var<storage, read_write> counts: Counts;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    let valid = min(piece.valid, piece.batch_rows);
    let rows = min(valid - min(valid, piece.first), piece.rows);
    if id.x == 0u {
        counts.rows = rows;
        counts.batch_rows = valid;
    }
    if id.x + 1u >= terms[0] {
        return;
    }
    var groups = 0u;
    for (var at = terms[id.x]; at < terms[id.x + 1u]; at += 3u) {
        let share = terms[at + 2u];
        groups += terms[at] * select((rows * terms[at + 1u] + share - 1u) / max(share, 1u), 1u, share == 0u);
    }
    counts.workgroups[id.x] = array(min(groups, GRID_WIDTH), (groups + GRID_WIDTH - 1u) / GRID_WIDTH, 1u);
}
