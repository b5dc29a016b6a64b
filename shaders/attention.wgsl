// Attention with its scores on the chip. A workgroup has 64 *own* lines, which are queries or keys, and goes through
// the *others* 64 at a time, as far as the mask leaves them open. For each such tile it forms the pairings, makes
// coefficients of them, and adds the others' lines with those to its sums.
//
// An invocation has a 4 × 4 block of the tile, with a column for each own line. It also has such a block of the
// sums for each 64 features. A head of more than 128 features is shared among workgroups.

$PARTS
$BLOCKS
#for p in PAIRINGS
fn pairing$p(lane: u32, g: u32, own: u32, other: u32) -> mat4x4f {
    var sums = mat4x4f();
    var a = fetch_tile_own$p(lane, g, own, 0u, $FEATURES);
    var b = fetch_tile_other$p(lane, g, other, 0u, $FEATURES);
    for (var k = 0u; k < $FEATURES; k += 32u) {
        workgroupBarrier();
        stage_tile_own$p(lane, a);
        stage_tile_other$p(lane, b);
        workgroupBarrier();
        a = fetch_tile_own$p(lane, g, own, k + 32u, $FEATURES);
        b = fetch_tile_other$p(lane, g, other, k + 32u, $FEATURES);
        for (var steps = 0u; steps < min(ceil_div($FEATURES - k, 4u), 8u); steps++) {
            let owns = block_own$p(place_own$p(steps, lane / 16u));
            sums = multiply_add(owns, block_other$p(place_other$p(steps, lane % 16u)), sums);
        }
    }
    return sums;
}

#end
// Half a tile of coefficients lies in workgroup memory at a time, in an order that spreads it over the banks.
fn place(steps: u32, block: u32) -> u32 {
    return steps * 64u + (block ^ steps);
}

fn share_coefficients(lane: u32, half_tile: u32, block: mat4x4f) {
    if ((lane >> 3u) & 1u) == half_tile {
#for r in 4
        common_quads[place(lane & 7u, lane / 16u) + $r * 16u] = block[$r];
#end
    }
}

fn shared_coefficients(steps: u32, lane: u32) -> mat4x4f {
    let at = place(steps, lane / 16u);
    return transpose(mat4x4f(common_quads[at], common_quads[at + 16u], common_quads[at + 32u], common_quads[at + 48u]));
}

#if FORWARD
// Puts a value for each of an invocation's four own lines where the 16 invocations that have those can read it.
fn share_by_line(lane: u32, values: vec4f) {
    workgroupBarrier();
    common_quads[lane] = values;
    workgroupBarrier();
}

#end
fn work(number: u32, lane: u32, subgroup_size: u32) {
    let tile = number % ceil_div($OWNS, 64u);
    let first_feature = number / ceil_div($OWNS, 64u) % $SHARES * 128u;
    let g = number / ceil_div($OWNS, 64u) / $SHARES;
    let own = tile * 64u + lane / 16u * 4u;
#for r in RESULTS
#for c in CHUNKS
    var sums$r_$c = mat4x4f();
#end
#end
#if FORWARD
    // The softmax goes along: the masses and the sums are in units of exp(the largest score so far).
    var peaks = vec4f($LOWEST);
    var masses = vec4f();
#end
    let start = max(tile + $BAND_START, $BAND_SHIFT) - $BAND_SHIFT;
    let end = min((max(tile + $BAND_END, $BAND_SHIFT) - $BAND_SHIFT) * 64u, $OTHERS);
    for (var first = start * 64u; first < end; first += 64u) {
        let other = first + lane % 16u * 4u;
        let x = pairing0(lane, g, tile * 64u, first);
#if TWO_PAIRINGS
        let y = pairing1(lane, g, tile * 64u, first);
#else
        let y = x;
#end
        var fetched0 = fetch_tile_summed0(lane, g, first_feature, first, $OTHERS);
#for r in RESULTS
        var weights$r = coefficients_$r(g, own, other, x, y, 0.0);
#end
#if FORWARD
        let scores = coefficients_scores(g, own, other, x, y, $MINUS_INFINITY);
        let turned = transpose(scores);
        share_by_line(lane, max(max(turned[0], turned[1]), max(turned[2], turned[3])));
        var raised = peaks;
        for (var neighbour = 0u; neighbour < 16u; neighbour++) {
            // A NaN that this drops is in its weight anyway.
            raised = max(raised, common_quads[lane / 16u * 16u + neighbour]);
        }
        let shrink = exp(difference(peaks, raised));
        peaks = raised;
        let powers = mat4x4f(
#for e in 4
            exp(difference(scores[$e], vec4f(peaks[$e]))),
#end
        );
        masses = masses * shrink + vec4f(1.0) * powers;
#for e in 4
        weights0[$e] *= powers[$e];
#for c in CHUNKS
        sums0_$c[$e] *= shrink[$e];
#end
#end
#end
#if TWO_RESULTS
        var fetched1 = fetch_tile_summed1(lane, g, first_feature, first, $OTHERS);
#end
        for (var k = first; k < min(first + 64u, $OTHERS); k += 32u) {
#for r in RESULTS
#for c in CHUNKS
            workgroupBarrier();
            if $c == 0 {
                share_coefficients(lane, (k - first) / 32u, weights$r);
            }
            stage_tile_summed$r(lane, fetched$r);
            workgroupBarrier();
            fetched$r = fetch_tile_summed$r(
                lane, g, first_feature + ($c + 1u) % $CHUNKS * 64u, k + ($c + 1u) / $CHUNKS * 32u, $OTHERS);
            for (var steps = 0u; steps < 8u; steps++) {
                let lines = block_summed$r(place_summed$r(steps, lane % 16u));
                sums$r_$c = multiply_add(shared_coefficients(steps, lane), lines, sums$r_$c);
            }
#end
#end
        }
    }
#if FORWARD
    share_by_line(lane, masses);
    var mass = vec4f();
    for (var neighbour = 0u; neighbour < 16u; neighbour++) {
        mass += common_quads[lane / 16u * 16u + neighbour];
    }
    // A query that may attend to nothing gets no weights.
    let inverse = 1.0 / select(mass, vec4f(1.0), mass == vec4f());
#for e in 4
#for c in CHUNKS
    sums0_$c[$e] *= inverse[$e];
#end
#end
    store_scores(g, own, first_feature + lane % 16u * 4u, transpose(mat4x4f(peaks, inverse, vec4f(), vec4f())));
#end
#for r in RESULTS
#for c in CHUNKS
    store_$r(g, own, first_feature + $c * 64u + lane % 16u * 4u, sums$r_$c);
#end
#end
}
