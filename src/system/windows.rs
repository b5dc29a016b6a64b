//! Convolution and pooling as instructions. A window is only another view of the image, so a
//! convolution and its two derivatives are matrix products, and nothing is unfolded into memory.
//!
//! A convolution writes each pixel's channels side by side. All three products then read along the channels,
//! which padding never cuts.

use super::derivatives::spread;
use crate::graph::Window;
use crate::program::formula::{Expr, OVERFLOW};
use crate::program::{Over, View, Writer};

/// The axes that every loop starts with: the image, the group, and within a group the channel on
/// the windows' side and on the image's. Then come the spatial ones, in sets of one for each.
const IMAGE: usize = 0;
const GROUP: usize = 1;
const OUTER: usize = 2;
const INNER: usize = 3;
const SPACE: usize = 4;

/// An index as [`View::reindexed`] takes it.
type Index = (isize, Vec<(usize, isize)>);

pub(super) struct Sliding<'a> {
    pub windows: &'a [Window],
    pub groups: usize,
}

/// Lays [images, channels, space…] on a loop. `channel` is the loop's axis for those of a group.
fn lay(view: &View, space: &[usize], channel: usize, position: impl Fn(usize) -> Index) -> View {
    view.reindexed(space, |axis| match axis {
        0 => (0, vec![(IMAGE, 1)]),
        1 => (0, vec![(GROUP, space[channel] as isize), (channel, 1)]),
        _ => position(axis - 2),
    })
}

/// Lays [outer channels, inner channels of a group, taps…] on a loop.
fn lay_filters(filters: &View, space: &[usize], tap: impl Fn(usize) -> Index) -> View {
    filters.reindexed(space, |axis| match axis {
        0 => (0, vec![(GROUP, space[OUTER] as isize), (OUTER, 1)]),
        1 => (0, vec![(INNER, 1)]),
        _ => tap(axis - 2),
    })
}

impl<'a> Sliding<'a> {
    /// For pooling, where each channel of `x` is a group.
    pub fn by_channel(windows: &'a [Window], x: &View) -> Self {
        Self { windows, groups: x.dims[1] }
    }

    /// The loop's axis for a spatial one, in the set of this number.
    fn axis(&self, set: usize, spatial: usize) -> usize {
        SPACE + set * self.windows.len() + spatial
    }

    fn set(&self, set: usize) -> Vec<usize> {
        (0..self.windows.len()).map(|spatial| self.axis(set, spatial)).collect()
    }

    fn lens(&self, len: impl Fn(&Window) -> usize) -> Vec<usize> {
        self.windows.iter().map(len).collect()
    }

    /// The image on a loop whose sets are the windows and the taps. `outer` counts a group's channels.
    fn patches(&self, image: &View, outer: usize) -> View {
        let lead = vec![image.dims[0], self.groups, outer, image.dims[1] / self.groups];
        let space = [lead, self.lens(|w| w.count), self.lens(|w| w.taps)].concat();
        lay(image, &space, INNER, |spatial| {
            let Window { stride, dilation, padding, .. } = self.windows[spatial];
            let steps =
                [(self.axis(0, spatial), stride as isize), (self.axis(1, spatial), dilation as isize)];
            (-(padding as isize), steps.to_vec())
        })
    }

    /// Values of the windows, or of the taps, on the loop of [`Sliding::patches`].
    fn plain(&self, set: usize) -> impl Fn(usize) -> Index {
        move |spatial| (0, vec![(self.axis(set, spatial), 1)])
    }

    /// Gives a result on the windows' side its shape.
    fn pooled(&self, w: &mut Writer, result: &View) -> View {
        let lead = vec![result.dims[IMAGE], self.groups * result.dims[OUTER]];
        w.reshape(result, &[lead, self.lens(|w| w.count)].concat())
    }

    /// From the image to the windows, or back if `transposed`. `rows` sums over the batch's rows too.
    pub fn convolve(&self, w: &mut Writer, x: &View, filters: &View, transposed: bool, rows: bool) -> View {
        if transposed {
            return self.back(w, &[x], filters, rows, |v| v[0] * v[1]);
        }
        let patches = self.patches(x, filters.dims[0] / self.groups);
        let filters = lay_filters(filters, &patches.dims, self.plain(1));
        let mut folded = patches.order();
        folded.retain(|axis| *axis == INNER || self.set(1).contains(axis));
        let order = [vec![IMAGE], self.set(0), vec![GROUP, OUTER], folded.clone()].concat();
        let over = Over::sum(&folded).and_rows(rows).in_order(&order);
        let result = w.fold(over, &[&filters, &patches], |v| v[0] * v[1]);
        self.pooled(w, &result)
    }

    /// The filters' gradient, from the values on one side and the gradient on the other.
    pub fn filter_gradient(&self, w: &mut Writer, image: &View, windows: &View, rows: bool) -> View {
        let patches = self.patches(image, windows.dims[1] / self.groups);
        let laid = lay(windows, &patches.dims, OUTER, self.plain(0));
        let folded = [vec![IMAGE], self.set(0)].concat();
        let order = Vec::from_iter(0..patches.dims.len());
        let over = Over::sum(&folded).and_rows(rows).in_order(&order);
        let result = w.fold(over, &[&laid, &patches], |v| v[0] * v[1]);
        w.reshape(&result, &[vec![windows.dims[1], patches.dims[INNER]], self.lens(|w| w.taps)].concat())
    }

    /// The two factors of the filters' gradient, with the images and the windows as their first axes.
    pub fn lines(&self, by_window: &View, image: &View) -> [View; 2] {
        let channels_last = Vec::from_iter([0].into_iter().chain(2..by_window.dims.len()).chain([1]));
        let order = [vec![IMAGE], self.set(0), vec![GROUP, OUTER, INNER], self.set(1)].concat();
        [by_window.transposed(&channels_last), self.patches(image, 1).transposed(&order)]
    }

    pub fn sums(&self, w: &mut Writer, x: &View) -> View {
        let result = w.fold(Over::sum(&self.set(1)), &[&self.patches(x, 1)], |v| v[0]);
        self.pooled(w, &result)
    }

    /// As filters for pooling: the taps' numbers, counting down to 1, so that 0 is no tap.
    fn tap_numbers(&self) -> View {
        let taps = self.lens(|w| w.taps);
        let numbers = View::counting(&taps, taps.iter().product::<usize>() as isize, -1);
        numbers.broadcast(&[vec![self.groups, 1], taps].concat())
    }

    /// Each window's largest value, and the number of the first tap that has it.
    pub fn peaks(&self, w: &mut Writer, x: &View) -> (View, Vec<View>) {
        let patches = self.patches(x, 1);
        let inside = self.patches(&View::counting(&x.dims, 1, 0), 1);
        let numbers = lay_filters(&self.tap_numbers(), &patches.dims, self.plain(1));
        let taps = self.set(1);
        let over = Over::max(&taps);
        let peak = w.compute(over, &[&patches, &inside], |v| v[1].select(v[0], f64::NEG_INFINITY));
        let choice = w.fold(over, &[&patches, &inside, &numbers, &peak], |v| {
            (v[1] * v[0].equals(v[3])).select(v[2], 0.0)
        });
        let shortfall = w.fold(over, &[&patches, &inside, &numbers, &peak, &choice], |v| {
            (v[1] * v[2].equals(v[4])).select(v[0] - v[3], -OVERFLOW)
        });
        w.mark_kink(&choice, &shortfall, &peak);
        w.set_tangent(&peak, {
            let choice = choice.clone();
            let taps = taps.clone();
            move |w, tangents| {
                let views = [&tangents.of(&patches)?, &numbers, &choice];
                Some(w.fold(Over::sum(&taps), &views, |v| v[1].equals(v[2]).select(v[0], 0.0)))
            }
        });
        (self.pooled(w, &peak), vec![self.pooled(w, &choice)])
    }

    /// Hands each window's gradient to its chosen tap, or to all its taps.
    pub fn unpool(&self, w: &mut Writer, g: &View, choice: Option<&View>) -> View {
        match choice {
            Some(choice) => self.back(w, &[g, choice], &self.tap_numbers(), false, |v| {
                (v[2] * v[1].equals(v[2])).select(v[0], 0.0)
            }),
            None => self.back(w, &[g], &self.tap_numbers(), false, |v| v[1].select(v[0], 0.0)),
        }
    }

    /// For each element of the image, sums `rule` of the `values` of each window that covers it and
    /// of the tap that does.
    ///
    /// With a stride s, the places q · s + r for one r are met by every s-th tap only. So the loop's sets are
    /// those of [`Phases`]: r, q and t.
    fn back(
        &self,
        w: &mut Writer,
        values: &[&View],
        filters: &View,
        rows: bool,
        rule: for<'e> fn(&[Expr<'e>]) -> Expr<'e>,
    ) -> View {
        let mut filters = filters.clone();
        let mut windows = self.windows.to_vec();
        for (spatial, window) in
            windows.iter_mut().enumerate().filter(|(_, w)| w.stride > 1 && w.dilation > 1)
        {
            // Both at once are rare, and the dilation is written out as zeros.
            let copy = w.map(&[&filters], |v| v[0] + 0.0);
            filters = spread(w, &copy, spatial + 2, window.dilation);
            window.taps = (window.taps - 1) * window.dilation + 1;
            window.dilation = 1;
        }
        let this = Sliding { windows: &windows, groups: self.groups };
        let phases = Vec::from_iter(windows.iter().map(Phases::of));
        let lens = |len: fn(&Phases) -> usize| Vec::from_iter(phases.iter().map(len));
        let lead = vec![values[0].dims[0], self.groups, filters.dims[0] / self.groups, filters.dims[1]];
        let space = [lead, lens(|p| p.count), lens(|p| p.places), lens(|p| p.turns)].concat();
        let window_at = |spatial: usize| {
            let dilation = windows[spatial].dilation as isize;
            (phases[spatial].window, vec![(this.axis(1, spatial), 1), (this.axis(2, spatial), -dilation)])
        };
        let mut views: Vec<View> = values.iter().map(|view| lay(view, &space, OUTER, window_at)).collect();
        views.push(lay_filters(&filters, &space, |spatial| {
            let stride = windows[spatial].stride as isize;
            (phases[spatial].tap, vec![(this.axis(0, spatial), 1), (this.axis(2, spatial), stride)])
        }));
        let folded = [this.set(2), vec![OUTER]].concat();
        let pixel =
            Vec::from_iter((0..windows.len()).flat_map(|spatial| [1, 0].map(|set| this.axis(set, spatial))));
        let order = [&[IMAGE], &pixel[..], &[GROUP, INNER], &folded].concat();
        let sums = w.fold(Over::sum(&folded).and_rows(rows).in_order(&order), &Vec::from_iter(&views), rule);

        // Interleaves the phases, with zeros for those that no tap meets, and cuts off what lies outside the image.
        let pad = |sums: View, (spatial, window): (usize, &Window)| {
            sums.along(this.axis(0, spatial), 0, 1, window.stride)
        };
        let interleaved = windows.iter().enumerate().fold(sums, pad).transposed(&order);
        let lens = phases.iter().zip(&windows).map(|(phases, window)| phases.places * window.stride);
        let shape =
            Vec::from_iter([space[IMAGE]].into_iter().chain(lens).chain([self.groups * space[INNER]]));
        let channels_first = Vec::from_iter([0, shape.len() - 1].into_iter().chain(1..shape.len() - 1));
        let cut = |image: View, (spatial, window): (usize, &Window)| {
            image.along(spatial + 2, phases[spatial].start as isize, 1, window.len)
        };
        windows.iter().enumerate().fold(w.reshape(&interleaved, &shape).transposed(&channels_first), cut)
    }
}

/// The way back along one axis with a stride s: place q · s + r − `start` of the image is met by the taps
/// `tap` + r + t · s of the windows `window` + q − t.
struct Phases {
    /// How many values r, q and t take.
    count: usize,
    places: usize,
    turns: usize,
    start: usize,
    tap: isize,
    window: isize,
}

impl Phases {
    fn of(&Window { taps, stride, padding, len, .. }: &Window) -> Self {
        let turns = taps.div_ceil(stride);
        let over = padding % stride;
        // Counted from the image's own edge, the result needs no cutting. It is taken unless it costs a turn.
        let from_edge = over > 0 && taps + stride - over <= turns * stride;
        let start = if from_edge { 0 } else { over };
        Self {
            count: if from_edge { stride } else { stride.min(taps) },
            places: (start + len).div_ceil(stride),
            turns,
            start,
            tap: if from_edge { over as isize - stride as isize } else { 0 },
            window: (padding / stride + usize::from(from_edge)) as isize,
        }
    }
}
