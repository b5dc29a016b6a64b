//! Resize and Upsample, one axis after another.

use super::pad::axes_of;
use crate::graph::Op;
use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::rows::{USES_BATCH_SIZE, across};
use crate::model::onnx::tensor::Type;
use crate::model::onnx::value::{Lowered, OnnxValue, require};

pub(super) const ATTRIBUTES: &[&str] = &[
    "antialias",
    "axes",
    "coordinate_transformation_mode",
    "cubic_coeff_a",
    "exclude_outside",
    "extrapolation_value",
    "keep_aspect_ratio_policy",
    "mode",
    "nearest_mode",
];

/// The longest axis that Resize makes. The import works out each of its places.
const LONGEST: f64 = (1 << 20) as f64;

/// The elements that one result is made of, with their weights.
type Taps = Vec<(usize, f64)>;

struct Resampling {
    mode: &'static str,
    coordinates: &'static str,
    rounding: &'static str,
    cubic: f64,
    antialias: bool,
    exclude_outside: bool,
}

pub(super) fn resize(lowering: &mut Lowering, call: &Call) -> Lowered {
    let mut x = call.input(0)?.clone();
    let axes = axes_of(&x, call.ints("axes")?)?;
    let shape = lowering.full_shape(&x);
    let method = Resampling::of(call)?;
    let by_size = call.optional(3).is_some_and(|sizes| !sizes.shape.contains(&0));
    let given = lowering.setting(
        call,
        if by_size { 3 } else { 1 + usize::from(call.opset > 10 && call.node.is("Resize")) },
    )?;
    let given = given.known().filter(|given| given.len() == axes.len());
    let given =
        given.ok_or_else(|| format!("it needs {} scales or sizes that are known at import", axes.len()))?;
    let ratios = axes.iter().zip(given).map(|(&axis, size)| size.value / shape[axis] as f64);
    let common = match call.choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])? {
        "not_larger" if by_size => ratios.reduce(f64::min),
        "not_smaller" if by_size => ratios.reduce(f64::max),
        _ => None,
    };
    for (&axis, wanted) in axes.iter().zip(given) {
        let from = shape[axis] as f64;
        let (len, scale) = match common {
            Some(scale) => ((scale * from).round(), scale),
            None if by_size => (wanted.value, wanted.value / from),
            None => ((wanted.value as f32 * from as f32).floor().into(), wanted.value),
        };
        // As in PyTorch, an axis that keeps its length is copied, whatever its scale.
        if len == from {
            continue;
        }
        x = across(&x, &[axis])?;
        if wanted.follows_batch() {
            return Err(USES_BATCH_SIZE);
        }
        require(from > 0.0 && (1.0..=LONGEST).contains(&len), || {
            format!("it cannot resize axis {axis} of {:?} to {len}; the limit is {LONGEST}", x.shape)
        })?;
        lowering.reserve((len + from) as usize)?;
        let taps =
            Vec::from_iter((0..len as usize).map(|place| method.taps(place as f64, [from, len], scale)));
        x = resample(lowering, &x, axis, &taps)?;
    }
    Ok(x)
}

impl Resampling {
    fn of(call: &Call) -> Lowered<Self> {
        let is_old = call.opset < 11 || call.node.is("Upsample");
        let modes = [
            "half_pixel",
            "pytorch_half_pixel",
            "half_pixel_symmetric",
            "align_corners",
            "asymmetric",
            "tf_half_pixel_for_nn",
        ];
        let roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"];
        Ok(Self {
            mode: call.choice("mode", &["nearest", "linear", "bilinear", "cubic"])?,
            coordinates: if is_old {
                "asymmetric"
            } else {
                call.choice("coordinate_transformation_mode", &modes)?
            },
            rounding: if is_old { "floor" } else { call.choice("nearest_mode", &roundings)? },
            cubic: call.float("cubic_coeff_a", -0.75)?,
            antialias: call.flag("antialias", false)?,
            exclude_outside: call.flag("exclude_outside", false)?,
        })
    }

    fn taps(&self, place: f64, [from, to]: [f64; 2], scale: f64) -> Taps {
        // Runtimes find the nearest element in `f32`, and their rounding decides which it is.
        let r = |value: f64| if self.mode == "nearest" { Type::F32.round(value) } else { value };
        let centre = r((place + 0.5) / r(scale));
        let source = match self.coordinates {
            "pytorch_half_pixel" | "align_corners" if to == 1.0 => 0.0,
            "half_pixel_symmetric" => r(centre - 0.5 + (from - to / scale) / 2.0),
            "align_corners" => r(r(place * (from - 1.0)) / (to - 1.0)),
            "asymmetric" => r(place / r(scale)),
            "tf_half_pixel_for_nn" => centre,
            _ => r(centre - 0.5),
        };
        let inside = |index: f64| index.clamp(0.0, from - 1.0) as usize;
        if self.mode == "nearest" {
            let nearest = match self.rounding {
                "round_prefer_floor" => (source - 0.5).ceil(),
                "round_prefer_ceil" => (source + 0.5).floor(),
                "floor" => source.floor(),
                _ => source.ceil(),
            };
            return vec![(inside(nearest), 1.0)];
        }
        let is_cubic = self.mode == "cubic";
        let a = self.cubic;
        let width = if self.antialias { scale.recip().clamp(1.0, from.max(1.0) * 2.0) } else { 1.0 };
        let weight = |index: f64| match (index - source).abs() / width {
            _ if self.exclude_outside && !(0.0..from).contains(&index) => 0.0,
            d if !is_cubic => (1.0 - d).max(0.0),
            // Keys' kernel.
            d @ ..=1.0 => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
            d => a * (d - 1.0) * (d - 2.0).min(0.0).powi(2),
        };
        let reach = (width * if is_cubic { 2.0 } else { 1.0 }).ceil() as i64;
        let near = (1 - reach..=reach).map(|step| source.floor() + step as f64);
        let total: f64 = near.clone().map(weight).sum();
        near.map(|index| (inside(index), weight(index) / total)).filter(|tap| tap.1 != 0.0).collect()
    }
}

/// Repeats elements where that is all there is to do.
fn resample(lowering: &mut Lowering, x: &OnnxValue, axis: usize, taps: &[Taps]) -> Lowered {
    let from = x.shape[axis];
    let to = taps.len();
    if to.is_multiple_of(from)
        && taps.iter().enumerate().all(|(place, taps)| taps[..] == [(place / (to / from), 1.0)])
    {
        return lowering.interleaved(x, axis, to / from);
    }
    let mut transposed = vec![Taps::new(); from];
    for (place, taps) in taps.iter().enumerate() {
        taps.iter().for_each(|&(index, weight)| transposed[index].push((place, weight)));
    }
    let mut operands = vec![x.clone()];
    for table in [taps, &transposed] {
        let width = table.iter().map(Vec::len).fold(1, usize::max);
        lowering.reserve(table.len() * width)?;
        let all =
            table.iter().flat_map(|taps| (0..width).map(|tap| taps.get(tap).copied().unwrap_or_default()));
        let shape = vec![table.len(), width];
        operands.push(OnnxValue::plain(Type::I64, shape.clone(), all.clone().map(|(index, _)| index as f64)));
        operands.push(OnnxValue::plain(Type::F32, shape, all.map(|(_, weight)| weight)));
    }
    lowering.apply(Op::Resample(axis), &operands, x.places.clone())
}
