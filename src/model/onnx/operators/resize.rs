//! Pad and Resize, which change one axis after another.

use crate::base::shape::Range;
use crate::graph::Op;
use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::rows::{across, whole};
use crate::model::onnx::value::{Element, Fault, Lowered, OnnxValue, require};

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

/// The listed axes of `x`, or all.
fn axes_of(x: &OnnxValue, listed: Option<&[i64]>) -> Lowered<Vec<usize>> {
    listed.map_or(Ok((0..x.rank()).collect()), |listed| listed.iter().map(|&axis| x.axis(axis)).collect())
}

fn part(lowering: &mut Lowering, x: &OnnxValue, axis: usize, range: Range) -> Lowered {
    let mut ranges = whole(&lowering.full_shape(x));
    ranges[axis] = range;
    lowering.slice(x, ranges)
}

/// `filling`, repeated to the shape of `x` with another length on `axis`.
fn repeated(lowering: &mut Lowering, filling: &OnnxValue, x: &OnnxValue, axis: usize, len: usize) -> Lowered {
    let mut shape = x.shape.clone();
    shape[axis] = len;
    lowering.apply(Op::Expand(shape), std::slice::from_ref(filling), x.places.clone())
}

pub(super) fn pad(lowering: &mut Lowering, call: &Call) -> Lowered {
    let mut x = call.input(0)?.clone();
    let (axes, pads) = (axes_of(&x, call.integers(3)?.as_deref())?, call.integers(1)?.unwrap_or_default());
    require(pads.len() == 2 * axes.len(), || format!("it has {} pads for {} axes", pads.len(), axes.len()))?;
    let mode = call.text("mode")?.unwrap_or("constant".to_owned());
    let filling = match call.optional(2).filter(|value| !value.shape.contains(&0)) {
        Some(_) => lowering.setting(call, 2)?,
        None => OnnxValue::scalar(x.element_type, 0.0),
    };
    for (number, &axis) in axes.iter().enumerate() {
        let pads = [pads[number], pads[number + axes.len()]].map(|pad| pad.clamp(-1 << 40, 1 << 40));
        if pads == [0, 0] {
            continue;
        }
        // A negative pad cuts.
        let ([before, after], [start, end]) =
            (pads.map(|pad| pad.max(0) as usize), pads.map(|pad| (-pad).max(0) as usize));
        x = across(&x, &[axis])?;
        let len = x.shape[axis].saturating_sub(start + end);
        let most = match &mode[..] {
            "constant" | "edge" => usize::MAX,
            "reflect" => len.saturating_sub(1),
            "wrap" => len,
            _ => return Err(Fault::Invalid(format!("its mode, \"{mode}\", is unknown"))),
        };
        require(len > 0 && before.max(after) <= most, || {
            format!("axis {axis} of {:?} is too short for the {mode} pads {pads:?}", x.shape)
        })?;
        let middle = part(lowering, &x, axis, Range { start, step: 1, len })?;
        let mut parts = vec![middle.clone()];
        for (first, pad) in [(true, before), (false, after)].into_iter().filter(|side| side.1 > 0) {
            let mut from = |[early, late]: [usize; 2], step, len| {
                part(lowering, &middle, axis, Range { start: if first { early } else { late }, step, len })
            };
            let border = match &mode[..] {
                "reflect" => from([pad, len - 2], -1, pad)?,
                "wrap" => from([len - pad, 0], 1, pad)?,
                "edge" => from([0, len - 1], 1, 1)?,
                _ => filling.clone(),
            };
            parts.insert(
                if first { 0 } else { parts.len() },
                repeated(lowering, &border, &middle, axis, pad)?,
            );
        }
        x = lowering.concat(&parts, axis)?;
    }
    Ok(x)
}

pub(super) fn resize(lowering: &mut Lowering, call: &Call) -> Lowered {
    let mut x = call.input(0)?.clone();
    let (axes, shape) = (axes_of(&x, call.ints("axes")?)?, lowering.full_shape(&x));
    let stretches = call.text("keep_aspect_ratio_policy")?.is_none_or(|policy| policy == "stretch");
    require(stretches && !call.flag("antialias", false)? && !call.flag("exclude_outside", false)?, || {
        "Resize is supported without antialias, exclude_outside and keep_aspect_ratio_policy".to_owned()
    })?;
    let by_size = call.optional(3).is_some_and(|sizes| !sizes.shape.contains(&0));
    let given = lowering.setting(call, if by_size { 3 } else { 2 })?;
    let given = given.known().filter(|given| given.len() == axes.len());
    let given =
        given.ok_or_else(|| format!("it needs {} scales or sizes that are known at import", axes.len()))?;
    for (&axis, wanted) in axes.iter().zip(given) {
        let from = shape[axis] as f64;
        if wanted.value == if by_size { from } else { 1.0 } {
            continue;
        }
        let len = if by_size { wanted.value } else { (wanted.value as f32 * from as f32).floor().into() };
        require(from > 0.0 && (1.0..=LONGEST).contains(&len), || {
            format!("it cannot resize axis {axis} of {:?} to {len}; the limit is {LONGEST}", x.shape)
        })?;
        let scale = if by_size { [len, from] } else { [wanted.value, 1.0] };
        x = across(&x, &[axis])?;
        lowering.reserve(len as usize)?;
        let taps = (0..len as usize).map(|place| taps(call, place as f64, [from, len], scale));
        x = resample(lowering, &x, axis, &taps.collect::<Lowered<Vec<_>>>()?)?;
    }
    Ok(x)
}

/// The elements that one result is made of, with their weights. `scale` is a fraction, so that a
/// place which is a whole number comes out as one.
fn taps(
    call: &Call,
    place: f64,
    [from, to]: [f64; 2],
    [above, below]: [f64; 2],
) -> Lowered<Vec<(usize, f64)>> {
    let setting = |name, default: &str| Lowered::Ok(call.text(name)?.unwrap_or(default.to_owned()));
    let unknown =
        |name: &str, value: &str| Fault::Invalid(format!("its {name}, \"{value}\", is not supported"));
    let centred = (place + 0.5) * below / above - 0.5;
    let source = match &setting("coordinate_transformation_mode", "half_pixel")?[..] {
        "pytorch_half_pixel" | "align_corners" if to == 1.0 => 0.0,
        "half_pixel" | "pytorch_half_pixel" => centred,
        "half_pixel_symmetric" => centred + (from - to * below / above) / 2.0,
        "align_corners" => place * (from - 1.0) / (to - 1.0),
        "asymmetric" => place * below / above,
        other => return Err(unknown("coordinate_transformation_mode", other)),
    };
    let (left, inside) = (source.floor(), |index: f64| index.clamp(0.0, from - 1.0) as usize);
    let around = |steps: &[f64], weight: &dyn Fn(f64) -> f64| {
        steps.iter().map(|step| (inside(left + step), weight((left + step - source).abs()))).collect()
    };
    Ok(match &setting("mode", "nearest")?[..] {
        "nearest" => {
            let nearest = match &setting("nearest_mode", "round_prefer_floor")?[..] {
                "round_prefer_floor" => (source - 0.5).ceil(),
                "round_prefer_ceil" => (source + 0.5).floor(),
                "floor" => left,
                "ceil" => source.ceil(),
                other => return Err(unknown("nearest_mode", other)),
            };
            vec![(inside(nearest), 1.0)]
        }
        "linear" => around(&[0.0, 1.0], &|distance| 1.0 - distance),
        "cubic" => {
            // Keys' kernel.
            let a = call.float("cubic_coeff_a", -0.75)?;
            let weight = |d: f64| {
                if d <= 1.0 {
                    ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0
                } else {
                    a * (d - 1.0) * (d - 2.0) * (d - 2.0)
                }
            };
            around(&[-1.0, 0.0, 1.0, 2.0], &weight)
        }
        other => return Err(unknown("mode", other)),
    })
}

/// Repeats elements where that is all there is to do, and else multiplies by a matrix of the weights.
fn resample(lowering: &mut Lowering, x: &OnnxValue, axis: usize, taps: &[Vec<(usize, f64)>]) -> Lowered {
    let (from, to, mut shape) = (x.shape[axis], taps.len(), lowering.full_shape(x));
    if to % from == 0 && taps.iter().enumerate().all(|(place, taps)| taps[..] == [(place / (to / from), 1.0)])
    {
        let single = lowering.reshape(x, [&shape[..=axis], &[1], &shape[axis + 1..]].concat())?;
        let single = across(&single, &[axis + 1])?;
        let copies = repeated(lowering, &single, &single, axis + 1, to / from)?;
        shape[axis] = to;
        return lowering.reshape(&copies, shape);
    }
    require(x.rank() > 1, || "it cannot resize a vector".to_owned())?;
    lowering.reserve(from.saturating_mul(to))?;
    let mut weights = vec![Element::plain(0.0); from * to];
    for (place, taps) in taps.iter().enumerate() {
        taps.iter().for_each(|&(index, weight)| weights[index * to + place].value += weight);
    }
    let mut order: Vec<usize> = (0..x.rank()).collect();
    order.swap(axis, x.rank() - 1);
    let turned = lowering.transpose(x, &order)?;
    let (matrix, places) =
        (OnnxValue::constant(x.element_type, vec![from, to], weights), turned.places.clone());
    let result = lowering.apply(Op::Resample, &[turned, matrix], places)?;
    lowering.transpose(&result, &order)
}
