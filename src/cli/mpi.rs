//! A team on MPI.
//!
//! Before each sum, the processes agree that none has failed. One that has takes part in that round with its message, so
//! all end in order and the first reports it. One that is killed is left to the launcher, and after that to a time limit.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};
use nilgrad::{Error, Team};

use crate::interrupt;
use crate::processes::Seat;

/// A process gives the others up after this long.
const PATIENCE: Duration = Duration::from_secs(30 * 60);
/// A wait longer than this sleeps between its looks, and so leaves the core to the sweeps.
const GLANCE: Duration = Duration::from_micros(50);

struct World {
    rank: i32,
    size: i32,
    json: bool,
    /// Once a round has told of it. No further call is made then.
    failure: OnceLock<String>,
    /// A copy of what is being summed, since the bindings have no sum in place.
    sent: Mutex<Vec<f32>>,
}

impl World {
    /// Waits for all. Returns the message of the first that has one.
    fn meet(&self, local_failure: Option<String>) -> Option<&String> {
        if self.failure.get().is_some() {
            return self.failure.get();
        }
        let world = SimpleCommunicator::world();
        let started = Instant::now();
        let vote = if local_failure.is_some() { self.rank } else { self.size };
        let mut first = 0;
        mpi::request::scope(|scope| {
            let mut request =
                world.immediate_all_reduce_into(scope, &vote, &mut first, SystemOperation::min());
            while let Err(pending) = request.test() {
                request = pending;
                match started.elapsed() {
                    waited if waited > PATIENCE => interrupt::fail(
                        &anyhow!("the other processes have not answered for half an hour"),
                        self.json,
                    ),
                    waited if waited > GLANCE => std::thread::sleep(GLANCE),
                    _ => {}
                }
            }
        });
        if first == self.size {
            return None;
        }
        let teller = world.process_at_rank(first);
        let mut message = local_failure.unwrap_or_default().into_bytes();
        let mut len = message.len();
        teller.broadcast_into(&mut len);
        message.resize(len, 0);
        teller.broadcast_into(&mut message[..]);
        Some(self.failure.get_or_init(|| format!("process {first}: {}", String::from_utf8_lossy(&message))))
    }
}

impl Team for World {
    fn rank(&self) -> usize {
        self.rank as usize
    }

    fn size(&self) -> usize {
        self.size as usize
    }

    fn sum(&self, values: &mut [f32]) -> nilgrad::Result<()> {
        if let Some(failure) = self.meet(None) {
            return Err(Error::Data(failure.clone()));
        }
        // MPI counts in 32 bits.
        for part in values.chunks_mut(1 << 28) {
            let mut sent = self.sent.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
            part.clone_into(&mut sent);
            SimpleCommunicator::world().all_reduce_into(&sent[..], part, SystemOperation::sum());
        }
        Ok(())
    }
}

/// Runs a command in each of the `expected` processes. If it fails in one, it fails in all.
pub fn run<T>(expected: usize, json: bool, command: impl FnOnce(Seat) -> Result<T>) -> Result<T> {
    let (universe, threading) =
        mpi::initialize_with_threading(Threading::Serialized).context("MPI was started twice")?;
    ensure!(threading >= Threading::Serialized, "this MPI library takes no calls from a second thread");
    let rank = universe.world().rank();
    let size = universe.world().size();
    ensure!(
        size as usize == expected,
        "{expected} processes were started, but MPI joins {size}; use the launcher of the MPI that nilgrad was built with, or srun --mpi=pmix"
    );
    let machine = universe.world().split_shared(rank);
    share_cores(machine.size() as usize)?;
    let world = Arc::new(World { rank, size, json, failure: OnceLock::new(), sent: Mutex::default() });
    let outcome = command(Seat { team: world.clone(), local_rank: machine.rank() as usize });
    let was_told = world.failure.get().is_some();
    match (world.meet(outcome.as_ref().err().map(|error| format!("{error:#}"))), outcome) {
        (Some(_), Err(local_error)) if !was_told => Err(local_error),
        (Some(failure), _) => Err(anyhow!("{failure}")),
        (None, outcome) => outcome,
    }
}

/// Gives the CPU path its part of the machine's cores, or those that the launcher has bound it to if they are fewer.
fn share_cores(processes: usize) -> Result<()> {
    if std::env::var_os("RAYON_NUM_THREADS").is_some() {
        return Ok(());
    }
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    #[cfg(unix)]
    // SAFETY: it only reads a setting of the system.
    let cores = usize::try_from(unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }).unwrap_or(allowed);
    #[cfg(not(unix))]
    let cores = allowed;
    Ok(rayon::ThreadPoolBuilder::new().num_threads((cores / processes).clamp(1, allowed)).build_global()?)
}
