$OPERAND
// An invocation's share of 64 lines from `own` on, for 32 steps from `k` on.
fn fetch_tile_$X(lane: u32, g: u32, own: u32, k: u32, end: u32) -> array<Fetched_$X, 2> {
    return array(
#for p in 2
        fetch_partly_$X(g, own, share_$X(lane, $p), k, end),
#end
    );
}

fn stage_tile_$X(lane: u32, fetched: array<Fetched_$X, 2>) {
#for p in 2
    stage_$X(lane, $p, fetched[$p]);
#end
}

