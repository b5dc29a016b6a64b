//! Options and a trainer's settings, from the JSON of their keyword arguments. An unknown key is an error.
//! The package in `web/` compiles this file too.

use nilgrad::{
    Error, Loss, NormalLoss, Optimizer, Options, ParameterGroup, Result, Schedule, Training,
};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct GivenOptions {
    loss: Option<String>,
    batch: usize,
    schedule: Option<String>,
    terms: Option<usize>,
    parameters: Option<Vec<String>>,
    last_layers: Option<usize>,
    input_gradient: Option<bool>,
    precision: Option<String>,
    memory_limit: Option<usize>,
    mode: Option<String>,
    seed: Option<u64>,
    label_smoothing: Option<f64>,
    class_weights: Option<Vec<f64>>,
    class_axis: Option<isize>,
    row_weights: Option<bool>,
    eikonal: Option<f64>,
    normals: Option<bool>,
    parameter_gradients: Option<bool>,
    kernels_for: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct GivenTraining {
    optimizer: Optimizer,
    lr: f64,
    momentum: Option<f64>,
    betas: Option<[f64; 2]>,
    epsilon: Option<f64>,
    weight_decay: Option<f64>,
    clip_norm: Option<f64>,
    cosine_steps: Option<u64>,
    warmup_steps: Option<u64>,
    average: Option<f64>,
    groups: Option<Vec<GivenGroup>>,
    sparse: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct GivenGroup {
    pattern: String,
    rate_factor: Option<f64>,
    weight_decay: Option<f64>,
}

fn parsed<T: serde::de::DeserializeOwned>(json: &str) -> Result<T> {
    // By way of a value, so that the message has no place in a text that the user never wrote.
    serde_json::from_str(json)
        .and_then(serde_json::from_value)
        .map_err(|cause| Error::Usage(format!("a setting is wrong: {cause}")))
}

fn chosen<T: Copy>(what: &str, name: Option<String>, choices: [(&str, T); 2]) -> Result<Option<T>> {
    let find = |name: String| {
        let unknown = || {
            Error::Usage(format!(
                "unknown {what} \"{name}\"; there are {} and {}",
                choices[0].0, choices[1].0
            ))
        };
        choices.iter().find(|(own, _)| *own == name).map(|&(_, choice)| choice).ok_or_else(unknown)
    };
    name.map(find).transpose()
}

pub fn options(json: &str) -> Result<Options> {
    let given: GivenOptions = parsed(json)?;
    let mut options =
        Options::new(given.loss.map_or(Ok(Loss::OutputGradient), |name| name.parse())?, given.batch);
    options.schedule = chosen(
        "schedule",
        given.schedule,
        [("neumann", Schedule::Neumann), ("substitution", Schedule::Substitution)],
    )?;
    options.mode = given.mode.map(|name| name.parse()).transpose()?.unwrap_or_default();
    options.precision = given.precision.map(|name| name.parse()).transpose()?.unwrap_or_default();
    (options.terms, options.last_layers, options.memory_limit) =
        (given.terms, given.last_layers, given.memory_limit);
    options.kernels_for = given.kernels_for.map(|name| name.parse()).transpose()?;
    options.parameters = given.parameters.unwrap_or_default();
    options.input_gradient = given.input_gradient.unwrap_or_default();
    options.seed = given.seed.unwrap_or_default();
    options.label_smoothing = given.label_smoothing.unwrap_or_default();
    options.class_weights = given.class_weights.unwrap_or_default();
    options.class_axis = given.class_axis;
    options.row_weights = given.row_weights.unwrap_or_default();
    options.normal_loss = given.eikonal.map(NormalLoss::Eikonal);
    options.normals = given.normals.unwrap_or_default();
    options.parameter_gradients = given.parameter_gradients.unwrap_or(true);
    Ok(options)
}

pub fn training(json: &str) -> Result<Training> {
    let given: GivenTraining = parsed(json)?;
    let misplaced = match given.optimizer {
        Optimizer::Sgd if given.betas.is_some() || given.epsilon.is_some() => Some("betas and epsilon go with adam or adamw"),
        Optimizer::Adam | Optimizer::AdamW if given.momentum.is_some() => Some("momentum goes with sgd"),
        _ => None,
    };
    if let Some(rule) = misplaced {
        return Err(Error::Usage(rule.to_owned()));
    }
    let mut training = Training::new(given.optimizer, given.lr);
    training.momentum = given.momentum.unwrap_or(training.momentum);
    training.betas = given.betas.unwrap_or(training.betas);
    training.epsilon = given.epsilon.unwrap_or(training.epsilon);
    training.weight_decay = given.weight_decay.unwrap_or(training.weight_decay);
    training.warmup_steps = given.warmup_steps.unwrap_or_default();
    (training.clip_norm, training.cosine_steps, training.average) =
        (given.clip_norm, given.cosine_steps, given.average);
    training.sparse = given.sparse.unwrap_or_default();
    for GivenGroup { pattern, rate_factor, weight_decay } in given.groups.unwrap_or_default() {
        let mut group = ParameterGroup::new(pattern);
        (group.rate_factor, group.weight_decay) = (rate_factor.unwrap_or(1.0), weight_decay);
        training.groups.push(group);
    }
    Ok(training)
}
