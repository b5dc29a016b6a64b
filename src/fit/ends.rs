//! What a new model or a new head must take and give, to suit a data set.

use super::scaling::Scaling;
use crate::data::dataset::Dataset;
use crate::data::inputs::InputRows;
use crate::data::schema::Schema;
use crate::data::targets::classifies;
use crate::model::Model;
use crate::system::loss::Loss;

/// A model that has been made to suit a data set.
pub(crate) struct Shaped {
    pub model: Model,
    /// The parameters of a new head.
    pub head: Vec<String>,
    /// Whether it got constants that scale its inputs or its output.
    pub is_scaled: bool,
}

/// What a model takes and gives.
#[derive(Clone, Debug)]
pub(crate) struct Ends {
    pub input: End,
    pub output: End,
}

#[derive(Clone, Debug)]
pub(crate) struct End {
    /// The shape of a row.
    pub shape: Vec<usize>,
    /// Between the data's units and those of the layers.
    pub scaling: Option<Scaling>,
}

impl End {
    pub(crate) fn plain(shape: Vec<usize>) -> Self {
        Self { shape, scaling: None }
    }

    /// This end, unless a recipe's key asks for another size.
    pub(crate) fn sized(self, size: Option<usize>) -> Self {
        size.filter(|&size| self.shape != [size]).map_or(self, |size| Self::plain(vec![size]))
    }
}

impl Dataset {
    /// The rows that a recipe's model must take and give for this data.
    pub(crate) fn ends(&self) -> Ends {
        let row = |shape: &[usize]| if shape.is_empty() { vec![1] } else { shape.to_vec() };
        let mut output = row(self.target.shape().get(1..).unwrap_or_default());
        // A wider target is one-hot, and so as wide as the output already.
        if self.loss == Loss::CrossEntropy && output == [1] {
            output = vec![self.class_count()];
        }
        Ends { input: End::plain(row(self.input.row_shape())), output: End::plain(output) }
    }

    /// The same, with the scaling that standardises a table's quantities and a regression's targets.
    pub(crate) fn standardised_ends(&self, scales_arrays: bool) -> Ends {
        let mut ends = self.ends();
        let Schema { columns, features, .. } = &self.schema;
        if let (Some(InputRows::Array(table)), Some(_)) = (self.input.main(), columns) {
            let inputs = features.iter().flatten().flat_map(|feature| feature.inputs(""));
            let quantities = inputs.map(|(_, is_quantity)| is_quantity).chain(std::iter::repeat(true));
            ends.input.scaling =
                Some(Scaling::of(table).only(&Vec::from_iter(quantities.take(ends.input.shape[0]))));
        }
        ends.output.scaling = self.target_scaling(scales_arrays);
        ends
    }

    /// A table's targets are scaled column by column. An array's may be pixels, and are scaled as one.
    pub(crate) fn target_scaling(&self, scales_arrays: bool) -> Option<Scaling> {
        match &self.schema.targets {
            _ if classifies(self.loss) || self.target.values().is_empty() => None,
            Some(_) => Some(Scaling::of(&self.target)),
            None => Scaling::if_extreme(&self.target).filter(|_| scales_arrays),
        }
    }

    /// The outputs that a new last layer needs, where they lie along this axis of an output row of this rank.
    pub(crate) fn head_width(&self, axis: usize, rank: usize) -> usize {
        let row = self.ends().output.shape;
        match self.loss {
            Loss::CrossEntropy if row.len() < rank => self.class_count(),
            _ if row.len() < rank => 1,
            _ => row[axis],
        }
    }

    /// For targets that are class numbers.
    fn class_count(&self) -> usize {
        (self.target.values().iter().copied().fold(1.0, f32::max) as usize).saturating_add(1)
    }
}
