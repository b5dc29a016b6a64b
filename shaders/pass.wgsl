fn term$P(i: u32, k: u32) -> $ELEMENT_TYPE {
    $ELEMENT
}

fn join$P(a: $ELEMENT_TYPE, b: $ELEMENT_TYPE) -> $ELEMENT_TYPE {
    return $JOINED;
}

var<private> folded$P: $RESULT_TYPE;

// All $LANES invocations of a result end with the same value. They lie `PITCH` apart.
fn fold$P(i: u32, start: u32, end: u32, lane: u32, subgroup_size: u32) {
    var sum = $ELEMENT_TYPE($IDENTITY);
    for (var k = start; k < end; k += $LANES * $STEP) {
        sum = join$P(sum, term$P(i, k));
    }
#if SHARED
    for (var apart = $LANES / 2u * PITCH; apart >= PITCH; apart /= 2u) {
#if SUBGROUPS
        // Within a subgroup the same pairs are joined, with no barrier and no memory.
        if apart < subgroup_size {
            sum = join$P(sum, subgroupShuffleXor(sum, apart));
            continue;
        }
#end
        common_quads[lane] = vec4f(sum);
        workgroupBarrier();
        sum = join$P(sum, common_quads[lane ^ apart]$PART_OF_QUAD);
        workgroupBarrier();
    }
#end
#if FOUR_PARTS
    let pairs = join$P(sum, sum.zwxy);
    folded$P = join$P(pairs, pairs.yxwz).x;
#else
    folded$P = sum;
#end
}

