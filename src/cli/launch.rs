//! Finds out whether a launcher has started several processes, and joins them.

use anyhow::Result;

/// Where Open MPI, MPICH and Slurm say how many processes they have started.
const COUNTS: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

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
            crate::processes::take_seat(seat);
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
