// Shares the workgroups out among the kernels of a dispatch, none of which reads what another writes.
#if SHARES
var<workgroup> common_quads: array<vec4f, $COMMON_QUADS>;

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
