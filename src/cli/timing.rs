//! Times a call by running it again and again.

use std::time::{Duration, Instant};

use nilgrad::Result;

/// How long to keep running: for a time, within bounds on the number of runs.
#[derive(Clone, Copy, Debug)]
pub struct TimeBudget {
    time: Duration,
    least: usize,
    most: usize,
}

impl TimeBudget {
    /// About this long, and at least `least` runs. There is always one.
    pub const fn millis(millis: u64, least: usize) -> Self {
        Self { time: Duration::from_millis(millis), least, most: usize::MAX }
    }

    /// Exactly this many runs.
    pub const fn runs(count: usize) -> Self {
        Self { time: Duration::ZERO, least: count, most: count }
    }

    /// The same, but ending after `most` runs.
    pub const fn at_most(self, most: usize) -> Self {
        Self { most, ..self }
    }

    /// Spends the budget on `call`.
    pub fn measure<T>(self, mut call: impl FnMut() -> Result<T>) -> Result<Timing> {
        let start = Instant::now();
        let mut times = Vec::new();
        loop {
            let before = Instant::now();
            call()?;
            times.push(milliseconds_since(before));
            if times.len() >= self.most || (times.len() >= self.least && start.elapsed() >= self.time) {
                return Ok(Timing { runs: times.len(), median_ms: median(times) });
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub median_ms: f64,
    pub runs: usize,
}

pub fn milliseconds_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e3
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_ignores_an_outlier() {
        assert_eq!(median(vec![900.0, 1.0, 2.0]), 2.0);
        assert_eq!(median(vec![3.0, 900.0, 1.0, 2.0]), 2.5);
    }

    #[test]
    fn the_bounds_on_runs_come_before_the_time() {
        let budgets =
            [TimeBudget::runs(3), TimeBudget::millis(0, 5), TimeBudget::millis(3_600_000, 1).at_most(2)];
        assert_eq!(budgets.map(|budget| budget.measure(|| Ok(())).unwrap().runs), [3, 5, 2]);
    }
}
