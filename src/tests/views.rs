//! Rows in an app's textures, and in its buffers with a stride or in f16.

use half::f16;
use wgpu::util::DeviceExt;
use wgpu::{TextureFormat as Format, TextureUsages as Usage};

use super::app::{App, app};
use super::recording::{batch, field, weights};
use crate::{
    Array, Builder, Device, Loss, Optimizer, Options, Part, Predictor, Result, RowView, Trainer, Training,
};

/// Of 64 × 2 texels in each layer.
fn texture(format: Format, layers: u32, usage: Usage, bytes: &[u8]) -> wgpu::Texture {
    let descriptor = wgpu::TextureDescriptor {
        label: None,
        size: wgpu::Extent3d { width: 64, height: 2, depth_or_array_layers: layers },
        mip_level_count: 1,
        sample_count: 1,
        dimension: wgpu::TextureDimension::D2,
        format,
        usage,
        view_formats: &[],
    };
    app().device.create_texture_with_data(&app().queue, &descriptor, Default::default(), bytes)
}

/// It gives its rows back.
fn echo(device: &Device, width: usize, options: &Options) -> Predictor {
    let mut b = Builder::new(0);
    let x = b.input("x", &[width]);
    let negative = b.op("Neg", &[x], &[]);
    let y = b.op("Neg", &[negative], &[]);
    Predictor::with_options(device, &b.finish(y).unwrap(), options).unwrap()
}

/// The first rows of a view, as a recorder reads them.
fn rows_of(view: &RowView, [rows, width]: [usize; 2]) -> Result<Vec<f32>> {
    let mut echo = echo(&app().lent, width, &Options::new(Loss::Mse, 200));
    let out = app().buffer(&vec![0.0_f32; rows * width]);
    app().frame(|encoder| {
        echo.record(encoder)?.input(view, rows)?.forward()?.copy(Part::Output, out.slice(..)).map(drop)
    })?;
    Ok(app().read(&out))
}

fn write(view: &RowView, values: &Array) -> Result<()> {
    let mut echo = echo(&app().lent, values.shape()[1], &Options::new(Loss::Mse, 200));
    let source = app().buffer(values.values());
    app().frame(|encoder| {
        echo.record(encoder)?
            .input(source.slice(..), values.rows())?
            .forward()?
            .copy(Part::Output, view)
            .map(drop)
    })
}

#[test]
fn a_texture_gives_its_first_channels_and_then_its_next_layers() {
    let bytes = Vec::from_iter((0..1024).map(|at| (at * 7 % 251) as u8));
    let byte =
        |layer: usize, texel: usize, channel: usize| f32::from(bytes[512 * layer + 4 * texel + channel]);
    for (format, width, scale) in [(Format::Rgba8Unorm, 3, 255.0), (Format::Rgba8Uint, 6, 1.0)] {
        let view =
            RowView::texture(&app().lent, &texture(format, 2, Usage::TEXTURE_BINDING, &bytes)).unwrap();
        let got = rows_of(&view, [100, width]).unwrap();
        let want = (0..100 * width).map(|at| byte(at % width / 4, at / width, at % width % 4) / scale);
        assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() < 1e-6), "{format:?}: {got:?}");
    }
}

#[test]
fn a_texture_takes_its_rows_and_keeps_the_texels_after_them() {
    let before = [f16::from_f32(7.0).to_le_bytes(); 512].concat();
    let usage = Usage::TEXTURE_BINDING | Usage::STORAGE_BINDING;
    let view = RowView::texture(&app().lent, &texture(Format::Rgba16Float, 1, usage, &before)).unwrap();
    write(&view, &Array::from_fn([70, 2], |at| at as f32 - 9.5)).unwrap();
    let texel = |row: usize| {
        if row < 70 { [2.0 * row as f32 - 9.5, 2.0 * row as f32 - 8.5, 0.0, 1.0] } else { [7.0; 4] }
    };
    assert_eq!(rows_of(&view, [128, 4]).unwrap(), Vec::from_iter((0..128).flat_map(texel)));
}

#[test]
fn halves_at_any_stride_are_written_between_the_apps_own_values() {
    let values = Array::from_fn([5, 3], |at| [0.1, -2.5, 1e9, -1e9, 3e-6][at % 5]);
    for stride in [3, 4, 7] {
        let buffer = app().buffer(&[f16::ONE.to_bits(); 200]);
        let view = RowView::f16(
            &app().lent,
            buffer.slice(2 * 131..2 * (134 + 4 * stride as u64)),
            2 * stride as u64,
        )
        .unwrap();
        write(&view, &values).unwrap();
        let mut want = [f16::ONE; 200];
        (0..15).for_each(|at| want[131 + at / 3 * stride + at % 3] = f16::from_f32(values.values()[at]));
        let got: Vec<u16> = bytemuck::pod_collect_to_vec(&app().read(&buffer));
        assert_eq!(got, want.map(f16::to_bits));
        let rounded = values.values().iter().map(|&value| f16::from_f32(value).to_f32());
        assert_eq!(rows_of(&view, [5, 3]).unwrap(), Vec::from_iter(rounded));
    }
}

#[test]
fn steps_from_an_array_of_structures_give_the_bits_of_packed_rows() {
    let trainer = || {
        Trainer::new(
            &app().lent,
            &field(),
            &Options::new(Loss::Mse, 70),
            &Training::new(Optimizer::Adam, 0.1),
        )
    };
    let (mut plain, mut viewing) = (trainer().unwrap(), trainer().unwrap());
    let (x, y) = batch(0, 50);
    let rows = x.values().chunks(2).zip(y.values().chunks(3));
    let structures =
        app().buffer(&Vec::from_iter(rows.flat_map(|(x, y)| [x, &[f32::NAN; 2], y, &[f32::NAN]].concat())));
    let [points, colours] =
        [0, 16].map(|offset| RowView::f32(&app().lent, structures.slice(offset..), 32).unwrap());
    plain.step(&x, &y).unwrap();
    app()
        .frame(|encoder| viewing.record(encoder)?.input(&points, 50)?.target(&colours)?.step().map(drop))
        .unwrap();
    assert_eq!(weights(&mut viewing), weights(&mut plain));
}

#[test]
fn a_batch_beyond_one_binding_is_viewed_in_parts() {
    let small = App::new(wgpu::Limits { max_storage_buffer_binding_size: 1 << 14, ..Default::default() });
    let mut echo = echo(&small.lent, 3, &Options::new(Loss::Mse, 2000));
    let halves = Vec::from_iter((0..6000).map(|at| f16::from_f32(at as f32 / 8.0).to_bits()));
    let buffers = [small.buffer(&halves), small.buffer(&[0_u16; 6000])];
    let [from, to] = buffers.each_ref().map(|buffer| RowView::f16(&small.lent, buffer.slice(..), 6).unwrap());
    small
        .frame(|encoder| {
            echo.record(encoder)?.input(&from, 2000)?.forward()?.copy(Part::Output, &to).map(drop)
        })
        .unwrap();
    assert_eq!(bytemuck::pod_collect_to_vec::<f32, u16>(&small.read(&buffers[1])), halves);
}

#[test]
fn a_range_of_padded_rows_is_not_taken_for_a_packed_one() {
    let mut trainer = Trainer::new(
        &app().lent,
        &field(),
        &Options::new(Loss::Mse, 64),
        &Training::new(Optimizer::Sgd, 0.1),
    )
    .unwrap();
    let data = app().buffer(&[0.5_f32; 4000]);
    let record = |encoder: &mut wgpu::CommandEncoder| {
        let mut recorder = trainer.record(encoder)?;
        recorder.input(data.slice(..8 * 30), 30)?.forward()?;
        // Room for `vec4`s: for this batch, for the largest, and for more.
        for rows in [30, 64, 1000] {
            let range = data.slice(..16 * rows);
            for refusal in [recorder.target(range).err(), recorder.copy(Part::Output, range).err()] {
                assert!(refusal.unwrap().to_string().contains("a RowView with a stride of 16 bytes"));
            }
        }
        [30, 64, 1000].into_iter().try_for_each(|rows| recorder.target(data.slice(..12 * rows)).map(drop))
    };
    app().frame(record).unwrap();
}

#[test]
fn a_view_that_does_not_fit_names_the_cause() {
    let says = |error: Option<crate::Error>, text: &str| {
        assert!(error.unwrap().to_string().contains(text), "{text}")
    };
    let sampled = texture(Format::Rg8Unorm, 1, Usage::TEXTURE_BINDING, &[0; 256]);
    let view = RowView::texture(&app().lent, &sampled).unwrap();
    says(rows_of(&view, [129, 2]).err(), "has 128 rows, but 129");
    says(rows_of(&view, [9, 3]).err(), "room for 2 values in a row");
    says(write(&view, &Array::from_fn([9, 2], |_| 0.0)).err(), "STORAGE_BINDING");
    says(RowView::mip(&app().lent, &sampled, 1).err(), "no mip level 1");
    says(RowView::texture(&Device::cpu(), &sampled).err(), "CPU path");
    says(
        RowView::texture(&app().lent, &texture(Format::R8Unorm, 1, Usage::COPY_SRC, &[0; 128])).err(),
        "needs the usage",
    );
    let buffer = app().buffer(&[0.0_f32; 10]);
    says(RowView::f32(&app().lent, buffer.slice(..), 6).err(), "every 6 bytes");
    let strided = RowView::f32(&app().lent, buffer.slice(..), 16).unwrap();
    says(rows_of(&strided, [3, 3]).err(), "has 2 rows, but 3");
    let other = App::new(wgpu::Limits::default());
    let foreign = RowView::f32(&other.lent, other.buffer(&[0.0_f32; 8]).slice(..), 16).unwrap();
    says(rows_of(&foreign, [1, 3]).err(), "another Device");
}
