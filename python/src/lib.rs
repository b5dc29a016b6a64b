//! The native part of the Python package. It takes and gives float32 arrays by name, and reports as JSON; the
//! package's own classes put a friendlier face on that.

mod arrays;
mod language;
mod model;
mod rows;
mod solver;
mod trainer;
mod work;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<model::Device>()?;
    module.add_class::<model::Model>()?;
    module.add_class::<solver::Predictor>()?;
    module.add_class::<solver::Solver>()?;
    module.add_class::<solver::Tape>()?;
    module.add_class::<trainer::Trainer>()?;
    module.add_function(wrap_pyfunction!(language::finetune, module)?)?;
    module.add_function(wrap_pyfunction!(language::generate, module)?)?;
    module.add_function(wrap_pyfunction!(rows::audit_rows, module)?)?;
    module.add_function(wrap_pyfunction!(language::audit_chats, module)?)?;
    module.add_function(wrap_pyfunction!(solver::audit, module)?)
}
