//! `train` as one of several processes, which `mpirun` or `srun` has started.

use std::sync::{Arc, OnceLock};

use anyhow::Result;
use nilgrad::Team;

/// Where Open MPI, MPICH and Slurm say how many processes they have started.
const COUNTS: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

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

/// Whether this process prints, and writes the files.
pub fn leads() -> bool {
    seat().is_none_or(|seat| seat.team.rank() == 0)
}

/// Runs a command, together with the other processes if there are any.
pub fn together<T>(
    #[cfg_attr(not(feature = "mpi"), allow(unused_variables))] json: bool,
    command: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let count =
        COUNTS.iter().find_map(|name| Some((*name, std::env::var(name).ok()?.parse::<usize>().ok()?)));
    match count.filter(|&(_, count)| count > 1) {
        None => command(),
        #[cfg(feature = "mpi")]
        Some((_, count)) => crate::mpi::run(count, json, |seat| {
            SEAT.get_or_init(|| seat);
            command()
        }),
        #[cfg(not(feature = "mpi"))]
        Some((name, count)) => {
            anyhow::bail!(
                "{count} processes were started, but this nilgrad was built without MPI, so each would train a copy of its own. \
                 Build it with `--features mpi`; for runs that are meant to be apart, unset {name}"
            )
        }
    }
}
