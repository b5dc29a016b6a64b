//! When each tensor's memory can be reused.

use super::{Program, Stage};

/// Given the tensors that each step of each phase touches, lists for each step those that no
/// later step needs. A tensor from an earlier phase lasts to the end of the last phase that uses
/// it, so that this phase can be run again, which those of the forward stage never are alone. One from before a cycle
/// lasts to the end of that.
pub(crate) fn last_uses<Phase, Step>(
    tensors: usize,
    phases: impl Iterator<Item = Phase>,
    program: &Program,
) -> Vec<Vec<usize>>
where
    Phase: ExactSizeIterator<Item = Step>,
    Step: Iterator<Item = usize>,
{
    let mut spans: Vec<Option<(usize, usize)>> = vec![None; tensors];
    let mut start = 0;
    let mut cycle_start = 0;
    for (number, phase) in phases.enumerate() {
        let is_rerun = !program.stages.phases(Stage::Forward).contains(&number);
        if program.cycles.0.iter().any(|cycle| cycle.phases.start == number) {
            cycle_start = start;
        }
        let end = start + phase.len();
        for (step, touched) in (start..).zip(phase) {
            for tensor in touched {
                let (first, last) = spans[tensor].get_or_insert((step, step));
                *last = if is_rerun && *first < start { end - 1 } else { step };
            }
        }
        if program.cycles.0.iter().any(|cycle| cycle.phases.end == number + 1) {
            let entering = spans
                .iter_mut()
                .flatten()
                .filter(|(first, last)| *first < cycle_start && *last >= cycle_start);
            entering.for_each(|(_, last)| *last = end - 1);
        }
        start = end;
    }
    let mut dying = vec![Vec::new(); start];
    for (tensor, span) in spans.into_iter().enumerate() {
        if let Some((_, last)) = span {
            dying[last].push(tensor);
        }
    }
    dying
}
