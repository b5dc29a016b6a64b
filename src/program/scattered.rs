//! Sums by index, such as a table's gradient. A GPU adds in fixed point, so the terms are measured in a unit first.

use super::formula::OVERFLOW;
use super::{Location, Over, View, Writer};

/// A unit lies between these, so that its reciprocal is a normal number too.
const UNITS: [f64; 2] = [1e-37, 1e37];

/// `values` added into a result with `dims`, at `index` along an axis, and over the rows if `rows`.
#[derive(Clone)]
pub(crate) struct Scattered {
    pub dims: Vec<usize>,
    pub axis: usize,
    pub rows: bool,
    pub values: View,
    pub index: View,
    /// A magnitude that no value exceeds, as the unit of all. Without one, the values that one index brings together
    /// get their own: a power of two just above the largest.
    pub peak: Option<View>,
}

impl Scattered {
    pub fn new(dims: &[usize], (axis, rows): (usize, bool), values: &View, index: &View) -> Self {
        Self { dims: dims.to_vec(), axis, rows, values: values.clone(), index: index.clone(), peak: None }
    }

    /// Writes the sums. Fixed point has no infinity and no NaN, so a sum beyond its range is made one by its unit.
    pub fn sum(self, w: &mut Writer) -> View {
        let axis = [self.axis];
        let values = &self.values;
        let index = &self.index;
        let over = Over::sum(&axis).and_rows(self.rows);
        let sums = if let Some(peak) = &self.peak {
            let unit = w.map(&[peak], |v| v[0].max(UNITS[0]).min(UNITS[1]));
            let scaled = w.map(&[values, &unit], |v| v[0] / v[1]);
            let sums = w.scatter(&self.dims, over, &scaled, index);
            w.map(&[&sums, &unit], |v| v[0] * v[1] + v[1].below(UNITS[1]).select(0.0, v[1] * OVERFLOW))
        } else {
            let unit = self.own_units(w);
            let (first, stride) = w.table(&unit, self.axis);
            let scaled = w.map(&[values, &first, index], |v| v[0] / v[1].lookup(stride, v[2]));
            let sums = w.scatter(&self.dims, over, &scaled, index);
            w.map(&[&sums, &unit], |v| v[0] * v[1])
        };
        w.scattered.extend(sums.read.tensor.map(|tensor| (tensor, (sums.clone(), self.clone()))));
        // The tangents of the values are of another size, and so need units of their own.
        w.set_tangent(&sums, move |w, tangents| {
            let values = tangents.of(&self.values)?;
            let peak = self.peak.as_ref().map(|_| w.peak(std::slice::from_ref(&values)));
            Some(Self { values, peak, ..self.clone() }.sum(w))
        });
        sums
    }

    fn own_units(&self, w: &mut Writer) -> View {
        let shares_unit = |other: &usize| *other != self.axis && self.index.dims[*other] == 1;
        let together = Vec::from_iter((0..self.dims.len()).filter(shares_unit));
        let mut units = self.dims.clone();
        together.iter().for_each(|&axis| units[axis] = 1);
        let sizes = w.fold(Over::max(&together), &[&self.values], |v| v[0].magnitude());
        let peak = w.scatter(&units, Over::max(&[self.axis]).and_rows(self.rows), &sizes, &self.index);
        w.map(&[&peak], |v| v[0].below(UNITS[1]).select(2.0 * v[0].max(UNITS[0]).binade(), f64::NAN))
    }
}

impl Writer {
    /// If what has been stored at `location` is such a sum and `suits`, leaves it unstored and returns its terms.
    pub fn take_scattered(
        &mut self,
        location: Location,
        suits: impl Fn(&Self, &Scattered) -> bool,
    ) -> Option<Scattered> {
        let tensor = self.program.tensors.iter().position(|tensor| tensor.location == Some(location))?;
        let (_, terms) =
            self.scattered.get(&tensor).filter(|(sums, terms)| sums.is_contiguous() && suits(self, terms))?;
        self.program.tensors[tensor].location = None;
        Some(terms.clone())
    }
}
