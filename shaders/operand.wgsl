// Operand $X of a product on a GPU. A workgroup fetches each of its values once, and shares it in workgroup memory:
// $STAGE steps of k at a time, as blocks of 4 × 4. A block's four quads run the way that the data does, and lie on four
// lines of $BLOCKS quads each.
//
// Each invocation fetches $PARTS quads of one k. Fetching has no branch and leaves the values untouched, so nothing
// waits for them until they are staged.
struct Fetched_$X {
    values: $QUAD_TYPE,
    inside: vec4<bool>,
}

// What stays the same from stage to stage: the quad's step within a stage, and parts of its address and of its tests
// for padding.
struct Origin_$X {
    step: u32,
    words: array<u32, $ORIGIN_WORDS>,
}

// `share` is the invocation's, of a tile that starts at `first`. It is held within a stage's first `steps`.
fn origin_$X(g: u32, first: u32, share: vec2u, steps: u32) -> Origin_$X {
    let last = (max(steps, 1u) - 1u) & ~select(0u, 3u, $ALONG_K);
    let step = select(share.y, min(share.y, last), $RAGGED_K);
    $ORIGIN
    return Origin_$X(step, words);
}

// From the stage at `start`, which must have the origin's steps.
fn fetch_$X(origin: Origin_$X, start: u32) -> Fetched_$X {
    $FETCH
    return Fetched_$X(values, inside);
}

// From any stage of a sum, with zeros for its steps from `end` on. Past the last stage it gives values of no meaning.
fn fetch_partly_$X(g: u32, first: u32, share: vec2u, start: u32, end: u32) -> Fetched_$X {
    let held = min(start, (max(end, 1u) - 1u) / $STAGE * $STAGE);
    var fetched = fetch_$X(origin_$X(g, first, share, end - held), held);
#if RAGGED_K
    let steps = start + share.y + select(vec4u(), vec4u(0u, 1u, 2u, 3u), $RAGGED_QUAD);
    fetched.inside &= steps < vec4u(end);
#end
    return fetched;
}

// What an invocation fetches: where the quad starts in the workgroup's tile, and at which step.
fn share_$X(lane: u32, part: u32) -> vec2u {
    let fetcher = lane % $FETCHERS;
#if ALONG_K
    let number = fetcher / ($STAGE / 4u) + part * ($BLOCKS * 4u / $PARTS);
    return vec2u(number % $BLOCKS * 4u + number / $BLOCKS, fetcher % ($STAGE / 4u) * 4u);
#else
    let lanes = $BLOCKS / $PARTS;
    return vec2u((fetcher % lanes + part * lanes) * 4u, fetcher / lanes);
#end
}

#if MATRICES
// For cooperative matrices, each step has a line of f16.
fn stage_$X(lane: u32, part: u32, fetched: Fetched_$X) {
    let share = share_$X(lane, part);
    let quad = vec4h(to_half(select(vec4f(), $WIDEN(fetched.values), fetched.inside)));
    let first = $HALVES_START + share.y * HALVES_PITCH + share.x;
#for c in 4
    common_halves[first + $c * select(1u, HALVES_PITCH, $ALONG_K)] = quad[$c];
#end
}
#else
// The first quad of a block.
fn place_$X(steps: u32, block: u32) -> u32 {
    return moved_$X($START, steps, block);
}

// The place that lies so much further on. `steps` and `block` must share no bit with those of `place`. Invocations
// that fetch along k would all write to one bank of the memory, so each four steps have their blocks in another order.
fn moved_$X(place: u32, steps: u32, block: u32) -> u32 {
    let mixed = select(0u, min($BLOCKS, 8u) - 1u, $ALONG_K);
    let turned = steps * (8u / min($STAGE / 4u, 8u));
    return (place ^ ((block ^ turned) & mixed)) + (block & ~mixed) + steps * 4u * $BLOCKS;
}

fn stage_$X(lane: u32, part: u32, fetched: Fetched_$X) {
    let share = share_$X(lane, part);
    let quad = select(share.y, share.x, $ALONG_K) % 4u;
    // Invocations that a narrow operand does not need write behind it. A branch would let a compiler put the loads off.
    let surplus = select(0u, lane / $FETCHERS * $FETCHERS, $FETCHERS < $THREADS);
    common_quads[place_$X(share.y / 4u, share.x / 4u) + quad * $BLOCKS + surplus] =
        select(vec4f(), $WIDEN(fetched.values), fetched.inside);
}

// A block, with a column for each step.
fn block_$X(place: u32) -> mat4x4f {
    let quads = mat4x4f(
#for c in 4
        common_quads[place + $c * $BLOCKS],
#end
    );
#if ALONG_K
    return transpose(quads);
#else
    return quads;
#end
}
#end

