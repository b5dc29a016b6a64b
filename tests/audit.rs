//! The theory's claims and the findings, on models from the public builder.

use nilgrad::{Array, Audit, Builder, Device, FindingKind, Loss, Model, Options, Predictor, Solver, Value};

const ROWS: usize = 32;

fn build(row: &[usize], layers: impl FnOnce(&mut Builder, Value) -> Value) -> Model {
    let mut b = Builder::new(3);
    let x = b.input("x", row);
    let y = layers(&mut b, x);
    b.finish(y).unwrap()
}

/// `depth` blocks on rows of 16, each given its name.
fn stack(depth: usize, block: impl Fn(&mut Builder, &str, Value) -> Value) -> Model {
    build(&[16], |b, x| (0..depth).fold(x, |x, number| block(b, &format!("fc{number}"), x)))
}

fn dense(b: &mut Builder, name: &str, x: Value, activation: &str) -> Value {
    let z = b.linear(name, x, 16);
    b.op(activation, &[z], &[])
}

fn batch(model: &Model, rows: usize) -> [Array; 2] {
    let mut random = fastrand::Rng::with_seed(1);
    [model.input_shape(), model.output_shape()]
        .map(|row| Array::from_fn([&[rows], row].concat(), |_| 2.0 * random.f32() - 1.0))
}

fn audit_on(device: &Device, model: &Model, rows: usize) -> Audit {
    let [input, target] = batch(model, rows);
    Audit::new(device, model, &Options::new(Loss::Mse, rows), &input, &target).unwrap()
}

fn audit(model: &Model) -> Audit {
    audit_on(&Device::cpu(), model, ROWS)
}

fn change(model: &mut Model, name: &str, rule: impl Fn(usize, f32) -> f32) {
    let old = model.parameter(name).unwrap();
    model.set_parameter(name, Array::from_fn(old.shape(), |at| rule(at, old.values()[at]))).unwrap();
}

fn findings(audit: &Audit) -> Vec<(FindingKind, &str)> {
    audit.findings.iter().map(|finding| (finding.kind, &*finding.layer)).collect()
}

fn non_zero(norms: &[f64]) -> Vec<usize> {
    (0..norms.len()).filter(|&k| norms[k] != 0.0).collect()
}

#[test]
fn a_chain_has_one_path_length_and_a_residual_network_many() {
    let chain = audit(&stack(4, |b, name, x| dense(b, name, x, "Tanh")));
    assert!(chain.single_path);
    assert_eq!(non_zero(&chain.path_norms), [4]);
    assert_eq!(non_zero(&chain.layers[1].term_norms), [2]);
    assert_eq!(
        Vec::from_iter(chain.layers.iter().map(|layer| &layer.blocks[..])),
        [&[1][..], &[2], &[3], &[]]
    );

    let residual = audit(&stack(4, Builder::residual));
    assert!(!residual.single_path);
    assert_eq!(non_zero(&residual.path_norms), [0, 1, 2, 3, 4]);
    assert_eq!(non_zero(&residual.layers[1].term_norms), [0, 1, 2]);
    assert_eq!(residual.layers[0].blocks, [1, 2, 3]);
    for audit in [chain, residual] {
        assert_eq!((audit.nilpotency_index, non_zero(&audit.term_norms)), (4, vec![0, 1, 2, 3]));
        let errors = &audit.truncation_errors;
        let terms = audit.terms_for_10_percent.unwrap();
        assert!(errors[terms] < 0.1 && errors[terms - 1] >= 0.1, "{terms} of {errors:?}");
    }
}

#[test]
fn orthogonal_layers_with_max_min_mirror_the_forward_pass_and_random_ones_do_not() {
    let mut built = stack(64, |b, name, x| {
        let z = b.orthogonal(name, x);
        b.max_min(z)
    });
    for number in 0..64 {
        // A reflection, I − 2vvᵀ / vᵀv.
        let v = |at: usize| ((16 * number + at) as f64).powi(2).sin();
        let square: f64 = (0..16).map(|at| v(at).powi(2)).sum();
        let element = |i: usize, j: usize| f64::from(i == j) - 2.0 * v(i) * v(j) / square;
        change(&mut built, &format!("fc{number}.weight"), |at, _| element(at / 16, at % 16) as f32);
    }
    let mut model = Model::from_onnx(&built.to_onnx().unwrap()).unwrap();
    let figures = |audit: Audit| {
        assert_eq!(audit.layers.len(), 64);
        let defects = audit.layers.iter().map(|layer| layer.f_symmetry_defect.unwrap());
        let gain = audit.amplification.unwrap();
        (defects.fold(0.0, f64::max), gain.bound.unwrap(), gain.largest_found.unwrap())
    };
    for device in [Device::cpu(), Device::gpu().expect("the tests need a wgpu adapter")] {
        let (defect, bound, found) = figures(audit_on(&device, &model, 4));
        assert!(defect < 1e-4 && (bound - 1.0).abs() < 1e-3, "{defect} {bound}");
        assert!(0.999 < found && found <= bound, "{found} {bound}");
    }
    for number in 0..64 {
        let mut random = fastrand::Rng::with_seed(number);
        let weight = Array::from_fn([16, 16], |_| (random.f32() - 0.5) * 0.75_f32.sqrt());
        model.set_parameter(&format!("fc{number}.weight"), weight).unwrap();
    }
    let (defect, bound, _) = figures(audit_on(&Device::cpu(), &model, 4));
    assert!(defect > 0.5 && bound > 1e3, "{defect} {bound}");
}

#[test]
fn a_sigmoid_chain_vanishes_and_its_residual_twin_does_not() {
    let chain = audit(&stack(64, |b, name, x| dense(b, name, x, "Sigmoid")));
    let [finding] = &chain.findings[..] else { panic!("{:?}", chain.findings) };
    assert_eq!(finding.kind, FindingKind::VanishingGradient);
    let layer = chain.layers.iter().find(|layer| layer.name == finding.layer).unwrap();
    assert_eq!(finding.figure, layer.gradient_norm / chain.term_norms[0]);

    let twin = stack(64, |b, name, x| {
        let branch = dense(b, name, x, "Sigmoid");
        b.add(x, branch)
    });
    assert_eq!(findings(&audit(&twin)), []);
}

#[test]
fn large_weights_explode() {
    let mut model = stack(8, |b, name, x| dense(b, name, x, "Sin"));
    (0..8).for_each(|number| change(&mut model, &format!("fc{number}.weight"), |_, weight| 50.0 * weight));
    assert_eq!(findings(&audit(&model)), [(FindingKind::ExplodingGradient, "fc0")]);
}

#[test]
fn dead_and_saturated_units_are_counted() {
    let mut model = stack(3, |b, name, x| dense(b, name, x, if name == "fc2" { "Tanh" } else { "Relu" }));
    change(&mut model, "fc1.bias", |unit, _| if unit < 14 { -50.0 } else { 2.0 });
    change(&mut model, "fc2.bias", |unit, _| if unit < 4 { 9.0 } else { 0.0 });
    let got = audit(&model);
    let shares = Vec::from_iter(
        got.layers.iter().map(|layer| [layer.dead_share, layer.saturated_share].map(Option::unwrap)),
    );
    assert_eq!(shares, [[0.0, 0.0], [0.875, 0.0], [0.0, 0.25]]);
    assert_eq!(findings(&got), [(FindingKind::DeadUnits, "fc1")]);

    change(&mut model, "fc1.bias", |_, _| -50.0);
    let got = audit(&model);
    assert_eq!(findings(&got), [(FindingKind::DeadUnits, "fc1"), (FindingKind::NoGradient, "fc2")]);
    assert_eq!(got.findings[1].figure, 5.0);
}

#[test]
fn a_parameter_behind_a_comparison_gets_no_gradient() {
    let model = build(&[4], |b, x| {
        let threshold = b.parameter("threshold", Array::from_fn([4], |_| 0.0));
        let keep = b.op("Greater", &[x, threshold], &[]);
        let other = b.linear("fc", x, 4);
        b.op("Where", &[keep, x, other], &[])
    });
    let got = audit(&model);
    assert_eq!(findings(&got), [(FindingKind::NoGradient, "threshold")]);
    let gain = got.amplification.unwrap();
    assert!(gain.bound.is_none() && gain.obstacle.unwrap().contains("Greater"));
}

#[test]
fn a_perfect_fit_has_no_finding() {
    let model = stack(2, |b, name, x| dense(b, name, x, "Tanh"));
    let [input, _] = batch(&model, 8);
    let cpu = Device::cpu();
    let target = Predictor::new(&cpu, &model, 8).unwrap().predict(&input).unwrap();
    let got = Audit::new(&cpu, &model, &Options::new(Loss::Mse, 8), &input, &target).unwrap();
    assert_eq!((got.loss, findings(&got)), (0.0, vec![]));
}

#[test]
fn a_nan_is_traced_to_where_it_first_appears() {
    for (operators, place) in
        [(&["Log"][..], "value of \"Log"), (&["Relu", "Sqrt", "Sqrt"], "gradient of \"Sqrt")]
    {
        let model = build(&[4], |b, x| {
            let z = b.linear("fc", x, 4);
            // A product passes the infinite slope on as a NaN, where a ReLU would drop it.
            let z = operators.iter().fold(z, |z, &operator| match b.op(operator, &[z], &[]) {
                positive if operator == "Relu" => b.mul(positive, z),
                other => other,
            });
            b.linear("head", z, 2)
        });
        let got = audit(&model);
        let [finding] = &got.findings[..] else { panic!("{:?}", got.findings) };
        assert!(finding.kind == FindingKind::NotFinite && finding.message.contains(place), "{finding:?}");
    }
}

#[test]
fn fresh_networks_have_no_findings_even_with_branches_that_start_silent() {
    let mlp = stack(6, |b, name, x| dense(b, name, x, "Relu"));
    let mut residual = stack(4, |b, name, x| {
        let normal = b.layer_norm(&format!("{name}.norm"), x);
        let hidden = dense(b, &format!("{name}.in"), normal, "Gelu");
        let branch = b.linear(name, hidden, 16);
        b.add(x, branch)
    });
    change(&mut residual, "fc0.weight", |_, _| 0.0);
    change(&mut residual, "fc2.weight", |_, weight| 1e-7 * weight);
    for (model, rows) in [(&mlp, ROWS), (&mlp, 1), (&residual, ROWS)] {
        assert_eq!(findings(&audit_on(&Device::cpu(), model, rows)), []);
    }
}

#[test]
fn the_most_critical_layer_is_the_one_whose_loss_changes_the_output_most() {
    // Five branches side by side, of which the third counts thirty times.
    let mut model = build(&[16], |b, x| {
        (0..5).fold(x, |sum, number| {
            let branch = dense(b, &format!("fc{number}"), x, "Tanh");
            let gain = b.constant(Array::from_fn([1], |_| if number == 2 { 3.0 } else { 0.1 }));
            let branch = b.mul(branch, gain);
            b.add(sum, branch)
        })
    });
    let got = audit(&model);
    let [input, _] = batch(&model, ROWS);
    let predict =
        |model: &Model| Predictor::new(&Device::cpu(), model, ROWS).unwrap().predict(&input).unwrap();
    let mut damage = |&at: &usize| {
        let before = predict(&model);
        let name = format!("{}.weight", got.layers[at].name);
        change(&mut model, &name, |_, _| 0.0);
        before.values().iter().zip(predict(&model).values()).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
    };
    let damages: Vec<f32> = got.critical_layers.iter().map(&mut damage).collect();
    assert_eq!(got.critical_layers[0], 2);
    assert!(damages[1..].iter().all(|&other| damages[0] > 10.0 * other), "{damages:?}");
}

#[test]
fn the_bounds_of_convolutions_and_overlapping_pools_are_nearly_reached() {
    // With equal weights, a constant image is amplified most, and only its border falls short.
    let strides = |stride: i64| ("strides", [stride].into());
    for (operator, stride, dilation) in
        [("Conv", 1, 1), ("Conv", 2, 1), ("Conv", 2, 2), ("ConvTranspose", 2, 1), ("AveragePool", 1, 1)]
    {
        let model = build(&[2, 96], |b, x| {
            let filters = b.parameter("w", Array::from_fn([2, 1, 4], |_| 0.5));
            match operator {
                "AveragePool" => b.op(operator, &[x], &[("kernel_shape", [4].into()), strides(stride)]),
                _ => b.op(
                    operator,
                    &[x, filters],
                    &[("group", 2.into()), strides(stride), ("dilations", [dilation].into())],
                ),
            }
        });
        let gain = audit_on(&Device::cpu(), &model, 8).amplification.unwrap();
        let share = gain.largest_found.unwrap() / gain.bound.unwrap();
        assert!((0.95..=1.0).contains(&share), "{operator} {stride} {dilation}: {share}");
    }
    // The middle element is the largest of all three windows.
    let model = build(&[1, 5], |b, x| b.op("MaxPool", &[x], &[("kernel_shape", [3].into())]));
    let gain = audit(&model).amplification.unwrap();
    assert!((gain.largest_found.unwrap() / gain.bound.unwrap() - 1.0).abs() < 1e-5, "{gain:?}");
}

#[test]
fn the_deep_workloads_audit_takes_the_memory_of_a_few_gradients() {
    let model = build(&[64], |b, x| (0..128).fold(x, |x, number| b.residual(&format!("block{number}"), x)));
    let gradient = Solver::new(&Device::cpu(), &model, &Options::new(Loss::Mse, 64)).unwrap().statistics();
    let got = audit_on(&Device::cpu(), &model, 64);
    assert!(
        got.device_bytes < 3 * gradient.device_bytes,
        "{} for {}",
        got.device_bytes,
        gradient.device_bytes
    );
    assert!(got.term_norms[127] > 0.0 && got.term_norms[128] == 0.0 && got.findings.is_empty());
}
