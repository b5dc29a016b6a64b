// Evaluates formulas at each element, $WIDTH at a time.

fn finish(i: u32) {
    $FINISH
}

@compute @workgroup_size($THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let first = begin(group) * $THREADS * $REPEATS + lane;
    for (var repeat = 0u; repeat < $REPEATS; repeat++) {
        let i = (first + repeat * $THREADS) * $WIDTH;
        if i >= $RESULTS {
            return;
        }
        finish(i);
    }
}
