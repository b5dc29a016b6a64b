// Shares the workgroups out among the kernels of a dispatch, none of which reads what another writes.
#if SHARES
var<workgroup> common_quads: array<vec4f, $COMMON_QUADS>;

#end
#if MATRICES
// A product's two operands, with lines that are padded against bank conflicts, and its results.
const HALVES_PITCH = 72u;
const HALVES_B = 32u * HALVES_PITCH;
var<workgroup> common_halves: array<f16, 2u * HALVES_B>;
var<workgroup> common_sums: array<f32, 64u * 64u>;
var<private> subgroup_number: u32;

#end
@compute @workgroup_size($THREADS)
#if SUBGROUPS
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) invocation: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) members: u32,
    @builtin(subgroup_invocation_id) member: u32,
) {
    // A driver may leave subgroups partly empty. A fold then joins all its parts through memory.
    let full = subgroups * members == $THREADS;
    let lane = select(invocation, subgroup * members + member, full);
    let subgroup_size = select(1u, members, full);
#if MATRICES
    subgroup_number = subgroup;
#end
#else
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {
    let subgroup_size = 1u;
#end
    var number = begin(group);
#for p in KERNELS
    let each$p = k$p_workgroups();
    if number < each$p * k$p_LAYERS {
        let layer = select(number / each$p, 0u, k$p_LAYERS == 1u);
        k$p_find_tensors(layer);
        k$p_work(number - layer * each$p, lane, subgroup_size);
        return;
    }
    number -= each$p * k$p_LAYERS;
#end
}
