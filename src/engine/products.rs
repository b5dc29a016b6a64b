//! A solver's products of a Jacobian or a Hessian with a direction.

use crate::base::wait::blocking;
use crate::base::{Array, Arrays, Error, Result};
use crate::engine::check::Check;
use crate::engine::key::Key;
use crate::engine::options::Options;
use crate::engine::solver::{Gradients, Solver};
use crate::system::batch::{Batch, accept_inputs};
use crate::system::directions::{Along, movable};

/// Each one doubles a program, or more.
const MOST_DIRECTIONS: usize = 3;

impl Solver {
    /// J·v: how fast each output changes while the parameters and inputs do at the rates in `direction`. That has
    /// arrays under their names, and those that it leaves out stand still. Each new set of names is compiled for.
    ///
    /// Dropout has the masks of the last gradients.
    pub fn jacobian_product(&mut self, inputs: &Arrays, direction: &Arrays) -> Result<Arrays> {
        blocking(self.jacobian_product_async(inputs, direction))
    }

    /// [`jacobian_product`](Self::jacobian_product) as a future, for [a browser](crate#in-a-browser).
    pub async fn jacobian_product_async(&mut self, inputs: &Arrays, direction: &Arrays) -> Result<Arrays> {
        let (graph, inputs) = self.variants.graph_for(inputs)?;
        let rows = accept_inputs(&graph, &inputs)?;
        let nodes = graph.outputs.iter().map(|output| &graph.nodes[output.node]);
        let lens =
            nodes.map(|node| node.shape.iter().product::<usize>() * if node.batched { rows } else { 1 });
        let targets = lens.map(|len| Array::from_fn([len], |_| 0.0)).collect();
        let along = Along { outputs_only: true, ..Along::default() };
        let Key { graph, goals, .. } = Key::for_every_output(graph);
        let batch = Batch { goals, graph, inputs, targets, along, rows };
        let batch = moved(&self.variants.options, batch, std::slice::from_ref(direction))?;
        Ok(Gradients::split(self.solve(&batch).await?)?.0)
    }

    /// H·v: likewise how fast the gradients change. The loss is the batch's own.
    ///
    /// ```
    /// # use nilgrad::{Array, Arrays, Builder, Device, Loss, Options, Solver};
    /// let mut b = Builder::new(0);
    /// let x = b.input("x", &[1]);
    /// let y = b.linear("fc", x, 1);
    /// let mut solver = Solver::new(&Device::auto()?, &b.finish(y)?, &Options::new(Loss::Mse, 1))?;
    ///
    /// // The loss is (3w + b − 1)².
    /// let (x, y) = (Array::new([1, 1], [3.0])?, Array::new([1, 1], [1.0])?);
    /// let direction = Arrays::new().with("fc.weight", Array::new([1, 1], [1.0])?);
    /// let product = solver.hessian_product(&x.into(), &y.into(), &direction)?;
    /// assert_eq!(product.get("fc.weight").map(Array::values), Some(&[18.0][..]));
    /// # Ok::<(), nilgrad::Error>(())
    /// ```
    pub fn hessian_product(
        &mut self,
        inputs: &Arrays,
        targets: &Arrays,
        direction: &Arrays,
    ) -> Result<Gradients> {
        blocking(self.hessian_product_async(inputs, targets, direction))
    }

    /// [`hessian_product`](Self::hessian_product) as a future, for [a browser](crate#in-a-browser).
    pub async fn hessian_product_async(
        &mut self,
        inputs: &Arrays,
        targets: &Arrays,
        direction: &Arrays,
    ) -> Result<Gradients> {
        let batch = moved(
            &self.variants.options,
            self.variants.batch(inputs, targets)?,
            std::slice::from_ref(direction),
        )?;
        Ok(Gradients::split(self.solve(&batch).await?)?.1)
    }

    /// Like [`Solver::check`], for both products. The Jacobian's are those of the outputs that have a target.
    pub fn check_products(&mut self, inputs: &Arrays, targets: &Arrays, direction: &Arrays) -> Result<Check> {
        let batch = moved(
            &self.variants.options,
            self.variants.batch(inputs, targets)?,
            std::slice::from_ref(direction),
        )?;
        blocking(self.check_batch(batch))
    }
}

/// The batch with these directions.
pub(super) fn moved(options: &Options, mut batch: Batch, directions: &[Arrays]) -> Result<Batch> {
    options.allow_tangents()?;
    if !(1..=MOST_DIRECTIONS).contains(&directions.len()) {
        return Err(Error::Options(format!(
            "that is a derivative of order {}, and those of order 2 to {} can be taken",
            directions.len() + 1,
            MOST_DIRECTIONS + 1
        )));
    }
    let graph = batch.graph.clone();
    for direction in directions {
        let mut arrays = Vec::from_iter(direction.iter());
        arrays.sort_by_key(|&(name, _)| name);
        if arrays.is_empty() {
            return Err(Error::Data("the direction has no array".to_owned()));
        }
        for (name, array) in &arrays {
            let node = &graph.nodes[movable(&graph, name)?];
            batch.add(&format!("the direction of \"{name}\""), array, (&node.shape, node.batched))?;
        }
        batch.along.directions.push(arrays.into_iter().map(|(name, _)| name.to_owned()).collect());
    }
    Ok(batch)
}
