//! Standardising a table's columns inside a model, so that the saved file takes the raw numbers.

use crate::base::Array;
use crate::graph::{Graph, Op};
use crate::model::builder::{Builder, Value};

/// The mean and the standard deviation of each column.
#[derive(Clone, Debug)]
pub(crate) struct Scaling {
    pub mean: Array,
    /// 1 for a column that does not vary.
    pub deviation: Array,
}

impl Scaling {
    /// Measures a table of `[rows, columns]`, or a single column.
    pub(crate) fn of(table: &Array) -> Self {
        let rows = table.rows() as f64;
        let width = table.values().len() / table.rows();
        let means = |term: &dyn Fn(usize, f64) -> f64| {
            let mut sums = vec![0.0; width];
            for row in table.values().chunks(width) {
                row.iter().enumerate().for_each(|(at, &value)| sums[at] += term(at, value.into()));
            }
            Vec::from_iter(sums.into_iter().map(|sum| sum / rows))
        };
        let mean = means(&|_, value| value);
        let variance = means(&|at, value| (value - mean[at]).powi(2));
        let deviation = |at: usize| Some(variance[at].sqrt() as f32).filter(|size| size.is_normal());
        Self {
            mean: Array::from_fn([width], |at| mean[at] as f32),
            deviation: Array::from_fn([width], |at| deviation(at).unwrap_or(1.0)),
        }
    }

    /// The same, but that the columns which are not `chosen` stay as they are.
    pub(crate) fn only(&self, chosen: &[bool]) -> Self {
        let or = |all: &Array, plain| {
            Array::from_fn(all.shape(), |at| if chosen[at] { all.values()[at] } else { plain })
        };
        Self { mean: or(&self.mean, 0.0), deviation: or(&self.deviation, 1.0) }
    }

    /// One for all the values, unless they are of about the size that a new layer gives.
    pub(crate) fn if_extreme(values: &Array) -> Option<Self> {
        let all = Self::of(&values.reshape([values.values().len()]).ok()?);
        let mean = all.mean.values()[0];
        let deviation = all.deviation.values()[0];
        (!(0.1..10.0).contains(&deviation) || mean.abs() > 10.0).then_some(all)
    }

    /// The deviation, in a graph that ends as [`Scaling::restore`] does.
    pub(crate) fn units_of(graph: &Graph) -> Option<Array> {
        let with_constant =
            |node: usize, name: &str| match (&graph.nodes[node].op, &graph.nodes[node].operands[..]) {
                (Op::Elementwise(function, _), &[x, constant]) if function.name == name => {
                    match &graph.nodes[constant].op {
                        Op::Constant(values) => Some((x, values.clone())),
                        _ => None,
                    }
                }
                _ => None,
            };
        let last = &graph.nodes[graph.output()];
        let is_reshaped = matches!(last.op, Op::Reshape(_));
        let (spread, _) = with_constant(if is_reshaped { last.operands[0] } else { graph.output() }, "Add")?;
        let (_, units) = with_constant(spread, "Mul")?;
        let fits = graph.outputs.len() == 1 && (!is_reshaped || units.values().len() == 1);
        (fits && units.values().iter().all(|&unit| unit > 0.0)).then_some(units)
    }

    /// (x − mean) / deviation.
    pub(crate) fn standardise(&self, b: &mut Builder, x: Value) -> Value {
        let [mean, deviation] = self.constants(b);
        let centred = b.sub(x, mean);
        b.op("Div", &[centred, deviation], &[])
    }

    /// y · deviation + mean.
    pub(crate) fn restore(&self, b: &mut Builder, y: Value) -> Value {
        let [mean, deviation] = self.constants(b);
        let spread = b.mul(y, deviation);
        b.add(spread, mean)
    }

    fn constants(&self, b: &mut Builder) -> [Value; 2] {
        [&self.mean, &self.deviation].map(|values| b.constant(values.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_column_is_measured_and_a_constant_one_is_only_centred() {
        let scaling = Scaling::of(&Array::new([2, 3], [1.0, 0.1, -3e38, 5.0, 0.1, 3e38]).unwrap());
        assert_eq!(scaling.mean.values(), [3.0, 0.1, 0.0]);
        assert_eq!(scaling.deviation.values(), [2.0, 1.0, 3e38]);
    }
}
