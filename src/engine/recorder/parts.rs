//! The results that an app can take, and the weights that it can replace.

use super::script::{NO_INPUT, Script, refusal};
use crate::backend::gpu::{Recorded, Stretch};
use crate::base::{Error, Result};
use crate::engine::export::layout;
use crate::graph::NodeId;
use crate::program::Location;
use crate::program::banks::padded_len;

/// A result on the device, for [`Recorder::copy`] and [`Recorder::read`].
///
/// [`Recorder::copy`]: crate::Recorder::copy
/// [`Recorder::read`]: crate::Recorder::read
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part<'a> {
    /// The output, after [`forward`](crate::Recorder::forward); of several, the first.
    Output,
    /// The loss, after [`gradients`](crate::Recorder::gradients) or a step. With
    /// [`Loss::OutputGradient`](crate::Loss) it is not the app's own: see [`read_buffer`](crate::Recorder::read_buffer).
    Loss,
    /// The gradient of the parameter or the input of this name, likewise.
    Gradient(&'a str),
    /// The input's gradient, likewise, if [`Options::input_gradient`](crate::Options) is set.
    InputGradient,
    /// The present values of the parameter of this name.
    Parameter(&'a str),
    /// All parameters, as [`Wgsl::weights`](crate::Wgsl::weights) has them.
    Weights,
    /// A [`Predictor`](crate::Predictor)'s output of this name.
    NamedOutput(&'a str),
    /// For each row, the gradient of its first output value with respect to the input. A predictor has it with
    /// [`Options::normals`](crate::Options), and the others with a [`NormalLoss`](crate::NormalLoss).
    Normals,
}

impl Script<'_> {
    /// Where a result lies, and its shape.
    pub fn locate(&self, part: Part, recorded: Recorded) -> Result<(Vec<Stretch>, Vec<usize>)> {
        let require = |exists: bool, why: &str| if exists { Ok(()) } else { Err(refusal(why)) };
        let has_output =
            || require(recorded.output, "this input has no output yet; call Recorder::forward first");
        let solved = || {
            let system = self.system()?;
            require(
                recorded.gradients,
                "this input has no loss or gradients yet; call Recorder::gradients or step first",
            )
            .map(|()| system)
        };
        let summed = |at: Location| Location {
            slot: self.totals.map_or(at.slot, |totals| totals.slot(at.slot)),
            ..at
        };
        let single = |from: Location, shape: Vec<usize>| {
            Ok((vec![Stretch::first(from, shape.iter().product())], shape))
        };
        self.require_plain(part)?;
        let port = match part {
            Part::Weights => {
                return Ok((
                    self.all_weights().map(|(_, stretch)| stretch).collect(),
                    vec![layout(self.graph).1],
                ));
            }
            Part::Parameter(name) => {
                let (node, location) = self.weights.parameter(self.graph, name)?;
                return single(location, self.graph.nodes[node].shape.clone());
            }
            Part::Loss => return single(summed(solved()?.loss), Vec::new()),
            Part::Output => self.forward().and_then(|(_, port)| has_output().map(|()| port))?,
            Part::NamedOutput(name) => self.output(name).and_then(|port| has_output().map(|()| port))?,
            Part::Normals => {
                let port = self.normals().ok_or_else(|| {
                    refusal("the normals need Options::normals for a Predictor, or a NormalLoss")
                })?;
                if self.system.is_none() || self.hands_over() {
                    has_output()?
                } else {
                    solved().map(drop)?
                }
                port
            }
            Part::InputGradient => {
                let first = solved()?.input_gradients.first();
                &first.ok_or_else(|| refusal("the input's gradient needs Options::input_gradient"))?.1
            }
            Part::Gradient(name) => match solved()?.input_gradient(name) {
                Some(port) => port,
                None => {
                    let (node, location) = self.gradient(name)?;
                    return single(summed(location), self.graph.nodes[node].shape.clone());
                }
            },
        };
        single(summed(port.location()), port.shape(recorded.rows.ok_or_else(|| refusal(NO_INPUT))?))
    }

    /// Refuses weights that the device does not hold in `f32`.
    fn require_plain(&self, part: Part) -> Result<()> {
        let mut coded = self.weights.coded.iter().map(|&node| &self.graph.nodes[node].name);
        coded.find(|name| part == Part::Weights || part == Part::Parameter(name)).map_or(Ok(()), |name| {
            Err(Error::Options(format!(
                "the device does not hold \"{name}\" in f32, since it gets no gradient"
            )))
        })
    }

    fn gradient(&self, name: &str) -> Result<(NodeId, Location)> {
        let (node, _) = self.weights.parameter(self.graph, name)?;
        if self.trainer.is_some_and(|trainer| trainer.touched.contains(&node)) {
            return Err(Error::Options(format!(
                "with Training::sparse, the gradient of \"{name}\" is never formed whole"
            )));
        }
        let location = self
            .system()?
            .wanted
            .iter()
            .find(|wanted| wanted.node == node)
            .and_then(|wanted| wanted.gradient);
        Ok((
            node,
            location
                .ok_or_else(|| Error::Options(format!("with these options, \"{name}\" gets no gradient")))?,
        ))
    }

    /// The parameters, laid out for an exported function.
    fn all_weights(&self) -> impl Iterator<Item = (NodeId, Stretch)> {
        layout(self.graph).0.into_iter().filter_map(|(node, to)| {
            let len = padded_len(&self.graph.nodes[node].shape);
            Some((node, Stretch { from: self.weights.locations[node]?, to, len }))
        })
    }

    /// Where new values of a part go. Their padding is left out, so that it stays 0.
    pub fn writable(&self, part: Part) -> Result<Vec<Stretch>> {
        if self.follows {
            return Err(refusal("this predictor reads a trainer's weights; write them through that"));
        }
        self.require_plain(part)?;
        let places = |node: NodeId, Stretch { from, to, .. }| -> Result<Vec<Stretch>> {
            let places = self.trainer.map_or(Ok(vec![from]), |trainer| trainer.writable(node))?;
            let len = self.graph.nodes[node].shape.iter().product();
            Ok(places.into_iter().map(|from| Stretch { from, to, len }).collect())
        };
        match part {
            Part::Weights => {
                Ok(self.all_weights().flat_map(|(node, stretch)| places(node, stretch)).flatten().collect())
            }
            Part::Parameter(name) => {
                let (node, location) = self.weights.parameter(self.graph, name)?;
                places(node, Stretch::first(location, 0))
            }
            _ => Err(Error::Options(format!(
                "{part:?} is a result; only Part::Parameter and Part::Weights can be written"
            ))),
        }
    }
}
