//! Products of matrices.

use crate::base::shape::broadcast;
use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::value::{Lowered, OnnxValue, require};

pub(super) fn gemm(lowering: &mut Lowering, call: &Call) -> Lowered {
    let mut matrix = |input: usize, transposed: &str| {
        let x = call.input(input)?;
        require(x.rank() == 2, || format!("Gemm needs matrices, not the shape {:?}", x.shape))?;
        if call.flag(transposed, false)? { lowering.transpose(x, &[1, 0]) } else { Ok(x.clone()) }
    };
    let a = matrix(0, "transA")?;
    let b = matrix(1, "transB")?;
    let product = lowering.matmul(&a, &b)?;
    let product = lowering.scaled(&product, call.float("alpha", 1.0)?)?;
    let Some(bias) = call.optional(2) else { return Ok(product) };
    let bias = lowering.scaled(bias, call.float("beta", 1.0)?)?;
    combine(lowering, "Add", &product, &bias)
}

/// The function `name` of `x` and an operand that is broadcast to it.
pub(super) fn combine(lowering: &mut Lowering, name: &str, x: &OnnxValue, operand: &OnnxValue) -> Lowered {
    let to = lowering.full_shape(x);
    let from = lowering.full_shape(operand);
    let result = lowering.map(name, [x, operand])?;
    require(broadcast(&from, &to)? == to, || format!("shape {from:?} does not broadcast to {to:?}"))?;
    Ok(result)
}

pub(super) fn matmul(lowering: &mut Lowering, call: &Call) -> Lowered {
    let a = call.input(0)?;
    let b = call.input(1)?;
    require(a.rank() > 0 && b.rank() > 0, || "MatMul cannot take a scalar".to_owned())?;
    // A vector is a row on the left and a column on the right, and the result lacks that axis.
    let mut matrix = |x: &OnnxValue, new_axis: usize| {
        let mut shape = lowering.full_shape(x);
        shape.insert(new_axis, 1);
        if x.rank() == 1 { lowering.reshape(x, shape) } else { Ok(x.clone()) }
    };
    let left = matrix(a, 0)?;
    let right = matrix(b, 1)?;
    let product = lowering.matmul(&left, &right)?;
    let added = [(a, product.rank() - 2), (b, product.rank() - 1)];
    let added: Vec<usize> = added.iter().filter(|(x, _)| x.rank() == 1).map(|&(_, axis)| axis).collect();
    lowering.without_axes(&product, &added)
}
