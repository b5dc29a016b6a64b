// Adds the product of two 4 × 4 blocks that have a column for each step. The result has one for each row of `a`.
fn multiply_add(a: mat4x4f, b: mat4x4f, before: mat4x4f) -> mat4x4f {
    var sums = before;
#for c in 4
#for r in 4
    sums[$r] = fma(vec4f(a[$c][$r]), b[$c], sums[$r]);
#end
#end
    return sums;
}
