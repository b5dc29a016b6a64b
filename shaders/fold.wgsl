// Folds a formula over some axes, then evaluates further formulas on the result. The order of
// the fold is fixed, so the same input gives the same bits.
//
// A workgroup forms $SLOTS results, $LANES invocations each. A long fold is cut into $SPLITS
// chunks, whose results another dispatch folds.

fn element(i: u32, k: u32) -> $ELEMENT_TYPE {
    $ELEMENT
}

fn finish(split: u32, i: u32, folded: $RESULT_TYPE) {
    $FINISH
}

fn join(a: $ELEMENT_TYPE, b: $ELEMENT_TYPE) -> $ELEMENT_TYPE {
    return $JOINED;
}

#if SHARED
var<workgroup> partial: array<$ELEMENT_TYPE, $THREADS>;
#end

@compute @workgroup_size($THREADS)
#if SUBGROUPS
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) subgroup_size: u32,
    @builtin(subgroup_invocation_id) member: u32,
) {
    let lane = subgroup * subgroup_size + member;
#else
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
#end
    // Neighbouring invocations read neighbouring addresses.
#if ALONG_FOLD
    let slot = lane / $LANES;
    let part = lane % $LANES;
    let pitch = 1u;
#else
    let slot = lane % $SLOTS;
    let part = lane / $SLOTS;
    let pitch = $SLOTS;
#end
    let task = begin(group) * $SLOTS + slot;
    let results = $RESULTS / $RESULT_WIDTH;
    let split = task / max(results, 1u);
    let i = task % max(results, 1u) * $RESULT_WIDTH;
    let active_task = task < results * $SPLITS;

    var sum = $ELEMENT_TYPE($IDENTITY);
    let end = select(0u, min($DEPTH, (split + 1u) * $CHUNK), active_task);
    for (var k = split * $CHUNK + part * $STEP; k < end; k += $LANES * $STEP) {
        sum = join(sum, element(i, k));
    }
#if SHARED
    for (var half_way = $LANES / 2u; half_way > 0u; half_way /= 2u) {
#if SUBGROUPS
        // Within a subgroup the same pairs are joined, with no barrier and no memory.
        if half_way * pitch < subgroup_size {
            sum = join(sum, subgroupShuffleXor(sum, half_way * pitch));
            continue;
        }
#end
        partial[lane] = sum;
        workgroupBarrier();
        if part < half_way {
            sum = join(sum, partial[lane + half_way * pitch]);
        }
        workgroupBarrier();
    }
#end
    if active_task && part == 0u {
#if FOUR_PARTS
        let pairs = join(sum, sum.zwxy);
        finish(split, i, join(pairs, pairs.yxwz).x);
#else
        finish(split, i, sum);
#end
    }
}
