// Functions that WGSL lacks, or whose built-in forms are too loose or can give NaN on some driver.

// By the exponent's bits, since Metal's fast math folds `x != x` away.
fn is_finite(x: vec4f) -> vec4f {
    let exponent = bitcast<vec4u>(x) & vec4u(0x7f800000u);
    return select(vec4f(1.0), vec4f(), exponent == vec4u(0x7f800000u));
}

fn is_nan(x: vec4f) -> vec4f {
    return select(vec4f(), vec4f(1.0), (bitcast<vec4u>(x) & vec4u(0x7fffffffu)) > vec4u(0x7f800000u));
}

// For an infinity or a NaN, which WGSL refuses as a constant.
fn from_bits(bits: u32) -> f32 {
    return bitcast<f32>(bits);
}

// The built-in `max` may drop a NaN.
fn larger(a: vec4f, b: vec4f) -> vec4f {
    return select(a, b, ((b > a) & (is_nan(a) == vec4f())) | (is_nan(b) != vec4f()));
}

// A compiler cannot know that this is 0, and so must form a value that passes through `pinned` as it is written.
var<private> hidden_zero: u32;

fn pinned(x: vec4f) -> vec4f {
    return bitcast<vec4f>(bitcast<vec4u>(x) ^ vec4u(hidden_zero));
}

fn difference(a: vec4f, b: vec4f) -> vec4f {
    return pinned(pinned(a) - pinned(b));
}

// A division may be 2.5 units in the last place off, which decides how a whole or a half result is rounded. Near one,
// this adds the remainder's share to it.
fn quotient(a: vec4f, b: vec4f) -> vec4f {
    let rough = a / b;
    let near = 0.5 * round(2.0 * rough);
    let mended = near + pinned(fma(-near, b, a)) / b;
    return select(rough, mended, (abs(rough - near) < 1e-6 * abs(near)) & (is_finite(mended) != vec4f()));
}

// Exact for the square of a whole number.
fn square_root(x: vec4f) -> vec4f {
    let rough = sqrt(x);
    let whole = round(rough);
    return select(rough, whole, (whole * whole == x) & (whole > vec4f()));
}

fn binade(x: vec4f) -> vec4f {
    return bitcast<vec4f>(bitcast<vec4u>(x) & vec4u(0x7f800000u));
}

fn scramble(bits: vec4u) -> vec4u {
    let once = (bits ^ (bits >> vec4u(16u))) * 0x7feb352du;
    let twice = (once ^ (once >> vec4u(15u))) * 0x846ca68bu;
    return twice ^ (twice >> vec4u(16u));
}

// 24 random bits from three whole numbers.
fn mix_bits(x: vec4f, y: vec4f, z: vec4f) -> vec4f {
    return vec4f(scramble(scramble(scramble(vec4u(x) + 1u) ^ vec4u(y)) ^ vec4u(z)) >> vec4u(8u));
}

// The nearest f16, or an infinity beyond them. A conversion may cut digits off, and may stop at the largest.
fn to_half(x: vec4f) -> vec4f {
    let bits = bitcast<vec4u>(x);
    let near = bitcast<vec4f>((bits + 0xfffu + ((bits >> vec4u(13u)) & vec4u(1u))) & vec4u(0xffffe000u));
    let small = round(x * 16777216.0) / 16777216.0;
    let infinite = bitcast<vec4f>((bits & vec4u(0x80000000u)) | vec4u(0x7f800000u));
    let value = select(select(near, infinite, abs(x) >= vec4f(65520.0)), small, abs(x) < vec4f(6.103515625e-5));
    return select(value, x, is_nan(x) != vec4f());
}

// The built-in `exp2` need not be exact.
fn power_of_two(x: vec4f) -> vec4f {
    return bitcast<vec4f>(vec4u(x + 127.0) << vec4u(23u));
}

// The built-in may be 4096 units in the last place off. Beyond 1 this takes the reciprocal, and halving the
// angle twice then brings it within reach of the series.
fn arctangent(x: vec4f) -> vec4f {
    let far = abs(x) > vec4f(1.0);
    var t = select(abs(x), 1.0 / abs(x), far);
    t /= 1.0 + sqrt(1.0 + t * t);
    t /= 1.0 + sqrt(1.0 + t * t);
    let q = t * t;
    let near = 4.0 * t * (1.0 + q * (-1.0 / 3.0 + q * (0.2 + q * (-1.0 / 7.0 + q / 9.0))));
    let size = select(near, 1.5707964 - near, far);
    return select(size, -size, x < vec4f());
}

// eˣ − 1, by its series where the subtraction would cancel.
fn exp_m1(x: vec4f) -> vec4f {
    let tail = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0)));
    let series = x + x * x * (0.5 + x * (1.0 / 6.0 + x * tail));
    return select(exp(x) - 1.0, series, abs(x) < vec4f(0.35));
}

// log(1 + x). Near 0 it is 2 atanh(x / (2 + x)), since `log` bounds only its absolute error there.
fn log_1p(x: vec4f) -> vec4f {
    let s = x / (2.0 + x);
    let q = s * s;
    let series = 2.0 * s * (1.0 + q * (1.0 / 3.0 + q * (0.2 + q * (1.0 / 7.0 + q * (1.0 / 9.0 + q / 11.0)))));
    return select(log(1.0 + x), series, abs(x) < vec4f(0.4));
}

fn logarithm(x: vec4f) -> vec4f {
    return select(log(x), log_1p(x - 1.0), abs(x - 1.0) < vec4f(0.4));
}

// The built-in overflows on Metal for large x, and cancels on other drivers for small x.
fn hyperbolic_tangent(x: vec4f) -> vec4f {
    let m = exp_m1(-2.0 * abs(x));
    let size = -m / (2.0 + m);
    return select(size, -size, x < vec4f());
}

fn factor_for_bit(square: vec4f, exponent: vec4u, bit: u32) -> vec4f {
    return select(vec4f(1.0), square, (exponent & vec4u(bit)) != vec4u());
}

// By squaring, so that a whole result is exact. The exponent is below 32.
fn small_power(x: vec4f, exponent: vec4u) -> vec4f {
    let second = x * x;
    let fourth = second * second;
    let eighth = fourth * fourth;
    return factor_for_bit(x, exponent, 1u) * factor_for_bit(second, exponent, 2u) * factor_for_bit(fourth, exponent, 4u)
        * factor_for_bit(eighth, exponent, 8u) * factor_for_bit(eighth * eighth, exponent, 16u);
}

// xʸ as C defines it: a negative base is fine for a whole exponent.
fn power(x: vec4f, y: vec4f) -> vec4f {
    let whole = floor(y) == y;
    let size = exp(y * logarithm(select(x, abs(x), whole)));
    let odd = whole & (floor(0.5 * y) != 0.5 * y);
    let general = select(size, -size, odd & (x < vec4f()));
    let of_zero = select(1.0 / abs(x), vec4f(), y > vec4f());
    let is_small = whole & (y >= vec4f()) & (y < vec4f(32.0));
    return select(select(general, of_zero, x == vec4f()), small_power(x, vec4u(select(vec4f(), y, is_small))), is_small);
}

// erfc |x| = t · e^(−x²) · P(2t − 1) with t = 2 / (2 + |x|). P is a least-squares fit of degree 9,
// with a relative error under 1e-7 for |x| ≤ 11, beyond which the result underflows.
fn error_complement(x: vec4f) -> vec4f {
    let t = 2.0 / (2.0 + abs(x));
    let u = 2.0 * t - 1.0;
    var p = -2.5589354e-4 + u * 1.4310528e-5;
    p = -3.2212313e-3 + u * (1.5137241e-3 + u * (3.7235682e-4 + u * p));
    p = 0.13973561 + u * (1.8218603e-2 + u * (-1.0749352e-2 + u * p));
    p = 0.51079136 + u * (0.34358042 + u * p);
    let tail = t * p * exp(-x * x);
    return select(tail, 2.0 - tail, x < vec4f());
}

fn error_function(x: vec4f) -> vec4f {
    let q = x * x;
    let series = 1.0 + q * (-1.0 / 3.0 + q * (0.1 + q * (-1.0 / 42.0 + q * (1.0 / 216.0 - q / 1320.0))));
    return select(1.0 - error_complement(x), 1.1283792 * x * series, abs(x) < vec4f(0.5));
}

// Word `i` of 1 / 2π in binary; word 0 is its whole part.
fn turn_word(i: vec4u) -> vec4u {
    var word = select(vec4u(), vec4u(0x28be60dbu), i == vec4u(1u));
    word = select(word, vec4u(0x9391054au), i == vec4u(2u));
    word = select(word, vec4u(0x7f09d5f4u), i == vec4u(3u));
    word = select(word, vec4u(0x7d4d3770u), i == vec4u(4u));
    word = select(word, vec4u(0x36d8a566u), i == vec4u(5u));
    return select(word, vec4u(0x4f10e410u), i == vec4u(6u));
}

// |x| / 2π modulo 1, in units of 2⁻³², for |x| ≥ ½. With |x| = m · 2ᵉ, only 64 bits of 1 / 2π
// matter, so this is exact to the last unit or two for any x, and fast math cannot change it.
fn turns(x: vec4f) -> vec4u {
    let bits = bitcast<vec4u>(abs(x));
    let m = (bits & vec4u(0x7fffffu)) | vec4u(0x800000u);
    let first_bit = (bits >> vec4u(23u)) - 118u;
    let word = first_bit >> vec4u(5u);
    let shift = first_bit & vec4u(31u);
    let middle = turn_word(word + 1u);
    let high = (turn_word(word) << shift) | ((middle >> vec4u(1u)) >> (31u - shift));
    let low = (middle << shift) | ((turn_word(word + 2u) >> vec4u(1u)) >> (31u - shift));
    let half_word = vec4u(16u);
    let mask = vec4u(0xffffu);
    let carried = (m >> half_word) * (low >> half_word) + (((m & mask) * (low >> half_word)) >> half_word)
        + (((m >> half_word) * (low & mask)) >> half_word);
    return m * high + carried;
}

// sin(|x| + quarters · π / 2). The built-ins promise 11 bits, and only within [−π, π].
fn wave(x: vec4f, quarters: u32) -> vec4f {
    let near = abs(x) < vec4f(0.75);
    let angle = turns(x);
    let nearest = (angle + 0x20000000u) >> vec4u(30u);
    let reduced = vec4f(bitcast<vec4i>(angle - (nearest << vec4u(30u)))) * (6.2831853 / 4294967296.0);
    let r = select(reduced, abs(x), near);
    let quarter = select(nearest, vec4u(), near) + quarters;
    let q = r * r;
    let odd = r + r * q * (-1.0 / 6.0 + q * (1.0 / 120.0 + q * (-1.0 / 5040.0 + q / 362880.0)));
    let even = 1.0 + q * (-0.5 + q * (1.0 / 24.0 + q * (-1.0 / 720.0 + q / 40320.0)));
    let size = select(odd, even, (quarter & vec4u(1u)) != vec4u());
    let value = select(size, -size, (quarter & vec4u(2u)) != vec4u());
    return select(bitcast<vec4f>(bitcast<vec4u>(x) | vec4u(0x400000u)), value, is_finite(x) != vec4f());
}

fn sine(x: vec4f) -> vec4f {
    let value = wave(x, 0u);
    return select(value, -value, x < vec4f());
}

fn cosine(x: vec4f) -> vec4f {
    return wave(x, 1u);
}
