//! A model's inputs and outputs, with their shapes.

use std::ffi::{CString, c_char};

use crate::model::{NilgradModel, lock_model};
use crate::results::{Backed, create_view, free_view};
use crate::status::{NilgradStatus, c_string};

/// An input or an output of a model, at the model's present lengths.
#[repr(C)]
pub struct NilgradPort {
    pub name: *const c_char,
    /// The shape of one row, without the batch's axis. If it has no rows, the whole shape.
    pub shape: *const usize,
    /// The number of those axes.
    pub rank: usize,
    /// The product of that shape.
    pub count: usize,
    /// Whether it has a row for each example. A graph's edges have none.
    pub has_rows: bool,
}

/// A model's inputs and outputs, in the file's order.
#[repr(C)]
pub struct NilgradPorts {
    pub inputs: *const NilgradPort,
    pub input_count: usize,
    /// The number of the input that starts a batch in a frame: the first of floats that has rows.
    pub main_input: usize,
    pub outputs: *const NilgradPort,
    pub output_count: usize,
}

struct Port {
    name: CString,
    shape: Vec<usize>,
    has_rows: bool,
}

impl Port {
    fn view(&self) -> NilgradPort {
        NilgradPort {
            name: self.name.as_ptr(),
            shape: self.shape.as_ptr(),
            rank: self.shape.len(),
            count: self.shape.iter().product(),
            has_rows: self.has_rows,
        }
    }
}

/// The model's inputs and outputs.
#[unsafe(no_mangle)]
pub extern "C" fn nilgrad_model_ports(
    model: Option<&NilgradModel>,
    result: Option<&mut *mut NilgradPorts>,
) -> NilgradStatus {
    create_view(result, || {
        let summary = lock_model(model)?.summary();
        let mut ports = Vec::new();
        for input in &summary.inputs {
            ports.push(Port {
                name: c_string(&input.name),
                shape: input.shape.clone(),
                has_rows: input.has_rows,
            });
        }
        for output in &summary.outputs {
            ports.push(Port { name: c_string(&output.name), shape: output.shape.clone(), has_rows: true });
        }
        let main_input = summary.inputs.iter().position(|input| input.name == summary.input.name);
        let views = Vec::from_iter(ports.iter().map(Port::view));
        let (inputs, outputs) = views.split_at(summary.inputs.len());
        let view = NilgradPorts {
            inputs: inputs.as_ptr(),
            input_count: inputs.len(),
            main_input: main_input.expect("the main input is among the inputs"),
            outputs: outputs.as_ptr(),
            output_count: outputs.len(),
        };
        Ok(Backed::new(view, (ports, views)))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nilgrad_ports_free(ports: *mut NilgradPorts) {
    // SAFETY: by the header's contract, the app frees only what nilgrad has returned, and only once.
    unsafe { free_view(ports) }
}
