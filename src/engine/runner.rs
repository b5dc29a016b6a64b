//! The one loop that feeds a batch, runs stages on it in pieces that fit, and reads results.

use crate::backend::executable::Executable;
use crate::backend::selection::ChosenRows;
use crate::base::{Array, Result, room};
use crate::program::real::Real;
use crate::program::{Location, Rows, Size, Stages};
use crate::system::batch::Batch;
use crate::system::ports::{Piece, Port, Ports};

/// What runs a program: an executable, or the reference with somebody watching it.
pub(crate) trait Machine {
    type Number: Real;

    /// The most rows in a piece.
    fn capacity(&self) -> usize;
    fn write(&mut self, location: Location, values: &[f32]) -> Result<()>;
    async fn execute(&mut self, stages: Stages, rows: Rows) -> Result<()>;
    async fn read(&mut self, places: &[(Location, usize)]) -> Result<Vec<Vec<Self::Number>>>;

    /// Fills the ports with rows of a data set that it holds.
    fn gather(&mut self, _: ChosenRows) -> Result<()> {
        unreachable!("only a GPU holds data")
    }
}

impl Machine for Executable {
    type Number = f32;

    fn capacity(&self) -> usize {
        self.capacity()
    }

    fn write(&mut self, location: Location, values: &[f32]) -> Result<()> {
        self.write(location, values)
    }

    async fn execute(&mut self, stages: Stages, rows: Rows) -> Result<()> {
        self.queue(stages, rows)
    }

    async fn read(&mut self, places: &[(Location, usize)]) -> Result<Vec<Vec<f32>>> {
        self.read_all(places).await
    }

    fn gather(&mut self, rows: ChosenRows) -> Result<()> {
        self.player_mut().expect("only a GPU holds data").gather(rows)
    }
}

/// Some stages, and the batch that they run on.
pub(crate) struct Job<'a> {
    /// Those for each piece, and any that follow the last.
    pub stages: Stages,
    pub ending: Option<Stages>,
    pub rows: Rows,
    /// The batch: arrays from the host, or rows that the device holds.
    pub arrays: Vec<(&'a Port, &'a Array)>,
    pub chosen: Option<ChosenRows<'a>>,
    /// For each row, the labels that are not ignored, where the host knows.
    pub labels: Vec<usize>,
    /// What is written once, before the first piece.
    pub settings: Vec<(Location, Vec<f32>)>,
    /// The places that get the number of each piece's first row, and what is added to that.
    pub first_rows: Vec<(Location, usize)>,
}

impl<'a> Job<'a> {
    /// On the rows that the slots hold already.
    pub fn new(stages: impl Into<Stages>, rows: usize) -> Self {
        let (arrays, settings, first_rows) = Default::default();
        Self {
            stages: stages.into(),
            ending: None,
            rows: Rows::all(rows),
            arrays,
            chosen: None,
            labels: Vec::new(),
            settings,
            first_rows,
        }
    }

    /// On a batch's inputs and targets.
    pub fn of_batch(stages: impl Into<Stages>, ports: &'a Ports, batch: &'a Batch) -> Self {
        let job = Self { labels: batch.labels_by_row(), ..Self::new(stages, batch.rows) }
            .with(&ports.inputs, &batch.inputs)
            .with(&ports.targets, &batch.targets);
        job.setting(ports.scales.map(Location::start), ports.scales_for(batch)).numbering_rows(ports)
    }

    pub fn with(mut self, ports: &'a [Port], arrays: &'a [Array]) -> Self {
        self.arrays.extend(ports.iter().zip(arrays));
        self
    }

    /// Adds a setting, if the program has a place for it.
    pub fn setting(mut self, location: Option<Location>, values: impl Into<Vec<f32>>) -> Self {
        self.settings.extend(location.map(|location| (location, values.into())));
        self
    }

    /// Tells any dropout where each piece lies in the batch.
    pub fn numbering_rows(mut self, ports: &Ports) -> Self {
        self.first_rows.extend(ports.noise.map(|noise| (noise.first_row, 0)));
        self
    }
}

/// A result to read. The pieces' rows follow each other.
#[derive(Clone, Copy)]
pub(crate) struct Readout {
    pub location: Location,
    pub size: Size,
    /// For a result without rows: whether each piece gives a term of it, and not the same again.
    pub is_summed: bool,
}

impl Readout {
    pub fn of(port: &Port) -> Self {
        Self {
            location: port.location(),
            size: Size { len: port.len(), batched: port.batched },
            is_summed: false,
        }
    }

    pub fn sum(location: Location, len: usize) -> Self {
        Self { location, size: Size::fixed(len), is_summed: true }
    }
}

/// Does a job, and hands what each piece leaves in the readouts to `take`.
pub(crate) async fn run<M: Machine>(
    machine: &mut M,
    job: &Job<'_>,
    readouts: &[Readout],
    mut take: impl FnMut(Piece, Vec<Vec<M::Number>>) -> Result<()>,
) -> Result<()> {
    for (location, values) in &job.settings {
        machine.write(*location, values)?;
    }
    let capacity = machine.capacity();
    for first in (0..job.rows.here).step_by(capacity) {
        let here = capacity.min(job.rows.here - first);
        let labels = job.labels.iter().skip(first).take(here).max();
        let rows = Rows { here, labels: labels.copied().unwrap_or(job.rows.labels), ..job.rows };
        let piece = Piece { first, rows };
        for &(port, array) in &job.arrays {
            machine.write(port.location(), port.part(array, &piece))?;
        }
        for &(location, before) in &job.first_rows {
            machine.write(location, &[(before + first) as f32])?;
        }
        if let Some(chosen) = job.chosen {
            machine.gather(chosen.part(first, rows.here))?;
        }
        machine.execute(job.stages, rows).await?;
        if let Some(ending) = job.ending.filter(|_| first + rows.here == job.rows.here) {
            machine.execute(ending, rows).await?;
        }
        let places = Vec::from_iter(
            readouts.iter().map(|readout| (readout.location, readout.size.for_rows(rows.here))),
        );
        take(piece, machine.read(&places).await?)?;
    }
    Ok(())
}

/// Does a job, and gives each readout for the whole batch. Sums over several pieces are taken in `f64`.
pub(crate) async fn results<M: Machine>(
    machine: &mut M,
    job: &Job<'_>,
    readouts: &[Readout],
) -> Result<Vec<Vec<M::Number>>> {
    let mut whole = vec![Vec::new(); readouts.len()];
    let mut sums = vec![Vec::<f64>::new(); readouts.len()];
    let join = |piece: Piece, parts: Vec<Vec<M::Number>>| {
        for (((readout, part), whole), sums) in readouts.iter().zip(parts).zip(&mut whole).zip(&mut sums) {
            if piece.first == 0 {
                *whole = part;
                room::reserve(whole, readout.size.for_rows(job.rows.here))?;
            } else if readout.size.batched {
                whole.extend(part);
            } else if readout.is_summed {
                if sums.is_empty() {
                    room::reserve(sums, whole.len())?;
                    sums.extend(whole.iter().map(|&value| value.into()));
                }
                sums.iter_mut().zip(part).for_each(|(sum, term)| *sum += term.into());
            }
        }
        Ok(())
    };
    run(machine, job, readouts, join).await?;
    for (whole, sums) in whole.iter_mut().zip(sums) {
        whole.iter_mut().zip(sums).for_each(|(value, sum)| *value = Real::round(sum));
    }
    Ok(whole)
}

/// Does a job, and gives the array of each of these ports.
pub(crate) async fn arrays(executable: &mut Executable, job: &Job<'_>, ports: &[Port]) -> Result<Vec<Array>> {
    let values = results(executable, job, &Vec::from_iter(ports.iter().map(Readout::of))).await?;
    ports.iter().zip(values).map(|(port, values)| Array::new(port.shape(job.rows.here), values)).collect()
}

/// Does a job and reads nothing, so an executable does not wait for its device.
pub(crate) async fn queue(machine: &mut impl Machine, job: &Job<'_>) -> Result<()> {
    run(machine, job, &[], |_, _| Ok(())).await
}
