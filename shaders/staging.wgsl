$OPERANDS
// An invocation's shares of both operands.
struct Origins {
#for p in PARTS_A
    a$p: Origin_a,
#end
#for p in PARTS_B
    b$p: Origin_b,
#end
}

struct Fetched {
#for p in PARTS_A
    a$p: Fetched_a,
#end
#for p in PARTS_B
    b$p: Fetched_b,
#end
}

fn find_origins(lane: u32, g: u32, m: u32, n: u32, end: u32) -> Origins {
    return Origins(
#for p in PARTS_A
        origin_a(g, m, share_a(lane, $p), end),
#end
#for p in PARTS_B
        origin_b(g, n, share_b(lane, $p), end),
#end
    );
}

// Only the last stage can be partly filled. It is multiplied first, so that the loop has no test for the sum's end.
fn fetch_last(lane: u32, g: u32, m: u32, n: u32, end: u32) -> Fetched {
    let start = (max(end, 1u) - 1u) / $STAGE * $STAGE;
    return Fetched(
#for p in PARTS_A
        fetch_partly_a(g, m, share_a(lane, $p), start, end),
#end
#for p in PARTS_B
        fetch_partly_b(g, n, share_b(lane, $p), start, end),
#end
    );
}

// The whole stage at `k`. If there is none, it gives some other.
fn fetch(origins: Origins, k: u32, end: u32) -> Fetched {
    let start = min(k, (max(end / $STAGE, 1u) - 1u) * $STAGE);
    return Fetched(
#for p in PARTS_A
        fetch_a(origins.a$p, start),
#end
#for p in PARTS_B
        fetch_b(origins.b$p, start),
#end
    );
}

fn stage(lane: u32, fetched: Fetched) {
#for p in PARTS_A
    stage_a(lane, $p, fetched.a$p);
#end
#for p in PARTS_B
    stage_b(lane, $p, fetched.b$p);
#end
}
