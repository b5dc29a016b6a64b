//! Processes that train one model together, and the little that they need of a transport.

use crate::base::{Error, Result};

/// The processes of a data-parallel run, as one of them sees them. See [`Trainer::in_team`](crate::Trainer::in_team).
///
/// All of them make the same calls in the same order. The calls may come from different threads, but one at a time.
pub trait Team: Send + Sync {
    /// This process's number, from 0.
    fn rank(&self) -> usize;

    /// The count of processes.
    fn size(&self) -> usize;

    /// Replaces each value by its sum over all processes, which must have the same bits in each. It should fail, and
    /// not wait for ever, if another process has.
    fn sum(&self, values: &mut [f32]) -> Result<()>;
}

/// Each process's bytes, by rank. A process adds its own to the others' zeros.
fn gather(team: &dyn Team, local_bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
    let exchange = |all: usize, start: usize, part: &[u8]| -> Result<Vec<u8>> {
        let mut values = vec![0.0; all];
        values[start..].iter_mut().zip(part).for_each(|(value, &byte)| *value = byte.into());
        team.sum(&mut values)?;
        Ok(values.into_iter().map(|value| value as u8).collect())
    };
    let lens = exchange(8 * team.size(), 8 * team.rank(), &(local_bytes.len() as u64).to_le_bytes())?;
    let lens = Vec::from_iter(lens.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes) as usize));
    let mut all = exchange(lens.iter().sum(), lens[..team.rank()].iter().sum(), local_bytes)?.into_iter();
    Ok(lens.into_iter().map(|len| all.by_ref().take(len).collect()).collect())
}

/// The same for any value that JSON holds exactly.
pub(crate) fn gather_json<T: serde::Serialize + serde::de::DeserializeOwned>(
    team: &dyn Team,
    local_value: &T,
) -> Result<Vec<T>> {
    let garbled = |cause| Error::Format(format!("the processes don't understand each other: {cause}"));
    let all = gather(team, &serde_json::to_vec(local_value).map_err(garbled)?)?;
    all.iter().map(|bytes| serde_json::from_slice(bytes).map_err(garbled)).collect()
}
