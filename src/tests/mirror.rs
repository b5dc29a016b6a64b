//! Reading through a mirror changes no bit, however many of the operands fit in it.

use super::net::chain;
use super::target;
use crate::AdapterClass;
use crate::backend::plan::{MIRROR_WIDTH, Target};

#[test]
fn a_mirror_of_any_size_gives_the_same_bits() {
    // Some tensors take several lines, and none a whole number of them.
    let case = chain(&[67, 130, 33, 5], "Tanh", 75);
    let [plain, partly, wholly] = [0, 3, 64].map(|mirror_lines| {
        let plan = case.plan(Target { mirror_lines, candidate: Some(0), ..target(AdapterClass::Software) });
        assert!(plan.mirror_lines() <= mirror_lines);
        let mirrored = plan.phases.iter().flatten().flat_map(|dispatch| &dispatch.mirrored);
        let lines: usize = mirrored.map(|tensor| tensor.range(75).len().div_ceil(MIRROR_WIDTH)).sum();
        (lines, case.run(&mut case.solver_playing(plan)))
    });
    assert!(plain.0 == 0 && 0 < partly.0 && partly.0 < wholly.0);
    for (_, results) in [partly, wholly] {
        results.assert_close(&plain.1, 0.0, &case.name);
    }
}
