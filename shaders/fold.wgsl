// Folds formulas over some axes, one after another, and evaluates further formulas on the results. The order
// of a fold is fixed, so the same input gives the same bits.
//
// A workgroup forms $SLOTS results, $LANES invocations each. A long fold is cut into chunks, whose results
// another kernel folds.

#if ALONG_FOLD
const PITCH = 1u;
#else
const PITCH = $SLOTS;
#end

$PASSES
fn finish(split: u32, i: u32, folded: $RESULT_TYPE) {
    $FINISH
}

#if SPREADS
// What a norm or a softmax gives for each element of its line.
fn spread(i: u32) {
    $SPREAD
}

#end
fn work(number: u32, lane: u32, subgroup_size: u32) {
    // Neighbouring invocations read neighbouring addresses.
#if ALONG_FOLD
    let slot = lane / $LANES;
    let part = lane % $LANES;
#else
    let slot = lane % $SLOTS;
    let part = lane / $SLOTS;
#end
    let task = number * $SLOTS + slot;
    let results = $RESULTS / $RESULT_WIDTH;
    let split = task / results;
    let i = task % results * $RESULT_WIDTH;
    let active_task = task < results * $SPLITS;
    let start = split * $CHUNK + part * $STEP;
    let end = select(0u, min($DEPTH, (split + 1u) * $CHUNK), active_task);
#for p in PASS_COUNT
    fold$p(i, start, end, lane, subgroup_size);
#end
#if SPREADS
    for (var k = start; k < end; k += $LANES * $STEP) {
        spread(i * $DEPTH + k);
    }
#end
    if active_task && part == 0u {
        finish(split, i, folded0);
    }
}
