//! GridSample, as a look-up of each point's neighbours, and AffineGrid.

use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::rows::across;
use crate::model::onnx::value::{Lowered, OnnxValue, require};

/// The parameter of Keys' cubic kernel.
const CUBIC: f64 = -0.75;

/// One axis of the image.
struct Axis {
    len: f64,
    align_corners: bool,
    padding: &'static str,
}

/// Works on the axes [images, channels, one of taps for each axis of the image, points].
pub(super) fn grid_sample(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let grid = call.input(1)?;
    let shape = lowering.full_shape(x);
    let points = lowering.full_shape(grid);
    let axes = x.rank().saturating_sub(2);
    require(
        axes > 0 && points.len() == shape.len() && points[axes + 1] == axes && points[0] == shape[0],
        || format!("a grid of shape {:?} does not fit the shape {:?}", grid.shape, x.shape),
    )?;
    let inner = Vec::from_iter(1..x.rank());
    let x = across(x, &inner)?;
    let grid = across(grid, &inner)?;
    let mode =
        call.choice("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"])?.trim_start_matches("bi");
    let padding = call.choice("padding_mode", &["zeros", "border", "reflection"])?;
    let count = points[1..=axes].iter().product();

    let mut index = OnnxValue::scalar(x.element_type, 0.0);
    let mut weight = OnnxValue::scalar(x.element_type, 1.0);
    for (number, &len) in shape[2..].iter().enumerate() {
        let axis = Axis { len: len as f64, align_corners: call.flag("align_corners", false)?, padding };
        let coordinate = lowering.part(&grid, axes + 1, axes - 1 - number, 1)?;
        let coordinate =
            lowering.reshape(&coordinate, [vec![shape[0]], vec![1; axes + 1], vec![count]].concat())?;
        let (taps, shares) = axis.taps(lowering, mode, &coordinate, axes - number)?;
        let outer = lowering.scaled(&index, axis.len)?;
        index = lowering.map("Add", [&outer, &taps])?;
        weight = lowering.map("Mul", [&weight, &shares])?;
    }
    let table =
        lowering.reshape(&x, [&shape[..2], &vec![1; axes], &[shape[2..].iter().product()]].concat())?;
    let neighbours = lowering.look_up(&table, axes + 2, &index)?;
    let weighted = lowering.map("Mul", [&neighbours, &weight])?;
    let sums = lowering.sum(&weighted, &Vec::from_iter(2..axes + 2))?;
    lowering.reshape(&sums, [&shape[..2], &points[1..=axes]].concat())
}

impl Axis {
    /// Each point's neighbours and their weights, on an axis that has `trailing` others after it.
    fn taps(
        &self,
        l: &mut Lowering,
        mode: &str,
        coordinate: &OnnxValue,
        trailing: usize,
    ) -> Lowered<(OnnxValue, OnnxValue)> {
        let stretched = l.scaled(coordinate, (self.len - f64::from(self.align_corners)) / 2.0)?;
        let mut place = l.with("Add", &stretched, (self.len - 1.0) / 2.0)?;
        if mode != "cubic" {
            place = self.padded(l, &place)?;
        }
        let (taps, mut weights) = if mode == "nearest" {
            (l.map("Round", [&place])?, OnnxValue::scalar(place.element_type, 1.0))
        } else {
            // Each tap's weight is a polynomial in the place within its cell.
            let a = CUBIC;
            let polynomials: &[&[f64]] = match mode {
                "linear" => &[&[-1.0, 1.0], &[1.0, 0.0]],
                _ => &[
                    &[a, a + 2.0, -a - 2.0, -a],
                    &[-2.0 * a, -a - 3.0, 2.0 * a + 3.0, a],
                    &[a, 0.0, -a, 0.0],
                    &[0.0, 1.0, 0.0, 0.0],
                ],
            };
            let cell = l.map("Floor", [&place])?;
            let within = l.map("Sub", [&place, &cell])?;
            let offsets = l.numbers(1.0 - polynomials.len() as f64 / 2.0, polynomials.len(), trailing)?;
            let factors = |power: usize| {
                OnnxValue::plain(
                    place.element_type,
                    offsets.shape.clone(),
                    polynomials[power].iter().copied(),
                )
            };
            let mut weights = factors(0);
            for power in 1..polynomials.len() {
                let raised = l.map("Mul", [&weights, &within])?;
                weights = l.map("Add", [&raised, &factors(power)])?;
            }
            let taps = l.map("Add", [&cell, &offsets])?;
            (if mode == "cubic" { self.padded(l, &taps)? } else { taps }, weights)
        };
        let inside = self.clipped(l, &taps)?;
        let is_inside = l.map("Equal", [&inside, &taps])?;
        weights = l.map("Mul", [&weights, &is_inside])?;
        Ok((inside, weights))
    }

    fn clipped(&self, lowering: &mut Lowering, place: &OnnxValue) -> Lowered {
        let [low, high] = [0.0, self.len - 1.0].map(|bound| OnnxValue::scalar(place.element_type, bound));
        lowering.map("Clip", [place, &low, &high])
    }

    /// Where a place outside the image leads, unless it reads zeros.
    fn padded(&self, lowering: &mut Lowering, place: &OnnxValue) -> Lowered {
        let (low, span) = if self.align_corners { (0.0, self.len - 1.0) } else { (-0.5, self.len) };
        match self.padding {
            "zeros" => Ok(place.clone()),
            "reflection" if span > 0.0 => {
                // The distance from the nearest image of the lower edge.
                let from_edge = lowering.with("Sub", place, low)?;
                let periods = lowering.scaled(&from_edge, 0.5 / span)?;
                let nearest = lowering.map("Round", [&periods])?;
                let edge = lowering.scaled(&nearest, 2.0 * span)?;
                let signed = lowering.map("Sub", [&from_edge, &edge])?;
                let distance = lowering.map("Abs", [&signed])?;
                let mirrored = lowering.with("Add", &distance, low)?;
                self.clipped(lowering, &mirrored)
            }
            _ => self.clipped(lowering, place),
        }
    }
}

pub(super) fn affine_grid(lowering: &mut Lowering, call: &Call) -> Lowered {
    let theta = call.input(0)?;
    let size = call.per_axis(1)?;
    let lens = Vec::from_iter(size.iter().skip(2).map(|len| len.value as usize));
    require(
        theta.rank() == 3 && theta.shape[1..] == [lens.len(), lens.len() + 1] && !lens.contains(&0),
        || format!("matrices of shape {:?} do not fit the size {lens:?}", theta.shape),
    )?;
    let count = lens.iter().fold(1_usize, |count, &len| count.saturating_mul(len));
    lowering.reserve(count.saturating_mul(lens.len() + 1))?;
    let margin = f64::from(call.flag("align_corners", false)?);
    let point = |mut number: usize| {
        let coordinate = move |&len: &usize| {
            let index = number % len;
            number /= len;
            if len == 1 { 0.0 } else { (2.0 * index as f64 + 1.0 - len as f64) / (len as f64 - margin) }
        };
        lens.iter().rev().map(coordinate).chain([1.0])
    };
    let points =
        OnnxValue::plain(theta.element_type, vec![count, lens.len() + 1], (0..count).flat_map(point));
    // As a sum of products, so that the points do not count as a layer's weights.
    let points = lowering.new_axis(&points, 1)?;
    let theta = lowering.new_axis(theta, 1)?;
    let products = lowering.map("Mul", [&theta, &points])?;
    let moved = lowering.sum(&products, &[3])?;
    lowering.regroup(&moved, 1..4, &[&lens[..], &[lens.len()]].concat())
}
