// Evaluates formulas at each element, $WIDTH at a time.

fn finish(i: u32) {
    $FINISH
}

fn work(number: u32, lane: u32, subgroup_size: u32) {
    let first = number * $THREADS * $REPEATS + lane;
    for (var repeat = 0u; repeat < $REPEATS; repeat++) {
        let i = (first + repeat * $THREADS) * $WIDTH;
        if i >= $RESULTS {
            return;
        }
        finish(i);
    }
}
