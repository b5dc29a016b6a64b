// Tensor $T is stored in $ENCODING, as `base/encoding` describes. Fetching a quad and decoding it are apart, so that a
// product can multiply in between.

fn word_$T(byte: u32) -> u32 {
    let word = $BASE + (byte >> 2u);
#if MIRRORED
    return mirrored_words(word)[word & 3u];
#else
    return $ARRAY[word];
#end
}

// Two floats of 16 bits. Some adapters lack `unpack2x16float`, and it may turn the smallest, as many scales are, into 0.
fn halves_$T(word: u32) -> vec2f {
    let bits = vec2u(word, word >> 16u);
    let size = bits & vec2u(0x7fffu);
    let exponent = select(vec2u(0x38000000u), vec2u(0x70000000u), size >= vec2u(0x7c00u));
    let small = bitcast<vec2u>(vec2f(size) * 5.9604644775390625e-8f);
    let magnitude = select((size << vec2u(13u)) + exponent, small, size < vec2u(0x400u));
    return bitcast<vec2f>(magnitude | ((bits & vec2u(0x8000u)) << vec2u(16u)));
}

#if FLOATS
alias Stored_$T = vec2u;

fn fetch4_$T(i: u32) -> Stored_$T {
#if MIRRORED
    let word = $BASE + (i >> 1u);
    let words = mirrored_words(word);
    return select(words.xy, words.zw, (word & 2u) != 0u);
#else
    return vec2u(word_$T(i * 2u), word_$T(i * 2u + 4u));
#end
}

fn decode4_$T(words: Stored_$T) -> vec4f {
#if BRAIN_FLOATS
    return bitcast<vec4f>(vec4u(words.x << 16u, words.x & 0xffff0000u, words.y << 16u, words.y & 0xffff0000u));
#else
    return vec4f(halves_$T(words.x), halves_$T(words.y));
#end
}
#else
// Four bytes from an even address lie in one word, or in two.
fn spanning_$T(byte: u32) -> vec2u {
#if SKEWED
    return vec2u(word_$T(byte), word_$T(byte + 2u));
#else
    return vec2u(word_$T(byte), 0u);
#end
}

fn joined_$T(words: vec2u, byte: u32) -> u32 {
    return select(words.x, (words.x >> 16u) | (words.y << 16u), $SKEWED && (byte & 2u) != 0u);
}

// The words that hold a quad, and its number in the tensor.
struct Stored_$T {
    quad: u32,
    low_words: vec2u,
    high_words: vec2u,
    scale_word: u32,
    factor_words: vec3u,
}

fn fetch4_$T(i: u32) -> Stored_$T {
    let start = i / $LEN * $BYTES;
    let code = i & ($LEN - 1u);
    var stored = Stored_$T();
    stored.quad = i;
    stored.low_words = spanning_$T(start + $LOW_BYTE);
    stored.scale_word = word_$T(start + $SCALE_AT);
#if HAS_HIGH
    stored.high_words = spanning_$T(start + $HIGH_BYTE);
#end
#if SIX_BITS
    stored.factor_words = vec3u(word_$T(start + 4u), word_$T(start + 8u), word_$T(start + 12u));
#end
#if BYTE_FACTORS
    stored.factor_words.x = word_$T(start + $SCALE_AT - 16u + code / 16u);
#end
    return stored;
}

fn decode4_$T(stored: Stored_$T) -> vec4f {
    let start = stored.quad / $LEN * $BYTES;
    let code = stored.quad & ($LEN - 1u);
    // A byte for each of the four.
    var codes = ((joined_$T(stored.low_words, start + $LOW_AT) >> ($LOW_SHIFT)) & $LOW_MASK) ^ $FLIP;
#if HAS_HIGH
    let high = joined_$T(stored.high_words, start + $HIGH_AT) >> ($HIGH_SHIFT);
#if HIGH_IN_ORDER
    // The factor moves each of four neighbouring bits to a byte of its own.
    codes |= (((high & 15u) * 0x204081u) & $HIGH_MASK) << 4u;
#else
    codes |= (high & $HIGH_MASK) << 4u;
#end
#end
    let numbers = vec4f((vec4u(codes) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(255u)) - $ZERO;
    let scales = halves_$T(stored.scale_word >> select(0u, ((start + $SCALE_AT) & 2u) * 8u, $SKEWED));
#if SIX_BITS
    let bytes = (stored.factor_words >> vec3u(((code / 32u) & 3u) * 8u)) & vec3u(255u);
    let later = (vec2u(bytes.z, bytes.z >> 4u) & vec2u(15u)) | ((bytes.xy >> vec2u(2u)) & vec2u(48u));
    let scaled = scales * vec2f(select(later, bytes.xy & vec2u(63u), code < 128u));
    return scaled.x * numbers - scaled.y;
#else
#if BYTE_FACTORS
    let factor = (stored.factor_words.x >> (((start + code / 16u) & 3u) * 8u)) & 255u;
    return scales.x * (f32(factor ^ 128u) - 128.0) * numbers;
#else
#if OFFSET
    return scales.x * numbers + scales.y;
#else
    return scales.x * numbers;
#end
#end
#end
}
#end

fn get4_$T(i: u32) -> vec4f {
    return decode4_$T(fetch4_$T(i));
}

fn get_$T(i: u32) -> f32 {
    return get4_$T(i & ~3u)[i & 3u];
}
