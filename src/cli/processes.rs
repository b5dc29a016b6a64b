//! This process's place among those that `mpirun` or `srun` has started.

use std::sync::{Arc, OnceLock};

use nilgrad::Team;

pub struct Seat {
    pub team: Arc<dyn Team>,
    /// This process's number among those on its machine.
    pub local_rank: usize,
}

static SEAT: OnceLock<Seat> = OnceLock::new();

/// `None` for a process that works alone.
pub fn seat() -> Option<&'static Seat> {
    SEAT.get()
}

pub fn count() -> usize {
    seat().map_or(1, |seat| seat.team.size())
}

/// Whether this process prints, and writes the files.
pub fn leads() -> bool {
    seat().is_none_or(|seat| seat.team.rank() == 0)
}

#[cfg(feature = "mpi")]
pub fn take_seat(seat: Seat) {
    SEAT.get_or_init(|| seat);
}
