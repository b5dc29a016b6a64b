//! When each tensor's memory can be reused.

use super::Cycle;

/// Given the tensors that each step of each phase touches, lists for each step those that no
/// later step needs. A tensor from an earlier phase lasts to the end of the last phase that uses
/// it, so that this phase can be run again. One from before the `cycle` lasts to the end of that.
pub(crate) fn last_uses<Phase, Step>(
    tensors: usize,
    phases: impl Iterator<Item = Phase>,
    cycle: &Cycle,
) -> Vec<Vec<usize>>
where
    Phase: ExactSizeIterator<Item = Step>,
    Step: Iterator<Item = usize>,
{
    let mut spans: Vec<Option<(usize, usize)>> = vec![None; tensors];
    let mut start = 0;
    let mut cycle_start = 0;
    for (number, phase) in phases.enumerate() {
        if number == cycle.phases.start {
            cycle_start = start;
        }
        let end = start + phase.len();
        for (step, touched) in (start..).zip(phase) {
            for tensor in touched {
                let (first, last) = spans[tensor].get_or_insert((step, step));
                *last = if *first < start { end - 1 } else { step };
            }
        }
        if number + 1 == cycle.phases.end {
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
