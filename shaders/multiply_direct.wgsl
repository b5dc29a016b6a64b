// A software adapter has no fast shared memory and slow barriers, so each invocation loads for itself.
#for s in SUMMED
var sums$s = vec4f();
#end
#if SHUFFLED
var own_sums = array<vec4f, $OCTETS>();
#end
for (var k = split * $CHUNK; k < end; k += 4u) {
#for j in QUADS_N
#if RAGGED
    // A load is a loop over the lanes that want it.
    var b$j = mat4x4f();
    if n + $j * $LANES_N * 4u < $N {
        b$j = load_b(g, n + $j * $LANES_N * 4u, k, end);
    }
#else
    let b$j = load_b(g, n + $j * $LANES_N * 4u, k, end);
#end
#if SUMS_B
    sums$j += b$j * vec4f(1.0);
#end
#end
#if SHUFFLED
    // All eight invocations want the same blocks of A, so each loads one line of every two.
    let own = array(
#for o in OCTETS
        load_line(g, m + $o * 8u + (lane & 4u), k, lane & 3u, end),
#end
    );
#if SUMS_A
#for o in OCTETS
    own_sums[$o] += own[$o];
#end
#end
#end
#for i in QUADS_M
#if SHUFFLED
    let a$i = shared_block(own[$i / 2], $i % 2u * 4u);
#else
    let a$i = transpose(load_a(g, m + $i * 4u, k, end));
#if SUMS_A
    sums$i += vec4f(1.0) * a$i;
#end
#end
#for r in 4
#for j in QUADS_N
    c$i_$r_$j += b$j * a$i[$r];
#end
#end
#end
}
#for s in SUMMED
#if SUMS_B
if m == 0u { store_sums(split, n + $s * $LANES_N * 4u, sums$s); }
#else
#if SHUFFLED
sums$s = vec4f(1.0) * shared_block(own_sums[$s / 2], $s % 2u * 4u);
#end
if n == 0u { store_sums(split, m + $s * 4u, sums$s); }
#end
#end
