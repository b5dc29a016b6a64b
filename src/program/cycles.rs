//! Phases that run several times over, by themselves or at the caller's word.

use std::ops::Range;

#[derive(Clone, Debug)]
pub(crate) struct Cycle {
    pub phases: Range<usize>,
    /// The most turns.
    pub times: usize,
    /// If each turn takes so many of a row's [labels](super::Rows::labels), it ends once it has had them all.
    pub labels: Option<usize>,
}

/// No two share a phase.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cycles(pub Vec<Cycle>);

impl Cycles {
    /// The order in which some phases run. They include all of a cycle, or none.
    pub fn order(&self, phases: Range<usize>, labels: usize) -> Vec<usize> {
        let mut order = Vec::new();
        for phase in phases {
            order.push(phase);
            for cycle in self.0.iter().filter(|cycle| cycle.phases.end == phase + 1) {
                let times = cycle.labels.map_or(cycle.times, |each| labels.div_ceil(each).min(cycle.times));
                (1..times).for_each(|_| order.extend(cycle.phases.clone()));
            }
        }
        order
    }

    fn around(&self, phase: usize) -> Option<&Cycle> {
        self.0.iter().find(|cycle| cycle.phases.contains(&phase))
    }

    pub fn includes(&self, phase: usize) -> bool {
        self.around(phase).is_some()
    }

    /// At most.
    pub fn times_of(&self, phase: usize) -> usize {
        self.around(phase).map_or(1, |cycle| cycle.times)
    }
}
