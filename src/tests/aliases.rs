//! Plans for a browser, where no binding may overlap one that is written.

use super::case::SINGLE;
use super::{CLASSES, chains, encodings, net, operations, random_graphs, target};
use crate::backend::plan::{Binding, Plan, Target};
use crate::{AdapterClass, Precision};

fn has_aliases(plan: &Plan) -> bool {
    plan.phases.iter().flatten().any(|dispatch| {
        let written = dispatch.bindings.iter().zip(&plan.modules[dispatch.module].writable);
        let sharers =
            |binding: &Binding| dispatch.bindings.iter().filter(|other| other.overlaps(binding)).count();
        written.into_iter().any(|(binding, &writable)| writable && sharers(binding) > 1)
    })
}

fn browser(class: AdapterClass) -> Target {
    Target { aliases: false, subgroups: false, eight_lanes: false, matrices: None, ..target(class) }
}

#[test]
fn no_plan_for_a_browser_has_aliases() {
    let mixed =
        net::chain(&[200, 200, 200, 200], "Relu", 3000).with(|options| options.precision = Precision::Mixed);
    let cases = operations::cases().chain(encodings::cases()).chain(chains::cases());
    let mut would_have = 0;
    for case in cases.chain((0..9).map(random_graphs::graph)).chain([mixed]) {
        for class in CLASSES {
            let plain = Target { halves: true, ..Target::plain(class) };
            would_have += usize::from(has_aliases(&case.plan(plain)));
            assert!(
                !has_aliases(&case.plan(Target { aliases: false, ..plain })),
                "{} for {class}",
                case.name
            );
        }
    }
    assert!(would_have > 0);
}

#[test]
fn plans_without_aliases_give_the_same_gradients() {
    let cases = encodings::cases().step_by(4).chain((0..6).map(random_graphs::graph));
    for (case, class) in cases.zip(CLASSES.into_iter().cycle()) {
        let mut solver = case.solver_playing(case.plan(browser(class)));
        case.run(&mut solver).assert_close(&case.exact(), SINGLE, &case.name);
    }
}
