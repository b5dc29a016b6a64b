//! Convolution and pooling, along any number of spatial axes.

use super::norms::per_channel;
use super::reductions::norm;
use crate::graph::{Op, Window};
use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::rows::across;
use crate::model::onnx::value::{Element, Lowered, OnnxValue, require};

pub(super) const CONV: &[&str] = &["auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"];
pub(super) const CONV_TRANSPOSE: &[&str] =
    &["auto_pad", "dilations", "group", "kernel_shape", "output_padding", "output_shape", "pads", "strides"];
pub(super) const MAX_POOL: &[&str] =
    &["auto_pad", "ceil_mode", "dilations", "kernel_shape", "pads", "storage_order", "strides"];
pub(super) const AVERAGE_POOL: &[&str] =
    &["auto_pad", "ceil_mode", "count_include_pad", "dilations", "kernel_shape", "pads", "strides"];
pub(super) const LP_POOL: &[&str] =
    &["auto_pad", "ceil_mode", "dilations", "kernel_shape", "p", "pads", "strides"];

/// The longest padded axis, which keeps every tap's place within 32 bits.
const LONGEST: usize = 1 << 28;
const MOST_AXES: usize = 3;

/// An attribute with `len` sizes, each `least` or more.
fn sizes(call: &Call, name: &str, len: usize, least: usize) -> Lowered<Option<Vec<usize>>> {
    let Some(given) = call.ints(name)? else { return Ok(None) };
    let fits = given.len() == len && given.iter().all(|size| (least as i64..=LONGEST as i64).contains(size));
    require(fits, || {
        format!(
            "its attribute \"{name}\" must be {len} numbers from {least} to {LONGEST}, not {:?}",
            &given[..given.len().min(8)]
        )
    })?;
    Ok(Some(given.iter().map(|&size| size as usize).collect()))
}

/// The windows on each spatial axis of `x`, each with the padding after the image.
fn windows(call: &Call, x: &OnnxValue, taps: &[usize]) -> Lowered<Vec<(Window, usize)>> {
    let axes = taps.len();
    let list = |name, len, least| Lowered::Ok(sizes(call, name, len, least)?.unwrap_or(vec![least; len]));
    let strides = list("strides", axes, 1)?;
    let dilations = list("dilations", axes, 1)?;
    let pads = list("pads", 2 * axes, 0)?;
    let extra = list("output_padding", axes, 0)?;
    let wanted = sizes(call, "output_shape", axes, 1)?;
    let auto = call.text("auto_pad")?.filter(|mode| !["", "NOTSET", "VALID"].contains(&&mode[..]));
    let same = auto.is_some();
    let upper = auto.as_deref() == Some("SAME_UPPER");
    require(!same || upper || auto.as_deref() == Some("SAME_LOWER"), || {
        format!("its auto_pad, {auto:?}, is unknown")
    })?;
    let shared =
        |total: usize| if upper { (total / 2, total - total / 2) } else { (total - total / 2, total / 2) };
    let transposed = call.node.op_type == "ConvTranspose";
    let ceil = call.flag("ceil_mode", false)?;

    let window = |axis: usize| {
        let given = x.shape[axis + 2];
        let taps = taps[axis];
        let stride = strides[axis];
        let dilation = dilations[axis];
        require(given > 0 && taps > 0, || {
            format!("its input, of shape {:?}, or its window is empty", x.shape)
        })?;
        let reach = (taps - 1) * dilation + 1;
        let covered = |count: usize| (count - 1) * stride + reach;
        let mut before = pads[axis];
        let mut after = pads[axis + axes];
        let (count, len) = if transposed {
            let whole = covered(given) + extra[axis];
            let fixed = wanted.as_ref().map(|lens| lens[axis]).or(same.then_some(given * stride));
            if let Some(len) = fixed {
                (before, after) = shared(whole.saturating_sub(len));
            }
            (given, fixed.unwrap_or(whole.saturating_sub(before + after)))
        } else {
            if same {
                (before, after) = shared(covered(given.div_ceil(stride)).saturating_sub(given));
            }
            // With ceil_mode, a last window may hang over the end, if it starts before the padding there.
            let slack = if ceil { stride - 1 } else { 0 };
            let room = (before + given + after + slack).checked_sub(reach).ok_or_else(|| {
                format!(
                    "its window spans {reach}, but axis {} of {:?} has only {} with its padding",
                    axis + 2,
                    x.shape,
                    before + given + after
                )
            })?;
            let starts_outside = ceil && room / stride * stride >= before + given;
            (room / stride + 1 - usize::from(starts_outside), given)
        };
        require(covered(count).max(before + len) <= LONGEST, || {
            format!("its windows span more than the limit of {LONGEST}")
        })?;
        Ok((Window { taps, stride, dilation, padding: before, count, len }, after))
    };
    (0..axes).map(window).collect()
}

/// The input, with the batch nowhere but on its first axis.
fn images(call: &Call) -> Lowered {
    let x = call.input(0)?;
    require((3..=2 + MOST_AXES).contains(&x.rank()), || {
        format!("it needs [images, channels] and 1 to {MOST_AXES} further axes, not the shape {:?}", x.shape)
    })?;
    across(x, &Vec::from_iter(1..x.rank()))
}

pub(super) fn conv(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = images(call)?;
    let filters = call.input(1)?;
    let filters = across(filters, &Vec::from_iter(0..filters.rank()))?;
    require(filters.rank() == x.rank(), || {
        format!("filters of shape {:?} do not fit the shape {:?}", filters.shape, x.shape)
    })?;
    let taps = &filters.shape[2..];
    require(sizes(call, "kernel_shape", taps.len(), 1)?.is_none_or(|given| given == taps), || {
        format!("its kernel_shape is not that of its filters, {:?}", filters.shape)
    })?;
    let op = Op::Conv {
        windows: windows(call, &x, taps)?.into_iter().map(|(window, _)| window).collect(),
        groups: usize::try_from(call.int("group")?.unwrap_or(1)).unwrap_or(0),
        transposed: call.node.op_type == "ConvTranspose",
    };
    let places = x.places.clone();
    let result = lowering.apply(op, &[x, filters], places)?;
    let Some(bias) = call.optional(2) else { return Ok(result) };
    let bias = per_channel(lowering, &result, bias)?;
    lowering.map("Add", [&result, &bias])
}

pub(super) fn pool(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = images(call)?;
    let taps = sizes(call, "kernel_shape", x.rank() - 2, 1)?
        .ok_or_else(|| "its kernel_shape is missing".to_owned())?;
    let (windows, after): (Vec<Window>, Vec<usize>) = windows(call, &x, &taps)?.into_iter().unzip();
    let padded_less =
        windows.iter().zip(&after).all(|(w, &after)| w.padding.max(after) <= (w.taps - 1) * w.dilation);
    require(padded_less, || "its padding is as wide as its window".to_owned())?;
    if call.node.op_type == "LpPool" {
        let sums = |lowering: &mut Lowering, x: &OnnxValue| lowering.along(Op::SumPool(windows), x, &[]);
        return norm(lowering, &x, call.count("p")?.unwrap_or(2), sums);
    }
    let averages = call.node.op_type == "AveragePool";
    let op = if averages { Op::SumPool(windows.clone()) } else { Op::MaxPool(windows.clone()) };
    let mut result = lowering.apply(op, std::slice::from_ref(&x), x.places.clone())?;
    if !averages {
        return Ok(result);
    }
    let with_padding = call.flag("count_include_pad", false)?;
    let mut factor = 1.0;
    for (axis, (window, after)) in windows.iter().zip(after).enumerate() {
        let end = window.padding + window.len;
        let counted = if with_padding { 0..end + after } else { window.padding..end };
        let share = |number: usize| {
            let taps_before = |place: usize| {
                place.saturating_sub(number * window.stride).div_ceil(window.dilation).min(window.taps)
            };
            Element::plain(1.0 / (taps_before(counted.end) - taps_before(counted.start)).max(1) as f64)
        };
        lowering.reserve(window.count)?;
        let shares: Vec<Element> = (0..window.count).map(share).collect();
        if shares.iter().all(|share| *share == shares[0]) {
            factor *= shares[0].value;
        } else {
            let shape = [vec![window.count], vec![1; windows.len() - axis - 1]].concat();
            result = lowering.map("Mul", [&result, &OnnxValue::constant(x.element_type, shape, shares)])?;
        }
    }
    lowering.scaled(&result, factor)
}

pub(super) fn global_pool(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let axes = Vec::from_iter(x.axis(2)?..x.rank());
    match &*call.node.op_type {
        "GlobalAveragePool" => lowering.mean(x, &axes),
        "GlobalLpPool" => {
            norm(lowering, x, call.count("p")?.unwrap_or(2), |lowering, x| lowering.sum(x, &axes))
        }
        _ => {
            let whole =
                |&len: &usize| Window { taps: len, stride: 1, dilation: 1, padding: 0, count: 1, len };
            lowering.along(Op::MaxPool(x.shape[2..].iter().map(whole).collect()), &images(call)?, &[])
        }
    }
}

/// A convolution of each channel with its own past. It also gives the past for the next call.
pub(super) fn causal_conv(lowering: &mut Lowering, call: &Call) -> Lowered<Vec<OnnxValue>> {
    let x = images(call)?;
    let filters = call.input(1)?;
    require(x.rank() == 3 && filters.rank() == 3 && filters.shape[2] > 0, || {
        format!("filters of shape {:?} do not fit the shape {:?}", filters.shape, x.shape)
    })?;
    let count = x.shape[2];
    let taps = filters.shape[2];
    let all = match call.optional(3) {
        Some(past) if past.rank() == 3 => lowering.concat(&[past.clone(), x.clone()], 2)?,
        Some(past) => return Err(format!("its past cannot have the shape {:?}", past.shape).into()),
        None => lowering.padded(&x, 2, [taps - 1, 0], 0.0)?,
    };
    let windows = vec![Window { taps, stride: 1, dilation: 1, padding: 0, count, len: count + taps - 1 }];
    let op = Op::Conv { windows, groups: x.shape[1], transposed: false };
    let mut result = lowering.apply(op, &[all.clone(), across(filters, &[0, 1, 2])?], all.places.clone())?;
    if let Some(bias) = call.optional(2) {
        let bias = per_channel(lowering, &result, bias)?;
        result = lowering.map("Add", [&result, &bias])?;
    }
    if call.choice("activation", &["none", "silu", "swish"])? != "none" {
        result = lowering.elementwise("Swish", [1.0, 0.0], vec![result])?;
    }
    let past = call.gives(1).then(|| lowering.part(&all, 2, count, taps - 1)).transpose()?;
    Ok([result].into_iter().chain(past).collect())
}
