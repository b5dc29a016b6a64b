//! The operators that read or write at indices, which may come from the data.

use super::counting;
use super::picking::pick;
use crate::graph::{Bounds, Op};
use crate::model::onnx::call::Call;
use crate::model::onnx::lowering::Lowering;
use crate::model::onnx::rows::{ALONG_BATCH, PAIRS_ROWS, USES_BATCH_SIZE, across};
use crate::model::onnx::tensor::Type;
use crate::model::onnx::value::{Element, Fault, Lowered, OnnxValue, Place, require};

impl Lowering {
    /// Indices that are made to lie within `bounds`, and to count from the start. One outside is an error: now if
    /// it is known, and otherwise when the model runs.
    pub fn checked(&mut self, indices: &OnnxValue, bounds: Bounds) -> Lowered {
        require(indices.element_type.is_integer(), || "its indices must be integers".to_owned())?;
        let known = indices.known().unwrap_or_default();
        let len = bounds.most + 1.0;
        if known.iter().any(Element::follows_batch) {
            return Err(USES_BATCH_SIZE);
        }
        if let Some(wrong) = known.iter().find(|index| !bounds.holds(index.value)) {
            return Err(format!("index {} is outside a length of {len}", wrong.value).into());
        }
        let guarded = self.apply(Op::Guard(bounds), std::slice::from_ref(indices), indices.places.clone())?;
        self.with("Wrap", &guarded, len)
    }

    /// [`Op::Gather`], at indices that are in range.
    pub fn look_up(&mut self, x: &OnnxValue, axis: usize, indices: &OnnxValue) -> Lowered {
        let mut operands = [across(x, &[axis])?, across(indices, &[axis])?];
        let places = self.common_places(&mut operands, &[axis])?;
        self.apply(Op::Gather(axis), &operands, places)
    }

    /// `x` with `updates` joined into it along an axis, at indices that are in range. On the other axes the
    /// updates may stop short.
    fn write(
        &mut self,
        call: &Call,
        x: &OnnxValue,
        axis: usize,
        indices: &OnnxValue,
        updates: &OnnxValue,
    ) -> Lowered {
        let (x, len) = (across(x, &[axis])?, x.shape[axis]);
        let scatter = |lowering: &mut Self, values: &OnnxValue, max: bool| {
            let mut operands = [across(values, &[axis])?, across(indices, &[axis])?];
            let places = lowering.common_places(&mut operands, &[axis])?;
            lowering.apply(Op::Scatter { axis, len, max }, &operands, places)
        };
        let widened = |lowering: &mut Self, part: OnnxValue, number: f64| {
            let have = lowering.full_shape(updates);
            let need = lowering.full_shape(&x);
            let mut short =
                (0..x.rank()).filter(|&other_axis| other_axis != axis && have[other_axis] < need[other_axis]);
            short.try_fold(part, |part, other_axis| {
                lowering.padded(&part, other_axis, [0, need[other_axis] - have[other_axis]], number)
            })
        };
        match call.choice("reduction", &["none", "add", "max", "min"])? {
            "add" => {
                let sums = scatter(self, updates, false)?;
                let sums = widened(self, sums, 0.0)?;
                self.map("Add", [&x, &sums])
            }
            "none" => {
                // Of several updates for one place, the last stays.
                let order = self.indices_along(updates, axis)?;
                let order = self.regroup(&order, 0..0, &vec![1; axis])?;
                let last = scatter(self, &order, true)?;
                let written = self.with("Greater", &last, -1.0)?;
                let last = self.with("Max", &last, 0.0)?;
                let new = self.look_up(updates, axis, &last)?;
                let written = self.apply(Op::Expand(new.shape.clone()), &[written], new.places.clone())?;
                let written = widened(self, written, 0.0)?;
                let new = widened(self, new, 0.0)?;
                self.map("Where", [&written, &new, &x])
            }
            extreme => {
                let sign = if extreme == "max" { 1.0 } else { -1.0 };
                let signed = self.scaled(updates, sign)?;
                let peaks = scatter(self, &signed, true)?;
                let peaks = widened(self, peaks, f64::NEG_INFINITY)?;
                let peaks = self.scaled(&peaks, sign)?;
                self.map(if sign > 0.0 { "Max" } else { "Min" }, [&x, &peaks])
            }
        }
    }
}

/// A look-up by tuples of indices, laid out for one row on three axes: before, indexed and after.
struct Tuples {
    table: OnnxValue,
    indices: OnnxValue,
    /// Of what the tuples pick.
    shape: Vec<usize>,
    places: Vec<Place>,
}

impl Tuples {
    /// `components` index the axes from `first` on. If `matched`, they have the axes before that too.
    /// Each comes with its step from row to row.
    fn new(
        lowering: &mut Lowering,
        x: &OnnxValue,
        (first, matched): (usize, bool),
        components: &[(OnnxValue, Option<OnnxValue>)],
        from_start: bool,
    ) -> Lowered<Self> {
        let like = &components[0].0;
        let end = first + components.len();
        let matched_axes = if matched { first } else { 0 };
        let shape = [&x.shape[..first], &like.shape[matched_axes..], &x.shape[end..]].concat();
        // Whether each row's indices lead into that row, which begins `inner` further along `axis` than the last.
        let steps_by = |axis: Option<usize>, inner: usize| {
            components.iter().zip(first..).all(|((_, step), indexed_axis)| {
                let wanted = Element::plain(if Some(indexed_axis) == axis { inner as f64 } else { 0.0 });
                step.as_ref()
                    .and_then(OnnxValue::known)
                    .is_some_and(|all| all.iter().all(|&step| step == wanted))
            })
        };
        let moved = |place: &Place| Place { axis: place.axis + first - matched_axes, ..*place };
        let of_indices =
            Vec::from_iter(like.places.iter().filter(|place| place.axis >= matched_axes).map(moved));
        let is_plain = steps_by(None, 0);
        let mut places = Vec::new();
        let mut counted = None;
        if x.places.is_empty() && is_plain {
            places.clone_from(&of_indices);
        }
        for &place in &x.places {
            if (first..end).contains(&place.axis) {
                if x.shape[place.axis] == place.inner && steps_by(Some(place.axis), place.inner) {
                    places.extend(&of_indices);
                    counted = Some(place.axis);
                }
            } else if is_plain && place.axis < matched_axes {
                places.extend(like.places.contains(&place).then_some(place));
            } else if is_plain && like.places.is_empty() {
                let axis = if place.axis < first { place.axis } else { place.axis + shape.len() - x.rank() };
                places.push(Place { axis, ..place });
            }
        }
        if places.is_empty() && !(x.places.is_empty() && like.places.is_empty()) {
            return Err(if like.places.is_empty() { ALONG_BATCH } else { PAIRS_ROWS });
        }
        require(like.shape[..matched_axes] == x.shape[..matched_axes], || {
            format!("its indices do not fit shape {:?}", x.shape)
        })?;

        let mut linear: Option<OnnxValue> = None;
        for ((component, _), axis) in components.iter().zip(first..) {
            let mut bounds = Bounds::of_axis(x.shape[axis]);
            if from_start || counted == Some(axis) {
                bounds.least = 0.0;
            }
            let index = lowering.checked(component, bounds)?;
            linear = Some(match linear {
                Some(outer) => {
                    let outer = lowering.scaled(&outer, x.shape[axis] as f64)?;
                    lowering.map("Add", [&outer, &index])?
                }
                None => index,
            });
        }
        let count = |lens: &[usize]| lens.iter().product::<usize>();
        let linear = linear.ok_or_else(|| "its tuples of indices are empty".to_owned())?;
        let table = vec![count(&x.shape[..first]), count(&x.shape[first..end]), count(&x.shape[end..])];
        let indices = vec![count(&like.shape[..matched_axes]), count(&like.shape[matched_axes..]), 1];
        let table = lowering.reshape_row(x, table, Vec::new())?;
        Ok(Self { table, indices: lowering.reshape_row(&linear, indices, Vec::new())?, shape, places })
    }

    /// For indices whose last axis holds a tuple.
    fn along_last(
        lowering: &mut Lowering,
        x: &OnnxValue,
        indices: &OnnxValue,
        matched: usize,
    ) -> Lowered<Self> {
        let last = indices.axis(-1)?;
        require(
            matched <= last && (1..=x.rank().saturating_sub(matched)).contains(&indices.shape[last]),
            || format!("indices of shape {:?} do not fit shape {:?}", indices.shape, x.shape),
        )?;
        let (first, step) = counting::split(lowering, indices)?;
        let mut component = |all: &OnnxValue, number: usize| {
            let one = lowering.part(&across(all, &[last])?, last, number, 1)?;
            lowering.without_axes(&one, &[last])
        };
        let both = |number: usize| {
            let step = match &step {
                Some(step) if counting::counts(indices) => Some(component(step, number)?),
                _ => no_step(indices),
            };
            Ok((component(&first, number)?, step))
        };
        let components = (0..indices.shape[last]).map(both).collect::<Lowered<Vec<_>>>()?;
        Self::new(lowering, x, (matched, true), &components, false)
    }

    fn read(self, lowering: &mut Lowering) -> Lowered {
        let picked = lowering.look_up(&self.table, 1, &self.indices)?;
        lowering.reshape_row(&picked, self.shape, self.places)
    }
}

/// The step of indices that do not count the rows.
fn no_step(indices: &OnnxValue) -> Option<OnnxValue> {
    (!counting::counts(indices)).then(|| OnnxValue::scalar(Type::I64, 0.0))
}

pub(super) fn gather(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let indices = call.input(1)?;
    let axis = call.axis(0)?;
    if let Some(known) = indices.known().filter(|_| counts_from_start(call)) {
        require(known.iter().all(|index| index.value >= 0.0), || "an index is negative".to_owned())?;
    }
    if let Some(sliced) = pick(lowering, call, axis)? {
        return Ok(sliced);
    }
    let component = match counting::counts(indices) {
        true => counting::split(lowering, indices)?,
        false => (indices.clone(), no_step(indices)),
    };
    let found =
        Tuples::new(lowering, x, (axis, false), &[component], counts_from_start(call))?.read(lowering)?;
    let Some(padding) = padding_index(call).filter(|_| axis == 0 && x.rank() == 2) else { return Ok(found) };
    let is_padding = lowering.with("Equal", indices, padding)?;
    let is_padding = lowering.regroup(&is_padding, indices.rank()..indices.rank(), &[1])?;
    let fixed = lowering.map("Detach", [&found])?;
    lowering.map("Where", [&is_padding, &fixed, &found])
}

/// Whether a negative index is an error, as in PyTorch's embeddings. ONNX would count it from the end.
fn counts_from_start(call: &Call) -> bool {
    call.node.metadata_props.iter().any(|entry| entry.key == "nilgrad.indices" && entry.value == "from 0")
}

/// An embedding's `padding_idx`, whose row gets no gradient. ONNX has no place for it, but PyTorch's exporter notes
/// the call that a node comes from.
fn padding_index(call: &Call) -> Option<f64> {
    let noted = call.node.metadata_props.iter().find(|entry| entry.key == "pkg.torch.onnx.fx_node")?;
    let (_, arguments) = noted.value.split_once("aten.embedding.default](args = (")?;
    arguments.split([',', ')']).nth(2)?.trim().parse::<u32>().ok().map(f64::from)
}

pub(super) fn gather_nd(lowering: &mut Lowering, call: &Call) -> Lowered {
    let matched = usize::try_from(call.int("batch_dims")?.unwrap_or(0)).unwrap_or(usize::MAX);
    Tuples::along_last(lowering, call.input(0)?, call.input(1)?, matched)?.read(lowering)
}

pub(super) fn scatter_nd(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let updates = call.input(2)?;
    let Tuples { table, indices, shape, places } = Tuples::along_last(lowering, x, call.input(1)?, 0)?;
    if x.places.is_empty() != places.is_empty()
        || !updates.places.is_empty() && !updates.places.iter().any(|place| places.contains(place))
    {
        return Err(PAIRS_ROWS);
    }
    require(updates.shape == shape, || format!("its updates have shape {:?}, not {shape:?}", updates.shape))?;
    let updates = lowering.reshape_row(updates, vec![1, indices.shape[1], table.shape[2]], Vec::new())?;
    let written = lowering.write(call, &table, 1, &indices, &updates)?;
    lowering.reshape_row(&written, x.shape.clone(), x.places.clone())
}

/// The axis, and the indices of input 1, which have the rank of input 0 and on its other axes no greater lengths.
fn element_indices(lowering: &mut Lowering, call: &Call) -> Lowered<(usize, OnnxValue)> {
    let x = call.input(0)?;
    let indices = call.input(1)?;
    let axis = call.axis(0)?;
    let have = lowering.full_shape(x);
    let need = lowering.full_shape(indices);
    let fits = have.len() == need.len()
        && (0..have.len()).all(|other_axis| other_axis == axis || need[other_axis] <= have[other_axis]);
    require(fits, || format!("indices of shape {need:?} do not fit shape {have:?}"))?;
    across(x, &[axis])?;
    let mut bounds = Bounds::of_axis(have[axis]);
    if counts_from_start(call) {
        bounds.least = 0.0;
    }
    Ok((axis, lowering.checked(indices, bounds)?))
}

pub(super) fn gather_elements(lowering: &mut Lowering, call: &Call) -> Lowered {
    let (axis, indices) = element_indices(lowering, call)?;
    let lens = lowering.full_shape(&indices).into_iter().enumerate();
    let cut = |x: OnnxValue, (other_axis, len)| {
        if other_axis == axis { Ok(x) } else { lowering.part(&x, other_axis, 0, len) }
    };
    let x = { lens }.try_fold(call.input(0)?.clone(), cut)?;
    lowering.look_up(&x, axis, &indices)
}

pub(super) fn scatter_elements(lowering: &mut Lowering, call: &Call) -> Lowered {
    let (axis, indices) = element_indices(lowering, call)?;
    let updates = call.input(2)?;
    require(lowering.full_shape(updates) == lowering.full_shape(&indices), || {
        format!("its updates have shape {:?}, and its indices {:?}", updates.shape, indices.shape)
    })?;
    lowering.write(call, call.input(0)?, axis, &indices, updates)
}

pub(super) fn one_hot(lowering: &mut Lowering, call: &Call) -> Lowered {
    let depth = match lowering.setting(call, 1)?.known() {
        Some([depth]) if depth.follows_batch() => return Err(USES_BATCH_SIZE),
        Some([depth]) if depth.value >= 1.0 => depth.value as usize,
        _ => {
            return Err(Fault::Invalid(
                "its depth must be a positive number that is known at import".to_owned(),
            ));
        }
    };
    let given = call.input(0)?;
    let values = lowering.setting(call, 2)?;
    require(values.shape == [2], || "it needs two values, for off and on".to_owned())?;
    let whole = if given.element_type.is_float() { lowering.map("Trunc", [given])? } else { given.clone() };
    let indices = lowering.checked(&whole.of_type(Type::I64), Bounds::of_axis(depth))?;
    let axis = lowering.new_axis(&indices, 0)?.axis(call.int("axis")?.unwrap_or(-1))?;
    let indices = lowering.new_axis(&indices, axis)?;
    let all = lowering.numbers(0.0, depth, given.rank() - axis)?;
    let is_on = lowering.map("Equal", [&across(&indices, &[axis])?, &all])?;
    let off = lowering.part(&values, 0, 0, 1)?;
    let on = lowering.part(&values, 0, 1, 1)?;
    lowering.map("Where", [&is_on, &on, &off])
}

pub(super) fn reverse_sequence(lowering: &mut Lowering, call: &Call) -> Lowered {
    let x = call.input(0)?;
    let time = x.axis(call.int("time_axis")?.unwrap_or(0))?;
    let batch = x.axis(call.int("batch_axis")?.unwrap_or(1))?;
    let mut shape = vec![1; x.rank()];
    shape[batch] = lowering.full_shape(x)[batch];
    let lens = lowering.reshape(call.input(1)?, shape)?;
    let lens = lowering.checked(&lens, Bounds { least: 0.0, ..Bounds::of_axis(x.shape[time] + 1) })?;
    let steps = lowering.indices_along(x, time)?;
    let inside = lowering.map("Less", [&steps, &lens])?;
    let left = lowering.map("Sub", [&lens, &steps])?;
    let mirrored = lowering.with("Sub", &left, 1.0)?;
    let indices = lowering.map("Where", [&inside, &mirrored, &steps])?;
    lowering.look_up(x, time, &indices)
}
