//! Writes a program, one instruction at a time, from formulas on views.

use std::sync::Arc;

use super::{Fold, Instr, Kink, Location, Program, Read, Size, Tensor, TensorId, View};
use crate::base::shape::broadcast;
use crate::program::formula::{Expr, Formula, Step};

/// What an instruction folds.
#[derive(Clone, Copy)]
pub(crate) struct Over<'a> {
    pub axes: &'a [usize],
    pub rows: bool,
    pub fold: Fold,
}

impl<'a> Over<'a> {
    pub fn sum(axes: &'a [usize]) -> Self {
        Self { axes, rows: false, fold: Fold::Sum }
    }

    pub fn max(axes: &'a [usize]) -> Self {
        Self { axes, rows: false, fold: Fold::Max }
    }

    pub fn and_rows(self, rows: bool) -> Self {
        Self { rows, ..self }
    }
}

pub(crate) struct Writer {
    pub program: Program,
    /// Given to the tensors made from now on.
    pub label: Arc<str>,
    /// The first tensor of the present phase.
    phase_start: TensorId,
}

impl Writer {
    pub fn new() -> Self {
        Self {
            program: Program { phases: vec![Vec::new()], ..Program::default() },
            label: "".into(),
            phase_start: 0,
        }
    }

    /// Starts the next phase, and returns its number.
    pub fn next_phase(&mut self) -> usize {
        self.phase_start = self.program.tensors.len();
        self.program.phases.push(Vec::new());
        self.program.phases.len() - 1
    }

    fn tensor(&mut self, size: Size, location: Option<Location>) -> TensorId {
        self.program.tensors.push(Tensor { size, location, label: self.label.clone() });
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

    fn copy(&mut self, view: &View) -> TensorId {
        self.compute(&view.dims, Over::sum(&[]), &[view], |x| x[0])
    }

    /// The same values in a tensor of their own, unless they are contiguous already.
    pub fn contiguous(&mut self, view: &View) -> View {
        if view.is_contiguous() { view.clone() } else { View::whole(self.copy(view), &view.dims) }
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
        let mut result = dims.clone();
        over.axes.iter().for_each(|&axis| result[axis] = 1);
        let (formula, used) = Formula::record(views.len(), rule);
        if formula.steps == [Step::Operand(0)]
            && result == dims
            && !(over.rows && self.is_batched(views[used[0]]))
        {
            return views[used[0]].broadcast(&dims);
        }
        let operands: Vec<&View> = used.iter().map(|&number| views[number]).collect();
        View::whole(self.push(&dims, over, &operands, formula), &result)
    }

    /// Sums `rule` over the rows and over all elements.
    pub fn total(&mut self, views: &[&View], rule: impl for<'a> FnOnce(&[Expr<'a>]) -> Expr<'a>) -> View {
        let dims = common_dims(views);
        let axes: Vec<usize> = (0..dims.len()).collect();
        View::whole(self.compute(&dims, Over::sum(&axes).and_rows(true), views, rule), &[])
    }

    /// Like [`Writer::fold`], but always gives a tensor of its own.
    pub fn compute(
        &mut self,
        dims: &[usize],
        over: Over,
        views: &[&View],
        rule: impl for<'a> FnOnce(&[Expr<'a>]) -> Expr<'a>,
    ) -> TensorId {
        let (formula, used) = Formula::record(views.len(), rule);
        let operands: Vec<&View> = used.iter().map(|&number| views[number]).collect();
        self.push(dims, over, &operands, formula)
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
        let (axis, len) = (over.axes[0], dims.iter().product());
        let places = View::counting(dims, 0, 1);
        let fold =
            Fold::Scatter { stride: places.read.at.strides[axis] as usize, max: over.fold == Fold::Max };
        let views = [values, index, &places.along(axis, 0, 1, 1)];
        let size = Size { len, batched: !over.rows && views.iter().any(|view| self.is_batched(view)) };
        let space = common_dims(&views);
        let all = Over { axes: &Vec::from_iter(0..space.len()), rows: true, fold };
        let out = self.push_scattering(&space, all, &views, Formula::record(1, |v| v[0]).0, Some(size));
        View::whole(out, dims)
    }

    /// Records which piece of a function each element is on, in a way that the check can follow.
    pub fn kink(
        &mut self,
        views: &[&View],
        piece: impl for<'a> FnOnce(&[Expr<'a>]) -> Expr<'a>,
        distance: impl for<'a> FnOnce(&[Expr<'a>]) -> Expr<'a>,
    ) -> View {
        let dims = common_dims(views);
        let choice = self.compute(&dims, Over::sum(&[]), views, piece);
        let distance = self.compute(&dims, Over::sum(&[]), views, distance);
        self.program.kinks.push(Kink { choice, distance, scale: distance });
        View::whole(choice, &dims)
    }

    /// Like [`Writer::kink`], for the last two results, of which the second reads `scale`.
    pub fn mark_kink(&mut self, choice: &View, distance: &View, scale: &View) {
        if let [Some(choice), Some(distance), Some(scale)] =
            [choice, distance, scale].map(|view| view.read.tensor)
        {
            self.program.kinks.push(Kink { choice, distance, scale });
        }
    }

    fn push(&mut self, dims: &[usize], over: Over, operands: &[&View], formula: Formula) -> TensorId {
        self.push_scattering(dims, over, operands, formula, None)
    }

    /// `scattered` is the size of a scatter's result, to which its third read's addresses refer.
    fn push_scattering(
        &mut self,
        dims: &[usize],
        over: Over,
        operands: &[&View],
        formula: Formula,
        scattered: Option<Size>,
    ) -> TensorId {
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
            let own =
                (0..dims.len()).filter(move |axis| dims[*axis] > 1 && over.axes.contains(axis) == folded);
            (batched && over.rows == folded).then_some(None).into_iter().chain(own.map(Some))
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
        let (mut kept, mut rows_axis) = (0, None);
        for folded in [false, true] {
            kept = axes.len();
            for axis in side(folded) {
                let (len, strides) = (axis.map_or(1, |axis| dims[axis]), strides_on(axis));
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
        let instr = Instr { out, dims, kept, rows_axis, fold: over.fold, formula, reads };
        self.program.phases.last_mut().expect("a program has a phase").push(instr);
        out
    }
}

/// The shape that the views broadcast to.
pub(crate) fn common_dims(views: &[&View]) -> Vec<usize> {
    views
        .iter()
        .try_fold(Vec::new(), |dims, view| broadcast(&dims, &view.dims))
        .expect("the graph checked the shapes")
}
