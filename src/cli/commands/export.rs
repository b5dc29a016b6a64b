//! `nilgrad export`: writes a small model as a function for an app's own shader.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use nilgrad::Error::Usage;
use nilgrad::data::{has_extension, require_writable};
use nilgrad::fit::ModelSource;
use nilgrad::{GridStorage, WgslOptions};

use crate::model::{ModelFlags, source_parser};
use crate::report::Report;
use crate::shader;

pub const EXAMPLES: &[&str] =
    &["export model.onnx --out net.glsl", "export model.onnx --out net.hlsl --half --prefix sky_"];

#[derive(Debug, Args)]
pub struct ExportFlags {
    /// An ONNX file, or a recipe such as mlp:64,64,inputs=3,outputs=3
    #[arg(value_parser = source_parser())]
    model: ModelSource,
    /// The source, which ends in .wgsl, .glsl, .hlsl or .metal; its weights go to FILE.bin
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// What every name in the source starts with
    #[arg(long, default_value = "net_")]
    prefix: String,
    /// The weights' bind group, descriptor set or register space
    #[arg(long, value_name = "N", default_value_t = 0)]
    group: u32,
    /// The weights' binding or register; any textures follow it
    #[arg(long, value_name = "N", default_value_t = 0)]
    binding: u32,
    /// Store the weights in f16
    #[arg(long)]
    half: bool,
    /// Add the function `normal`: the gradient of the first output value
    #[arg(long)]
    normals: bool,
    /// Write dense grids as textures, FILE.0.dds and so on, which the hardware filters
    #[arg(long, conflicts_with = "normals")]
    textures: bool,
    #[command(flatten)]
    weights: ModelFlags,
}

pub fn run(flags: &ExportFlags) -> Result<Report> {
    let ExportFlags { out, prefix, group, binding, .. } = flags;
    ensure!(
        shader::language(out).is_some() || has_extension(out, "wgsl"),
        Usage(format!("--out {} must end in .wgsl, .glsl, .hlsl or .metal", out.display()))
    );
    let source = flags.weights.source(&flags.model);
    let model = source.load()?;
    let mut options = WgslOptions::default();
    options.half = flags.half;
    options.normals = flags.normals;
    options.grids = if flags.textures { GridStorage::Textures } else { GridStorage::Packed };
    let wgsl = model.to_wgsl_with(prefix, *group, *binding, options)?;
    let weights = shader::weights_path(out);
    let textures = Vec::from_iter((0..wgsl.textures.len()).map(|number| shader::texture_path(out, number)));
    for path in [out, &weights].into_iter().chain(&textures) {
        require_writable(path, &source.paths())?;
    }

    let mut manual =
        vec![format!("{prefix}forward is the model for one row. Bind its weights' file as {prefix}weights.")];
    manual.extend(wgsl.textures.iter().enumerate().map(|(number, texture)| {
        format!(
            "Sample {prefix}texture{number} with {:?} filtering and {:?} addressing.",
            texture.filter, texture.address_mode
        )
    }));
    shader::write(&wgsl, out, &manual)?;
    let bytes = wgsl.bytes().len();
    let textures = Vec::from_iter(textures.iter().map(|path| path.display().to_string()));
    let mut report = Report::default();
    report.line(format_args!(
        "Wrote {prefix}forward to {}, and {bytes} bytes of weights to {}",
        out.display(),
        weights.display()
    ));
    textures.iter().for_each(|path| report.line(format_args!("Wrote the texture {path}")));
    report.set_all(serde_json::json!({
        "out": out.display().to_string(), "weights": weights.display().to_string(), "bytes": bytes, "textures": textures,
    }))?;
    Ok(report)
}
