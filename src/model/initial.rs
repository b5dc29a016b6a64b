//! The values that new weights start from.

pub(crate) fn uniform(random: &mut fastrand::Rng, count: usize, bound: f32) -> Vec<f32> {
    (0..count).map(|_| (2.0 * random.f32() - 1.0) * bound).collect()
}
