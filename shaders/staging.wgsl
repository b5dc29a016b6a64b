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

fn find_origins(lane: u32, g: u32, m: u32, n: u32) -> Origins {
    return Origins(
#for p in PARTS_A
        origin_a(g, m, share_a(lane, $p)),
#end
#for p in PARTS_B
        origin_b(g, n, share_b(lane, $p)),
#end
    );
}

fn fetch(lane: u32, origins: Origins, k: u32, end: u32) -> Fetched {
    return Fetched(
#for p in PARTS_A
        fetch_a(origins.a$p, k, share_a(lane, 0u), end),
#end
#for p in PARTS_B
        fetch_b(origins.b$p, k, share_b(lane, 0u), end),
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
