//! Copies from and to an app's buffers, recorded into its encoder.

use wgpu::{BufferSlice, BufferUsages as Usage, CommandEncoder};

use super::{AppData, Player, PortShape};
use crate::base::{Error, Result};
use crate::program::Location;

/// What an app has recorded since it last gave an input.
#[derive(Clone, Copy, Default)]
pub(crate) struct Recorded {
    /// The input's rows, as the graph counts them.
    pub rows: Option<usize>,
    /// Whether a count on the device says how many of them to use.
    pub is_counted: bool,
    /// A bit for each further input, and for each target, that is still to be given.
    pub missing_inputs: u64,
    pub missing_targets: u64,
    /// The results that exist.
    pub output: bool,
    pub gradients: bool,
    /// Whether the next phase can go on from the last: from the forward pass, and from the gradients.
    pub fresh_activations: bool,
    pub fresh_gradients: bool,
    /// Whether the batch's gradients are among those that are being added up.
    pub is_summed: bool,
}

impl Recorded {
    /// For when the data change, or a step has used them.
    pub fn renew(&mut self) {
        self.outdate();
        self.is_summed = false;
    }

    /// For when the weights may have changed.
    pub fn outdate(&mut self) {
        self.fresh_activations = false;
        self.fresh_gradients = false;
    }
}

/// Elements of a slot, and their offset within an app's range.
#[derive(Clone, Copy)]
pub(crate) struct Stretch {
    pub from: Location,
    pub to: usize,
    pub len: usize,
}

impl Stretch {
    pub fn first(from: Location, len: usize) -> Self {
        Self { from, to: 0, len }
    }
}

/// Checks that `len` elements can be copied from or to an app's range.
pub(super) fn require_fit(range: &BufferSlice, what: &str, len: usize, usage: Usage) -> Result<()> {
    let offset = range.offset();
    let needed = 4 * len as u64;
    let found = range.size();
    if !range.buffer().usage().contains(usage) {
        let needed = if usage == Usage::COPY_SRC { "COPY_SRC" } else { "COPY_DST" };
        Err(Error::BufferUsage { what: what.to_owned(), needed })
    } else if offset % wgpu::COPY_BUFFER_ALIGNMENT != 0 {
        Err(Error::BufferAlignment { what: what.to_owned(), offset })
    } else if found < needed {
        Err(Error::BufferSize { what: what.to_owned(), needed, found })
    } else {
        Ok(())
    }
}

/// Refuses a range that looks like one of `vec4`s, as WGSL lays out an array of three values too. `rows` has those of
/// this batch, and of the largest.
fn require_unpadded(range: &BufferSlice, what: &str, width: usize, rows: [usize; 2]) -> Result<()> {
    let found = range.size() as usize / 4;
    let padded = width.next_multiple_of(4);
    let is_packed = rows.iter().any(|rows| found == rows * width);
    let holds_no_threes =
        width == 3 && !found.is_multiple_of(3) && found.is_multiple_of(4) && found >= 4 * rows[0];
    if is_packed || !(holds_no_threes || rows.iter().any(|rows| found == rows * padded)) {
        return Ok(());
    }
    Err(Error::Options(format!(
        "the range for {what} has the length of rows of {padded} values, but they have {width}. If they are padded, give \
         a RowView with a stride of {} bytes; if not, cut the range to {} bytes",
        4 * padded,
        4 * rows[0] * width
    )))
}

impl Player {
    /// Fills a port from the app's data, or `writes` it there, for a batch of so many rows.
    pub fn record_port(
        &self,
        encoder: &mut CommandEncoder,
        (data, what): (AppData, &str),
        port: PortShape,
        rows: usize,
        writes: bool,
    ) -> Result<()> {
        let [rows, most] = [rows, self.most_rows()].map(|rows| port.graph_rows(rows));
        let range = match data {
            AppData::View(view) => return self.record_view(encoder, (view, what), port, rows, writes),
            AppData::Packed(range) => range,
        };
        require_unpadded(&range, what, port.width, [rows, most].map(|rows| rows * port.rows_each))?;
        let all = [Stretch::first(Location::start(port.slot), rows * port.len())];
        match writes {
            true => self.record_copy_out(encoder, &all, what, range),
            false => self.record_copy_in(encoder, range, what, &all),
        }
    }

    pub fn record_copy_in(
        &self,
        encoder: &mut CommandEncoder,
        from: BufferSlice,
        what: &str,
        stretches: &[Stretch],
    ) -> Result<()> {
        require_fit(&from, what, reach(stretches), Usage::COPY_SRC)?;
        for &Stretch { from: Location { slot, offset }, to, len } in stretches {
            let source = from.offset() + 4 * to as u64;
            encoder.copy_buffer_to_buffer(
                from.buffer(),
                source,
                self.whole(slot),
                4 * offset as u64,
                4 * len as u64,
            );
        }
        Ok(())
    }

    pub fn record_copy_out(
        &self,
        encoder: &mut CommandEncoder,
        stretches: &[Stretch],
        what: &str,
        into: BufferSlice,
    ) -> Result<()> {
        require_fit(&into, what, reach(stretches), Usage::COPY_DST)?;
        for &Stretch { from, to, len } in stretches {
            let source = self.whole(from.slot);
            let offset = into.offset() + 4 * to as u64;
            encoder.copy_buffer_to_buffer(
                source,
                4 * from.offset as u64,
                into.buffer(),
                offset,
                4 * len as u64,
            );
        }
        Ok(())
    }

    pub fn record_zeros(&self, encoder: &mut CommandEncoder, location: Location, len: usize) {
        encoder.clear_buffer(&self.buffers[location.slot], 4 * location.offset as u64, Some(4 * len as u64));
    }
}

/// The elements of an app's range that some stretches need.
fn reach(stretches: &[Stretch]) -> usize {
    stretches.iter().map(|stretch| stretch.to + stretch.len).max().unwrap_or(0)
}
