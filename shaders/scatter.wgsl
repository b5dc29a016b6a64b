// A scatter's results as whole numbers. Those join alike in any order, so it gives the same bits on every
// run, and needs no float atomics. A sum has 64 bits in units of 2⁻³², the low word first. A largest value
// has its bits changed so that they order as the numbers do, with NaN highest and 0 for no value yet.
#if JOINS
#if SUMS
fn put_$T(i: u32, value: f32) {
    let size = u32(min(abs(value), 0.99999994) * 4294967296.0 + 0.5);
    if size != 0u {
        let negative = value < 0.0;
        let low = select(size, 0u - size, negative);
        let before = atomicAdd(&$ARRAY[$BASE + 2u * i], low);
        let high = u32(before + low < before) - u32(negative);
        if high != 0u {
            atomicAdd(&$ARRAY[$BASE + 2u * i + 1u], high);
        }
    }
}
#else
fn put_$T(i: u32, value: f32) {
    let bits = bitcast<u32>(value);
    let ordered = select(bits | 0x80000000u, ~bits, bits >= 0x80000000u);
    atomicMax(&$ARRAY[$BASE + i], select(ordered, 0xffffffffu, (bits & 0x7fffffffu) > 0x7f800000u));
}
#end
#else
#if SUMS
fn get_$T(i: u32) -> f32 {
    let low = $LOAD(&$ARRAY[$BASE + 2u * i]);
    let high = $LOAD(&$ARRAY[$BASE + 2u * i + 1u]);
    // With the low word taken as signed, a small negative sum keeps its digits.
    return f32(bitcast<i32>(high + (low >> 31u))) + f32(bitcast<i32>(low)) * (1.0 / 4294967296.0);
}
#else
fn get_$T(i: u32) -> f32 {
    let ordered = max($LOAD(&$ARRAY[$BASE + i]), ~0xff800000u);
    return bitcast<f32>(select(~ordered, ordered & 0x7fffffffu, ordered >= 0x80000000u));
}
#end

fn get4_$T(i: u32) -> vec4f {
    return vec4f(get_$T(i), get_$T(i + 1u), get_$T(i + 2u), get_$T(i + 3u));
}
#end
