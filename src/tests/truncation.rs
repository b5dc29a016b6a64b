//! What `terms` and a choice of parameters keep, and the work that they leave out.

use super::SCHEDULES;
use super::case::{Case, DOUBLE};
use super::net::{Net, chain};
use crate::{Device, Loss, Schedule};

const LAYERS: usize = 4;
const WIDTH: usize = 8;
const ROWS: usize = 5;

fn even_chain() -> Case {
    chain(&[WIDTH; LAYERS + 1], "Tanh", ROWS).with(|options| options.input_gradient = false)
}

/// The sweeps, the Wᵀ applied, and the matrix products beyond the forward pass.
fn work(case: &Case) -> (usize, usize, f64) {
    let (system, program) = case.program();
    let crossings = system.sweeps.list.iter().map(|sweep| sweep.cross.len()).sum();
    let products = program.flops(0, ROWS) / (2 * ROWS * WIDTH * WIDTH) as f64;
    (system.sweeps.count, crossings, products - LAYERS as f64)
}

#[test]
fn terms_on_a_chain_train_the_last_layers_and_leave_zeros_elsewhere() {
    let case = chain(&[WIDTH; LAYERS + 1], "Tanh", ROWS);
    for terms in 1..=LAYERS + 1 {
        let mut want = case.exact();
        for (name, gradient) in &mut want.0[1..] {
            let layer = (0..LAYERS).find(|layer| name.starts_with(&format!("fc{layer}.")));
            if layer.map_or(LAYERS, |layer| LAYERS - 1 - layer) >= terms {
                gradient.fill(0.0);
            }
        }
        let case = case.with(|options| options.terms = Some(terms));
        case.exact().assert_close(&want, DOUBLE, &format!("{terms} terms"));
        case.assert_devices_match_f64();
    }
}

#[test]
fn terms_leave_out_the_work_of_earlier_layers() {
    for terms in 1..=LAYERS + 1 {
        let kept = terms.min(LAYERS);
        let case = even_chain().with(|options| options.terms = Some(terms));
        assert_eq!(work(&case), (kept, kept - 1, (2 * kept - 1) as f64));
    }
}

#[test]
fn only_the_work_that_wanted_gradients_need_is_scheduled() {
    for schedule in SCHEDULES {
        let wanting = |pattern: &str, input: bool| {
            work(&even_chain().with(|options| {
                options.schedule = Some(schedule);
                options.parameters = vec![pattern.to_owned()];
                options.input_gradient = input;
            }))
        };
        assert_eq!(wanting("fc3.bias", false), (1, 0, 0.0));
        assert_eq!(wanting("fc2.*", false), (2, 1, 2.0));
        assert_eq!(wanting("*", false), (4, 3, 7.0));
        assert_eq!(wanting("fc3.bias", true), (4, 4, 4.0));
    }
}

#[test]
fn on_a_residual_network_the_default_applies_each_transpose_once_and_the_series_more() {
    let (mut net, mut x) = Net::new(0, &[1, WIDTH]);
    for layer in 0..LAYERS {
        let branch = net.linear(&format!("fc{layer}"), x, WIDTH);
        x = net.apply("Add", &[x, branch]);
    }
    let case = net.case("residual", x, Loss::Mse, ROWS);
    let default = |case: &Case| case.solver(&Device::cpu()).statistics().schedule;
    assert_eq!((default(&case), default(&even_chain())), (Schedule::Substitution, Schedule::Neumann));
    assert_eq!(work(&case).1, LAYERS);
    assert_eq!(work(&case.with(|o| o.schedule = Some(Schedule::Neumann))).1, LAYERS * (LAYERS + 1) / 2);
}
