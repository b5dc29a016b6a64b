//! A loss with its adjustments: smoothed labels, weights of classes, and the units of a regression's step.

use super::classes::OutputReading;
use super::loss::{Form, IGNORED, Loss, mean, soft_cross_entropy};
use crate::base::{Array, Error, Result};
use crate::program::{View, Writer};

#[derive(Clone, Debug)]
pub(crate) struct Criterion {
    pub loss: Loss,
    /// The share of each label that is spread over all classes.
    pub smoothing: f64,
    /// For each class; none where all count alike.
    pub weights: Vec<f64>,
    /// What the output is measured in for the gradient's sake. The loss itself stays as it is.
    pub units: Option<Array>,
    /// The axis of the classes, where the caller names it.
    pub class_axis: Option<isize>,
    pub reading: OutputReading,
}

impl Criterion {
    /// Checks the adjustments against an output with these axes.
    pub(super) fn validate(&self, form: Form, output: &[usize]) -> Result<()> {
        let Self { loss, smoothing, weights, .. } = self;
        let classes = form.axis().map_or(2, |axis| output[axis]);
        let is_weight = |weight: &f64| (0.0..1e30).contains(weight);
        Err(Error::Options(if !(0.0..1.0).contains(smoothing) {
            format!("the label smoothing is {smoothing}, but must be from 0 to below 1")
        } else if self.is_tempered() && !loss.classifies() {
            format!("label smoothing and class weights go with cross-entropy or bce, not {loss}")
        } else if self.class_axis.is_some() && *loss != Loss::CrossEntropy {
            format!("a class axis goes with cross-entropy, not {loss}")
        } else if !weights.is_empty() && weights.len() != classes {
            format!("there are {} class weights, but {classes} classes", weights.len())
        } else if !weights.iter().all(is_weight) || !weights.is_empty() && weights.iter().sum::<f64>() == 0.0
        {
            "a class weight must be 0 or more, and one of them above 0".to_owned()
        } else {
            return Ok(());
        }))
    }

    fn is_tempered(&self) -> bool {
        self.smoothing > 0.0 || !self.weights.is_empty()
    }

    /// Whether what the mean divides by depends on the labels.
    pub fn counts_labels(&self, form: Form) -> bool {
        form.ignores() || matches!(form, Form::Classes { .. }) && !self.weights.is_empty()
    }

    /// What the mean divides by, as in PyTorch: the labels that are not ignored, each with its class's weight.
    pub fn mass(&self, form: Form, target: &Array) -> f64 {
        if !self.counts_labels(form) {
            return form.terms(target.shape()) as f64;
        }
        let labels = target.values().iter().filter(|&&label| label != IGNORED);
        labels.map(|&label| self.weights.get(label as usize).unwrap_or(&1.0)).sum()
    }

    /// What turns the mean over all of these labels into the right one.
    pub fn scale(&self, form: Form, target: &Array) -> f32 {
        match self.mass(form, target) {
            0.0 => 0.0,
            mass => (form.terms(target.shape()) as f64 / mass) as f32,
        }
    }

    /// Each class's weight.
    pub(super) fn load_weights(&self, w: &mut Writer, classes: usize) -> View {
        let weight = |class: usize| self.weights.get(class).map_or(1.0, |&weight| weight as f32);
        constant(w, &Array::from_fn([classes], weight))
    }

    pub(super) fn load_units(&self, w: &mut Writer) -> Option<View> {
        self.units.as_ref().map(|units| constant(w, units))
    }

    /// Like [`Loss::write`].
    pub(super) fn write(
        &self,
        w: &mut Writer,
        form: Form,
        [output, target]: [&View; 2],
        scale: Option<&View>,
    ) -> (View, View) {
        w.label = "loss".into();
        match form.axis() {
            Some(axis) if self.is_tempered() => {
                let shares = self.shares(w, form, (&output.dims, axis), target, scale);
                soft_cross_entropy(w, output, &shares, axis)
            }
            None if self.is_tempered() => self.two_classes(w, [output, target]),
            _ => {
                let (terms, seed) = self.loss.write(w, form, output, target, scale);
                let Some(units) = self.load_units(w).filter(|_| !self.loss.is_relative()) else {
                    return (terms, seed);
                };
                let seed = w.map(&[&seed, &units, output, target], |v| match self.loss {
                    Loss::Mse => v[0] / v[1] / v[1],
                    Loss::Huber => mean(((v[2] - v[3]) / v[1]).max(-1.0).min(1.0), target.len()) / v[1],
                    _ => v[0] / v[1],
                });
                (terms, seed)
            }
        }
    }

    /// What each class counts for at each label: weight · ((1 − ε) · target + ε / classes).
    fn shares(
        &self,
        w: &mut Writer,
        form: Form,
        (dims, axis): (&[usize], usize),
        target: &View,
        scale: Option<&View>,
    ) -> View {
        let weights = self.load_weights(w, dims[axis]).placed(dims, |_| axis);
        let index = View::index(dims, axis);
        let spread = self.smoothing / dims[axis] as f64;
        w.map(&Vec::from_iter([target, &index, &weights].into_iter().chain(scale)), |v| {
            let unsmoothed = if matches!(form, Form::Shares { .. }) { v[0] } else { v[0].equals(v[1]) };
            let share = v[2] * (unsmoothed * (1.0 - self.smoothing) + spread);
            v.get(3).map_or(share, |&scale| v[0].equals(f64::from(IGNORED)).select(0.0, share * scale))
        })
    }

    /// bce. The weights multiply its two terms, as PyTorch's `pos_weight` does the second.
    fn two_classes(&self, w: &mut Writer, [output, target]: [&View; 2]) -> (View, View) {
        let [no, yes] = [0, 1].map(|class| self.weights.get(class).copied().unwrap_or(1.0));
        let smoothed = w.map(&[target], |v| v[0] * (1.0 - self.smoothing) + self.smoothing / 2.0);
        let pair = [output, &smoothed];
        let count = target.len();
        (
            w.map(&pair, |v| {
                mean(yes * v[1] * (-v[0]).softplus() + no * (1.0 - v[1]) * v[0].softplus(), count)
            }),
            w.map(&pair, |v| {
                mean(no * (1.0 - v[1]) * v[0].sigmoid() - yes * v[1] * (-v[0]).sigmoid(), count)
            }),
        )
    }
}

fn constant(w: &mut Writer, values: &Array) -> View {
    let location = w.program.add_constant(values);
    w.load(location, values.shape())
}
