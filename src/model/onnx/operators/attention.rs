//! The operators Attention and RotaryEmbedding. Attention is spelled out as exporters spell it, and
//! [`tidy`](crate::model::onnx::tidy) then makes one operation of both.

use crate::base::shape::Range;
use crate::graph::{Bounds, Op};
use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::tensor::Type;
use crate::model::onnx::value::{Lowered, OnnxValue, require};

pub(super) const ATTRIBUTES: &[&str] = &[
    "is_causal",
    "kv_num_heads",
    "q_num_heads",
    "qk_matmul_output_mode",
    "scale",
    "softcap",
    "softmax_precision",
];

/// From [batch, length, heads × width] or as it is, to [batch, heads, length, width].
fn by_head(lowering: &mut Lowering, call: &Call, input: usize, attribute: &str) -> Lowered {
    let x = call.input(input)?;
    if x.rank() == 4 {
        return Ok(x.clone());
    }
    require(x.rank() == 3, || {
        format!("its input {input} must have 3 or 4 axes, not the shape {:?}", x.shape)
    })?;
    let heads = call.required_count(attribute)?;
    let split = lowering.regroup(x, 2..3, &[heads, x.shape[2] / heads])?;
    lowering.transpose(&split, &[0, 2, 1, 3])
}

/// Undoes [`by_head`] for input 0.
fn like_input(lowering: &mut Lowering, call: &Call, y: OnnxValue) -> Lowered {
    if call.input(0)?.rank() == 4 {
        return Ok(y);
    }
    let turned = lowering.transpose(&y, &[0, 2, 1, 3])?;
    lowering.merge(&turned, 2..4)
}

pub(super) fn attention(lowering: &mut Lowering, call: &Call) -> Lowered<Vec<OnnxValue>> {
    let queries = by_head(lowering, call, 0, "q_num_heads")?;
    let mut with_past = |input: usize| {
        let new = by_head(lowering, call, input, "kv_num_heads")?;
        let Some(past) = call.optional(input + 3) else { return Ok(new) };
        require(past.rank() == 4, || format!("its past must have 4 axes, not the shape {:?}", past.shape))?;
        lowering.concat(&[past.clone(), new], 2)
    };
    let keys = with_past(1)?;
    let values = with_past(2)?;
    let heads = queries.shape[1];
    let shared = keys.shape[1];
    require(shared > 0 && heads.is_multiple_of(shared), || {
        format!("its {heads} heads cannot share {shared}")
    })?;
    let all_keys = lowering.interleaved(&keys, 1, heads / shared)?;
    let all_values = lowering.interleaved(&values, 1, heads / shared)?;

    let scaled = lowering.scaled(&queries, call.float("scale", (queries.shape[3] as f64).sqrt().recip())?)?;
    let turned = lowering.transpose(&all_keys, &[0, 1, 3, 2])?;
    let scores = lowering.matmul(&scaled, &turned)?;
    let mut capped = scores.clone();
    let cap = call.float("softcap", 0.0)?;
    if cap != 0.0 {
        let shrunk = lowering.scaled(&scores, cap.recip())?;
        let bounded = lowering.map("Tanh", [&shrunk])?;
        capped = lowering.scaled(&bounded, cap)?;
    }
    let masked = masked(lowering, call, &capped)?;
    let mut weights = lowering.along(Op::Softmax(3), &masked, &[3])?;
    if call.optional(3).or(call.optional(6)).is_some() {
        let is_empty = lowering.map("IsNaN", [&weights])?;
        weights = lowering.filled(&is_empty, 0.0, &weights)?;
    }
    let mixed = lowering.matmul(&weights, &all_values)?;
    let mode = usize::try_from(call.int("qk_matmul_output_mode")?.unwrap_or(0)).unwrap_or(usize::MAX);
    let stage = [scores, capped, masked, weights].into_iter().nth(mode);
    let stage = stage.ok_or_else(|| "its qk_matmul_output_mode must be from 0 to 3".to_owned())?;
    Ok(vec![like_input(lowering, call, mixed)?, keys, values, stage])
}

/// The scores with the mask, causality and the keys' true lengths applied.
fn masked(lowering: &mut Lowering, call: &Call, scores: &OnnxValue) -> Lowered {
    let mut result = scores.clone();
    let keys = lowering.indices_along(scores, 3)?;
    let mut shut = Vec::new();
    if let Some(mask) = call.optional(3) {
        let last = mask.axis(-1)?;
        let is_truth = mask.element_type == Type::Bool;
        let missing = scores.shape[3].saturating_sub(mask.shape[last]);
        let mask =
            lowering.padded(mask, last, [0, missing], if is_truth { 0.0 } else { f64::NEG_INFINITY })?;
        match is_truth {
            true => shut.push(lowering.map("Not", [&mask])?),
            false => result = lowering.map("Add", [&result, &mask])?,
        }
    }
    let lens =
        call.optional(6).map(|lens| lowering.regroup(lens, lens.rank()..lens.rank(), &[1; 3])).transpose()?;
    if call.flag("is_causal", false)? {
        // The queries are the last positions: after the past, or at the end of each row's keys.
        let count = scores.shape[2];
        let queries = match (call.optional(4), &lens) {
            (None, Some(lens)) => {
                let from_end = lowering.numbers(-(count as f64), count, 1)?;
                lowering.map("Add", [&from_end, lens])?
            }
            (past, _) => lowering.numbers(past.map_or(0, |past| past.shape[2]) as f64, count, 1)?,
        };
        shut.push(lowering.map("Greater", [&keys, &queries])?);
    }
    if let Some(lens) = &lens {
        shut.push(lowering.map("GreaterOrEqual", [&keys, lens])?);
    }
    shut.iter().try_fold(result, |result, shut| lowering.filled(shut, f64::NEG_INFINITY, &result))
}

pub(super) fn rotary(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = by_head(lowering, call, 0, "num_heads")?;
    let width = x.shape[3];
    let turned = call
        .int("rotary_embedding_dim")?
        .filter(|&len| len != 0)
        .map_or(width, |len| usize::try_from(len).unwrap_or(usize::MAX));
    require(turned <= width && turned.is_multiple_of(2), || {
        format!("it cannot turn {turned} of {width} values")
    })?;
    let half = turned / 2;
    let interleaved = call.flag("interleaved", false)?;
    // As [batch, 1, length, half].
    let mut angles = |input: usize| {
        let cache = call.input(input)?;
        let rank = if call.optional(3).is_some() { 2 } else { 3 };
        require(cache.rank() == rank && cache.shape[rank - 1] >= half, || {
            format!("a cache of shape {:?} does not fit", cache.shape)
        })?;
        let cache = lowering.part(cache, rank - 1, 0, half)?;
        let Some(positions) = call.optional(3) else { return lowering.new_axis(&cache, 1) };
        require(positions.rank() == 2, || "its positions must be [batch, length]".to_owned())?;
        let positions = lowering.checked(positions, Bounds::of_axis(cache.shape[0]))?;
        let lens = lowering.full_shape(&positions);
        let positions = lowering.reshape(&positions, vec![lens[0], 1, lens[1], 1])?;
        let table = lowering.regroup(&cache, 0..0, &[1, 1])?;
        lowering.look_up(&table, 2, &positions)
    };
    let cos = angles(1)?;
    let sin = angles(2)?;
    let (step, second) = if interleaved { (2, 1) } else { (1, half) };
    let a = lowering.take(&x, 3, Range { start: 0, step, len: half })?;
    let b = lowering.take(&x, 3, Range { start: second, step, len: half })?;
    let mut turn = |join: &str, component: &OnnxValue, other: &OnnxValue| {
        let along = lowering.map("Mul", [component, &cos])?;
        let across = lowering.map("Mul", [other, &sin])?;
        lowering.map(join, [&along, &across])
    };
    let halves = [turn("Sub", &a, &b)?, turn("Add", &b, &a)?];
    let pairs = lowering.stack(&halves, if interleaved { 4 } else { 3 })?;
    let mut result = lowering.merge(&pairs, 3..5)?;
    if turned < width {
        let rest = lowering.part(&x, 3, turned, width - turned)?;
        result = lowering.concat(&[result, rest], 3)?;
    }
    like_input(lowering, call, result)
}
