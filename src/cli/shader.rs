//! An exported function's files: its source in the language that the name asks for, its weights, and any textures.

use std::path::{Path, PathBuf};

use anyhow::Result;
use ddsfile::{AlphaMode, D3D10ResourceDimension, Dds, DxgiFormat, NewDxgiParams};
use nilgrad::data::{has_extension, write_atomically};
use nilgrad::wgpu::{TextureDimension, TextureFormat};
use nilgrad::{GridTexture, ShadingLanguage, Wgsl};

/// `None` for WGSL.
pub fn language(path: &Path) -> Option<ShadingLanguage> {
    let known =
        [("glsl", ShadingLanguage::Glsl), ("hlsl", ShadingLanguage::Hlsl), ("metal", ShadingLanguage::Metal)];
    known.into_iter().find(|(extension, _)| has_extension(path, extension)).map(|(_, language)| language)
}

pub fn weights_path(source: &Path) -> PathBuf {
    source.with_added_extension("bin")
}

pub fn texture_path(source: &Path, number: usize) -> PathBuf {
    source.with_added_extension(format!("{number}.dds"))
}

/// `manual` becomes a comment at the top. The source comes last, so that it never lies beside older weights.
pub fn write(wgsl: &Wgsl, path: &Path, manual: &[String]) -> Result<()> {
    let source = language(path).map_or(Ok(wgsl.source.clone()), |language| wgsl.translate(language))?;
    for (number, texture) in wgsl.textures.iter().enumerate() {
        write_atomically(&texture_path(path, number), &dds(texture)?)?;
    }
    write_atomically(&weights_path(path), &wgsl.bytes())?;
    let comment: String = manual.iter().map(|line| format!("// {line}\n")).collect();
    Ok(write_atomically(path, (comment + &source).as_bytes())?)
}

fn dds(texture: &GridTexture) -> Result<Vec<u8>> {
    let is_volume = texture.dimension == TextureDimension::D3;
    let mut file = Dds::new_dxgi(NewDxgiParams {
        width: texture.size.width,
        height: texture.size.height,
        depth: is_volume.then_some(texture.size.depth_or_array_layers),
        format: match texture.format {
            TextureFormat::Rgba8Unorm => DxgiFormat::R8G8B8A8_UNorm,
            _ => DxgiFormat::R16G16B16A16_Float,
        },
        mipmap_levels: Some(texture.mip_levels),
        array_layers: None,
        caps2: is_volume.then_some(ddsfile::Caps2::VOLUME),
        is_cubemap: false,
        resource_dimension: if is_volume {
            D3D10ResourceDimension::Texture3D
        } else {
            D3D10ResourceDimension::Texture2D
        },
        alpha_mode: AlphaMode::Custom,
    })?;
    file.data = texture.bytes.clone();
    let mut bytes = Vec::new();
    file.write(&mut bytes)?;
    Ok(bytes)
}
