//! `bind MODULE.wasm FOLDER` writes the package's module, script and types.

use anyhow::{Result, bail};
use wasm_bindgen_cli_support::Bindgen;

fn main() -> Result<()> {
    let [_, module, folder] = &Vec::from_iter(std::env::args())[..] else {
        bail!("usage: bind MODULE.wasm FOLDER")
    };
    let mut bindgen = Bindgen::new();
    bindgen.input_path(module).out_name("nilgrad").web(true)?.typescript(true);
    bindgen.omit_default_module_path(false).remove_name_section(true).generate(folder)
}
