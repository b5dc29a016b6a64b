//! Writes a program, one instruction at a time, from formulas on views.
//!
//! A result lies in memory as its largest operand does. So a layout that a product has chosen, such as an
//! image's channels side by side, lasts through the operations after it.

use std::collections::HashMap;
use std::sync::Arc;

use super::tangents::TangentRule;
use super::{
    Fold, Instr, Join, Kink, Location, Program, Read, Scattered, Size, SlotId, Stage, Tensor, TensorId, View,
};
use crate::base::shape::broadcast;
use crate::program::formula::{Expr, Formula};

/// What an instruction folds.
#[derive(Clone, Copy)]
pub(crate) struct Over<'a> {
    pub axes: &'a [usize],
    pub rows: bool,
    pub fold: Fold,
    /// The order of the loop's axes, and so of the result's in memory, in place of an operand's.
    pub order: Option<&'a [usize]>,
}

impl<'a> Over<'a> {
    pub fn sum(axes: &'a [usize]) -> Self {
        Self { axes, rows: false, fold: Fold::Sum, order: None }
    }

    pub fn max(axes: &'a [usize]) -> Self {
        Self { fold: Fold::Max, ..Self::sum(axes) }
    }

    pub fn and_rows(self, rows: bool) -> Self {
        Self { rows, ..self }
    }

    pub fn in_order(self, order: &'a [usize]) -> Self {
        Self { order: Some(order), ..self }
    }
}

pub(crate) struct Writer {
    pub program: Program,
    /// Given to the tensors made from now on.
    pub label: Arc<str>,
    /// The first tensor of the present phase.
    phase_start: TensorId,
    /// Some results, each with the rule for its tangent, or with the terms that it sums.
    pub(super) rules: HashMap<TensorId, (View, TangentRule)>,
    pub(super) scattered: HashMap<TensorId, (View, Scattered)>,
}

impl Writer {
    pub fn new() -> Self {
        let mut writer = Self::after(Program::default());
        writer.begin(Stage::Forward);
        writer
    }

    /// Goes on with a program, from its next phase.
    pub fn after(program: Program) -> Self {
        Self { program, label: "".into(), phase_start: 0, rules: HashMap::new(), scattered: HashMap::new() }
    }

    /// Starts the first phase of a stage, and returns its number.
    pub fn begin(&mut self, stage: Stage) -> usize {
        self.phase_start = self.program.tensors.len();
        self.program.add_phase(stage, Vec::new());
        self.program.phases.len() - 1
    }

    /// Starts the next phase of the present stage, and returns its number.
    pub fn next_phase(&mut self) -> usize {
        self.begin(self.program.stages.last())
    }

    pub(super) fn tensor(&mut self, size: Size, location: Option<Location>) -> TensorId {
        let encoding = location.map(|at| self.program.encoding_of(at.slot)).unwrap_or_default();
        self.program.tensors.push(Tensor {
            location,
            encoding,
            ..Tensor::temporary(size, self.label.clone())
        });
        self.program.tensors.len() - 1
    }

    pub fn is_batched(&self, view: &View) -> bool {
        view.read.tensor.is_some_and(|tensor| self.program.tensors[tensor].size.batched)
    }

    /// What a slot holds when the phase starts.
    pub fn load(&mut self, location: Location, dims: &[usize]) -> View {
        let size = Size { len: dims.iter().product(), batched: self.program.slots[location.slot].batched };
        View::whole(self.tensor(size, Some(location)), dims)
    }

    /// All of a slot, each part with its place. Unless it has rows, no part is longer than `span`.
    pub fn load_parts(&mut self, slot: SlotId, span: usize) -> Vec<(Location, View)> {
        let Size { len, batched } = self.program.slots[slot];
        let span = if batched { len } else { span };
        let places = (0..len).step_by(span).map(|offset| Location { slot, offset });
        places.map(|at| (at, self.load(at, &[span.min(len - at.offset)]))).collect()
    }

    /// Puts `view`'s values in a slot, by computing them there if that is possible.
    pub fn store(&mut self, view: &View, location: Location) -> View {
        let movable = |tensor: &TensorId| {
            let known = &self.program.tensors[*tensor];
            *tensor >= self.phase_start
                && known.location.is_none()
                && known.size.len == view.len()
                && view.is_contiguous()
        };
        let tensor = view.read.tensor.filter(movable).unwrap_or_else(|| self.copy(view));
        self.program.tensors[tensor].location = Some(location);
        View::whole(tensor, &view.dims)
    }

    /// The same values in a slot of their own, unless an earlier phase has stored them.
    pub fn keep(&mut self, view: &View) -> View {
        if view.read.tensor.is_some_and(|tensor| {
            tensor < self.phase_start && self.program.tensors[tensor].location.is_some()
        }) {
            return view.clone();
        }
        let slot = self.program.add_slot(Size { len: view.len(), batched: self.is_batched(view) });
        self.store(view, Location::start(slot))
    }

    /// Each row's number within a run, from 0.
    pub fn row_numbers(&mut self) -> View {
        let out = self.tensor(Size::per_row(1), None);
        self.add(Instr::map(out, vec![1], true, Formula::identity(), vec![Read::plain(None, vec![1])]));
        View::whole(out, &[])
    }

    /// Fills a whole slot with one value.
    pub fn fill(&mut self, slot: SlotId, value: f64) {
        let size = self.program.slots[slot];
        let formula = Formula::record(1, |v| v[0].constant(value)).0;
        let out = self.tensor(size, Some(Location::start(slot)));
        self.add(Instr::map(out, vec![size.len], size.batched, formula, Vec::new()));
    }

    pub(super) fn add(&mut self, instr: Instr) {
        self.program.phases.last_mut().expect("a program has a phase").push(instr);
    }

    fn copy(&mut self, view: &View) -> TensorId {
        let order = Vec::from_iter(0..view.dims.len());
        let copy = self.compute(Over::sum(&[]).in_order(&order), &[view], |x| x[0]);
        copy.read.tensor.expect("a result is a tensor")
    }

    /// The same values in a tensor of their own, unless they are contiguous already.
    pub fn contiguous(&mut self, view: &View) -> View {
        if view.is_contiguous() { view.clone() } else { View::whole(self.copy(view), &view.dims) }
    }

    /// The same values in a tensor like the one that `whole` covers: in its order, and with rows if that has them.
    pub fn laid_like(&mut self, view: &View, whole: &View) -> View {
        let view = view.broadcast(&whole.dims).transposed(&whole.order());
        let len = whole.len();
        let fits = |&tensor: &TensorId| view.is_contiguous() && self.program.tensors[tensor].size.len == len;
        let mut tensor = view.read.tensor.filter(fits).unwrap_or_else(|| self.copy(&view));
        if self.is_batched(whole) && !self.is_batched(&view) {
            let each_row = Read::plain(Some(tensor), vec![0, 1]);
            tensor = self.tensor(Size::per_row(len), None);
            self.add(Instr::map(tensor, vec![1, len], true, Formula::identity(), vec![each_row]));
        }
        View::laid_out(tensor, &whole.dims, &whole.order())
    }

    /// The same values with their padding written out.
    pub fn unguarded(&mut self, view: &View) -> View {
        if view.read.guards.is_empty() {
            view.clone()
        } else {
            self.compute(Over::sum(&[]), &[view], |x| x[0])
        }
    }

    pub fn reshape(&mut self, view: &View, dims: &[usize]) -> View {
        view.reshaped(dims).unwrap_or_else(|| View::whole(self.copy(view), dims))
    }

    /// Applies `rule` to each element of the views, which broadcast.
    pub fn map(&mut self, views: &[&View], rule: impl for<'a> FnOnce(&[Expr<'a>]) -> Expr<'a>) -> View {
        self.fold(Over::sum(&[]), views, rule)
    }

    /// Like [`Writer::map`], then folds some axes, which stay with length 1.
    pub fn fold(
        &mut self,
        over: Over,
        views: &[&View],
        rule: impl for<'a> FnOnce(&[Expr<'a>]) -> Expr<'a>,
    ) -> View {
        let dims = common_dims(views);
        let (formula, used) = Formula::record(views.len(), rule);
        if formula == Formula::identity()
            && over.axes.iter().all(|&axis| dims[axis] == 1)
            && !(over.rows && self.is_batched(views[used[0]]))
        {
            return views[used[0]].broadcast(&dims);
        }
        let operands: Vec<&View> = used.iter().map(|&number| views[number]).collect();
        self.push(&dims, over, &operands, formula, None)
    }

    /// Sums `rule` over the rows and over all elements.
    pub fn total(&mut self, views: &[&View], rule: impl for<'a> FnOnce(&[Expr<'a>]) -> Expr<'a>) -> View {
        let dims = common_dims(views);
        let axes: Vec<usize> = (0..dims.len()).collect();
        let sum = self.compute(Over::sum(&axes).and_rows(true), views, rule);
        self.reshape(&sum, &[])
    }

    /// The largest magnitude in some views, over the rows too. See [`Expr::magnitude`].
    pub fn peak(&mut self, views: &[View]) -> View {
        let mut peak: Option<View> = None;
        for view in views {
            let all = Vec::from_iter(0..view.dims.len());
            let view_peak = self.fold(Over::max(&all).and_rows(true), &[view], |v| v[0].magnitude());
            let view_peak = self.reshape(&view_peak, &[]);
            peak = Some(
                peak.map_or(view_peak.clone(), |peak| self.map(&[&peak, &view_peak], |v| v[0].max(v[1]))),
            );
        }
        peak.expect("there is a view")
    }

    /// Like [`Writer::fold`], but always gives a tensor of its own.
    pub fn compute(
        &mut self,
        over: Over,
        views: &[&View],
        rule: impl for<'a> FnOnce(&[Expr<'a>]) -> Expr<'a>,
    ) -> View {
        let (formula, used) = Formula::record(views.len(), rule);
        let operands: Vec<&View> = used.iter().map(|&number| views[number]).collect();
        self.push(&common_dims(views), over, &operands, formula, None)
    }

    /// The order in memory of the first of the largest operands.
    fn order_like(&self, dims: &[usize], operands: &[&View]) -> Vec<usize> {
        let size = |view: &View| {
            let moving = view.dims.iter().zip(&view.read.at.strides).filter(|(_, stride)| **stride != 0);
            (view.read.tensor.is_some(), moving.map(|(len, _)| len).product::<usize>(), self.is_batched(view))
        };
        let largest = operands.iter().rev().max_by_key(|view| size(view));
        largest.map_or(Vec::from_iter(0..dims.len()), |view| view.broadcast(dims).order())
    }

    /// The elements of `table` at `index` along an axis. On the other axes the two broadcast.
    pub fn gather(&mut self, table: &View, axis: usize, index: &View) -> View {
        let (first, stride) = self.table(table, axis);
        self.map(&[&first, index], |v| v[0].lookup(stride, v[1]))
    }

    /// For [`Expr::lookup`] along an axis: the first elements, and the stride.
    pub fn table(&mut self, table: &View, axis: usize) -> (View, usize) {
        let is_plain = table.read.guards.is_empty() && table.read.at.strides[axis] >= 0;
        let table = if is_plain { table.clone() } else { View::whole(self.copy(table), &table.dims) };
        (table.along(axis, 0, 1, 1), table.read.at.strides[axis] as usize)
    }

    /// The transpose of [`Writer::gather`]: folds `values` into a result with `dims`, at `index` along
    /// `over`'s one axis. See [`Fold::Scatter`].
    pub fn scatter(&mut self, dims: &[usize], over: Over, values: &View, index: &View) -> View {
        self.join(dims, over, if over.fold == Fold::Max { Join::Max } else { Join::Sum }, values, index)
    }

    /// Replaces the elements at `index` along an axis of the array with `dims` in a slot. See [`Join::Put`].
    pub fn put(
        &mut self,
        (location, dims): (Location, &[usize]),
        axis: usize,
        values: &View,
        index: &View,
    ) -> View {
        let result = self.join(dims, Over::sum(&[axis]).and_rows(true), Join::Put, values, index);
        self.store(&result, location)
    }

    fn join(&mut self, dims: &[usize], over: Over, join: Join, values: &View, index: &View) -> View {
        let axis = over.axes[0];
        let len = dims.iter().product();
        let places = View::counting(dims, 0, 1);
        let fold = Fold::Scatter { stride: places.read.at.strides[axis] as usize, join };
        let views = [values, index, &places.along(axis, 0, 1, 1)];
        let size = Size { len, batched: !over.rows && views.iter().any(|view| self.is_batched(view)) };
        let space = common_dims(&views);
        let all = Over { axes: &Vec::from_iter(0..space.len()), rows: true, fold, order: None };
        let out = self.push(&space, all, &views, Formula::identity(), Some(size));
        View { read: Read { tensor: out.read.tensor, ..places.read }, ..places }
    }

    /// Records which piece of a function each element is on, in a way that the check can follow.
    pub fn kink(
        &mut self,
        views: &[&View],
        piece: impl for<'a> FnOnce(&[Expr<'a>]) -> Expr<'a>,
        distance: impl for<'a> FnOnce(&[Expr<'a>]) -> Expr<'a>,
    ) -> View {
        let order = self.order_like(&common_dims(views), views);
        let choice = self.compute(Over::sum(&[]).in_order(&order), views, piece);
        let distance = self.compute(Over::sum(&[]).in_order(&order), views, distance);
        self.mark_kink(&choice, &distance, &distance);
        choice
    }

    /// Like [`Writer::kink`], for the last two results, of which the second reads `scale`.
    pub fn mark_kink(&mut self, choice: &View, distance: &View, scale: &View) {
        if let [Some(choice), Some(distance), Some(scale)] =
            [choice, distance, scale].map(|view| view.read.tensor)
        {
            self.program.kinks.push(Kink { choice, distance, scale });
        }
    }

    /// `scattered` is the size of a scatter's result, to which its third read's addresses refer.
    fn push(
        &mut self,
        dims: &[usize],
        over: Over,
        operands: &[&View],
        formula: Formula,
        scattered: Option<Size>,
    ) -> View {
        let order = &over.order.map_or_else(|| self.order_like(dims, operands), <[usize]>::to_vec);
        let mut result = dims.to_vec();
        over.axes.iter().for_each(|&axis| result[axis] = 1);
        let batched = operands.iter().any(|view| self.is_batched(view));
        let reads: Vec<Read> = operands.iter().map(|view| view.broadcast(dims).read).collect();
        let size_of = |read: &Read| read.tensor.map(|tensor| self.program.tensors[tensor].size);
        for (read, size) in reads.iter().filter_map(|read| Some((read, size_of(read)?))) {
            // The kernels run without bounds checks on the strength of this. They clamp guarded reads.
            let (low, high) = read.at.bounds(dims);
            assert!(
                !read.guards.is_empty() || low >= 0 && high < size.len as isize,
                "a view leaves its tensor"
            );
        }

        // An axis is `Some(number)`, or `None` for the rows.
        let side = |folded: bool| {
            let side_axes = order
                .iter()
                .copied()
                .filter(move |axis| dims[*axis] > 1 && over.axes.contains(axis) == folded);
            (batched && over.rows == folded).then_some(None).into_iter().chain(side_axes.map(Some))
        };
        let strides_on = |axis: Option<usize>| -> Vec<isize> {
            let mut strides = Vec::new();
            for (number, read) in reads.iter().enumerate() {
                let size = size_of(read).or(scattered.filter(|_| number == 2));
                let row = size.filter(|size| size.batched).map_or(0, |size| size.len as isize);
                strides.push(axis.map_or(row, |axis| read.at.strides[axis]));
                strides
                    .extend(read.guards.iter().map(|(guard, _)| axis.map_or(0, |axis| guard.strides[axis])));
            }
            strides
        };
        // Neighbouring axes become one wherever every read runs evenly across both.
        let mut axes: Vec<(usize, Vec<isize>)> = Vec::new();
        let mut kept = 0;
        let mut rows_axis = None;
        for folded in [false, true] {
            kept = axes.len();
            for axis in side(folded) {
                let len = axis.map_or(1, |axis| dims[axis]);
                let strides = strides_on(axis);
                rows_axis = rows_axis.or(axis.is_none().then_some(axes.len()));
                match axes[kept..].last_mut() {
                    Some(outer) if outer.1.iter().zip(&strides).all(|(&o, &s)| o == s * len as isize) => {
                        *outer = (outer.0 * len, strides);
                    }
                    _ => axes.push((len, strides)),
                }
            }
        }
        if scattered.is_some() && axes.is_empty() {
            axes.push((1, vec![0; reads.iter().flat_map(Read::linears).count()]));
        }
        let mut reads = reads;
        for (number, linear) in reads.iter_mut().flat_map(Read::linears_mut).enumerate() {
            linear.strides = axes.iter().map(|(_, strides)| strides[number]).collect();
        }
        let dims: Vec<usize> = axes.iter().map(|(len, _)| *len).collect();
        let size = Size { len: dims[..kept].iter().product(), batched: batched && !over.rows };
        let out = self.tensor(scattered.unwrap_or(size), None);
        self.add(Instr { out, dims, kept, rows_axis, fold: over.fold, formula, reads });
        View::laid_out(out, &result, order)
    }
}

/// The shape that the views broadcast to.
pub(crate) fn common_dims(views: &[&View]) -> Vec<usize> {
    views
        .iter()
        .try_fold(Vec::new(), |dims, view| broadcast(&dims, &view.dims))
        .expect("the graph checked the shapes")
}
