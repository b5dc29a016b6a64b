//! A predictor, a solver and a trainer each give a recorder.

use wgpu::CommandEncoder;

use super::commands::Recorder;
use super::script::{Script, refusal};
use crate::backend::device::NO_GPU;
use crate::base::Result;
use crate::engine::export::layout;
use crate::engine::predictor::Predictor;
use crate::engine::solver::Solver;
use crate::engine::train::trainer::Trainer;
use crate::engine::variants::Variant;

impl Predictor {
    /// Records inference into `encoder`.
    pub fn record<'a>(&'a mut self, encoder: &'a mut CommandEncoder) -> Result<Recorder<'a>> {
        let batch = self.variants.options.batch;
        let follows = self.variants.setup.is_some();
        let Variant { code, executable, .. } = self.variants.switch_to_first()?;
        let script = Script::new(&code.graph, &code.weights, &code.inputs, batch);
        Recorder::new(encoder, executable, Script { inference: Some(code), follows, ..script })
    }
}

impl Solver {
    /// Records gradients into `encoder`.
    pub fn record<'a>(&'a mut self, encoder: &'a mut CommandEncoder) -> Result<Recorder<'a>> {
        // The app's input replaces the one that `repeat` would find on the device.
        self.forget_batch();
        self.variants.store.weights.lend_to_app();
        let batch = self.variants.options.batch;
        let Variant { key, code, executable, .. } = self.variants.switch_to_first()?;
        if code.system.graph.nodes.iter().any(|node| node.op.has_dropout()) {
            return Err(refusal(
                "a recorded Solver would repeat dropout's masks; record a Trainer, whose steps renew them",
            ));
        }
        let script = Script::of(key, &code.system, code.totals.as_ref(), batch);
        Recorder::new(encoder, executable, Script { label_count: code.label_count.as_ref(), ..script })
    }
}

impl Trainer {
    /// Records training steps, gradients or inference into `encoder`.
    pub fn record<'a>(&'a mut self, encoder: &'a mut CommandEncoder) -> Result<Recorder<'a>> {
        if self.membership.is_some() {
            return Err(refusal("a team sums its gradients on the host, so its steps cannot be recorded"));
        }
        // The host cannot know whether the app will submit a step.
        self.waiting = None;
        let batch = self.variants.options.batch;
        let Variant { key, code, executable, .. } = self.variants.switch_to_first()?;
        let script = Script {
            inference: code.inference.as_ref(),
            label_count: code.label_count.as_ref(),
            trainer: Some(code),
            ..Script::of(key, &code.system, code.totals.as_ref(), batch)
        };
        Recorder::new(encoder, executable, script)
    }

    /// The buffer that training updates, for a function from [`Model::to_wgsl`](crate::Model::to_wgsl) to read.
    /// A large model that shares its frozen weights has none; copy [`Part::Weights`](crate::Part::Weights) instead.
    pub fn weight_buffer(&self) -> Result<&wgpu::Buffer> {
        let Variant { code, executable, .. } = self.variants.current();
        let player = executable.player().ok_or_else(|| refusal(NO_GPU))?;
        let weights = &code.system.weights;
        let slots = layout(&code.system.graph)
            .0
            .into_iter()
            .filter_map(|(node, _)| Some(weights.locations[node]?.slot));
        match weights.banks[..] {
            [bank] if slots.into_iter().all(|slot| slot == bank) => Ok(&player.buffers[bank]),
            _ => Err(refusal("the weights do not lie in one buffer; copy Part::Weights instead")),
        }
    }
}
