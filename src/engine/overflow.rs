//! Finds where a NaN or an infinity first appears, by watching each instruction on the CPU path.

use crate::backend::reference::Interpreter;
use crate::base::Result;
use crate::program::{Program, TensorId};
use crate::system::ports::{Feed, Piece, pieces};

/// The first tensor of `program` that is not finite for some piece of a batch of `rows` rows.
pub(crate) fn first_non_finite<'a>(
    program: &Program,
    rows: usize,
    capacity: usize,
    feed: impl Fn(&Piece) -> Feed<'a>,
) -> Result<Option<TensorId>> {
    let mut cpu = Interpreter::<f32>::new(program.clone(), capacity)?;
    // A mask shuts attention off by −∞, or by the least number. Without one, −∞ is a fault too.
    let masks = program.contents.iter().any(|(_, array)| array.values().iter().any(|&v| v <= f32::MIN));
    let bad = |&value: &f32| !(value.is_finite() || masks && value == f32::NEG_INFINITY);
    let mut first: Option<TensorId> = None;
    for piece in pieces(rows, capacity) {
        feed(&piece).into_iter().for_each(|(location, values)| cpu.write(location, &values));
        cpu.run_watched(0..program.phases.len(), piece.rows, |cpu, tensor| {
            if first.is_none_or(|first| tensor < first)
                && cpu.tensor_mut(tensor, piece.rows.here).iter().any(bad)
            {
                first = Some(tensor);
            }
        });
    }
    Ok(first)
}
