//! Models as functions in an app's own shaders.

use wgpu::util::DeviceExt;

use super::app::app;
use super::case::assert_close;
use super::grids;
use super::net::uniform;
use super::recording::{batch, field};
use crate::{
    Array, Arrays, Builder, Device, GridStorage, HashGrid, Loss, Optimizer, Options, Part, Predictor,
    Trainer, Training, Wgsl, WgslOptions,
};

const SIDE: u32 = 16;

fn assert_same(got: impl Iterator<Item = f32>, want: &Array) {
    let want: Vec<f64> = want.values().iter().map(|&value| value.into()).collect();
    assert_close(&got.map(f64::from).collect::<Vec<_>>(), &want, 1e-5, "the exported function");
}

/// Draws the model over the unit square with a fragment shader, and returns the pixels' colours.
fn render(function: &str, weights: &wgpu::Buffer) -> impl Iterator<Item = f32> + use<> {
    let device = &app().device;
    let module = app().shader(&format!(
        "{function}
         @vertex fn corner(@builtin(vertex_index) i: u32) -> @builtin(position) vec4f {{
             return vec4f(f32(i % 2u) * 4.0 - 1.0, f32(i / 2u) * 4.0 - 1.0, 0.0, 1.0);
         }}
         @fragment fn colour(@builtin(position) at: vec4f) -> @location(0) vec4f {{
             return vec4f(net_forward(at.xy / {SIDE}.0), 1.0);
         }}"
    ));
    let format = wgpu::TextureFormat::Rgba32Float;
    let pipeline = device.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
        label: None,
        layout: None,
        vertex: wgpu::VertexState {
            module: &module,
            entry_point: None,
            compilation_options: Default::default(),
            buffers: &[],
        },
        fragment: Some(wgpu::FragmentState {
            module: &module,
            entry_point: None,
            compilation_options: Default::default(),
            targets: &[Some(format.into())],
        }),
        primitive: Default::default(),
        depth_stencil: None,
        multisample: Default::default(),
        multiview_mask: None,
        cache: None,
    });
    let size = wgpu::Extent3d { width: SIDE, height: SIDE, depth_or_array_layers: 1 };
    let texture = device.create_texture(&wgpu::TextureDescriptor {
        label: None,
        size,
        mip_level_count: 1,
        sample_count: 1,
        dimension: wgpu::TextureDimension::D2,
        format,
        usage: wgpu::TextureUsages::RENDER_ATTACHMENT | wgpu::TextureUsages::COPY_SRC,
        view_formats: &[],
    });
    let view = texture.create_view(&Default::default());
    let pixels = app().buffer(&[0.0_f32; (4 * SIDE * SIDE) as usize]);
    let draw = |encoder: &mut wgpu::CommandEncoder| {
        let target = wgpu::RenderPassColorAttachment {
            view: &view,
            depth_slice: None,
            resolve_target: None,
            ops: Default::default(),
        };
        let mut pass = encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
            color_attachments: &[Some(target)],
            ..Default::default()
        });
        pass.set_pipeline(&pipeline);
        pass.set_bind_group(1, &app().bind(&pipeline.get_bind_group_layout(1), 3, &[weights]), &[]);
        pass.draw(0..3, 0..1);
        drop(pass);
        let layout = wgpu::TexelCopyBufferLayout { bytes_per_row: Some(16 * SIDE), ..Default::default() };
        encoder.copy_texture_to_buffer(
            texture.as_image_copy(),
            wgpu::TexelCopyBufferInfo { buffer: &pixels, layout },
            size,
        );
        Ok(())
    };
    app().frame(draw).unwrap();
    app().read(&pixels).into_iter().enumerate().filter(|(at, _)| at % 4 < 3).map(|(_, value)| value)
}

#[test]
fn a_fragment_shader_draws_what_predict_gives_while_training_goes_on() {
    let side = SIDE as usize;
    let centres = Array::from_fn([side * side, 2], |at| {
        ([at / 2 % side, at / 2 / side][at % 2] as f32 + 0.5) / SIDE as f32
    });
    let wgsl = field().to_wgsl("net_", 1, 3).unwrap();
    let training = Training::new(Optimizer::Adam, 0.1);
    let (x, y) = batch(0, 64);
    let mut trainer = Trainer::new(&app().lent, &field(), &Options::new(Loss::Mse, 64), &training).unwrap();
    let copy = app().buffer(&wgsl.weights);
    assert_same(render(&wgsl.source, &copy), &trainer.predict(&centres).unwrap());
    (0..3).for_each(|_| trainer.step(&x, &y).unwrap());
    assert_same(render(&wgsl.source, trainer.weight_buffer().unwrap()), &trainer.predict(&centres).unwrap());

    let options = Options { last_layers: Some(1), ..Options::new(Loss::Mse, 64) };
    let mut partly = Trainer::new(&app().lent, &field(), &options, &training).unwrap();
    partly.step(&x, &y).unwrap();
    assert_same(render(&wgsl.source, partly.weight_buffer().unwrap()), &partly.predict(&centres).unwrap());
    app().frame(|encoder| partly.record(encoder)?.copy(Part::Weights, copy.slice(..)).map(drop)).unwrap();
    assert_same(render(&wgsl.source, &copy), &partly.predict(&centres).unwrap());
}

#[test]
fn two_models_with_arrays_folds_and_constants_share_a_compute_shader() {
    let mut b = Builder::new(1);
    let x = b.input("x", &[5]);
    let h = b.frequencies(x, 3);
    let h = b.linear("fc1", h, 12);
    let h = b.layer_norm("norm", h);
    let h = b.gelu(h);
    let h = b.residual("block", h);
    let h = b.max_min(h);
    let h = b.linear("fc2", h, 7);
    let y = b.softmax(h, -1);
    let first = b.finish(y).unwrap();
    let mut b = Builder::new(2);
    let x = b.input("x", &[7]);
    let h = b.tanh(x);
    let y = b.linear("fc", h, 1);
    let second = b.finish(y).unwrap();

    let a = first.to_wgsl("a_", 0, 0).unwrap();
    let b = second.to_wgsl("b", 0, 1).unwrap();
    let x = uniform(&mut fastrand::Rng::with_seed(0), &[9, 5], 1.0);
    let source = format!(
        "{}{}
         @group(0) @binding(2) var<storage, read> x: array<array<f32, 5>>;
         @group(0) @binding(3) var<storage, read_write> rows: array<f32>;
         @compute @workgroup_size(9) fn main(@builtin(local_invocation_index) i: u32) {{
             rows[i] = bforward(a_forward(x[i]));
         }}",
        a.source, b.source
    );
    let buffers = [&a.weights[..], &b.weights, x.values(), &[0.0; 9]].map(|values| app().buffer(values));
    app()
        .frame(|encoder| {
            app().compute(encoder, &source, &buffers.each_ref(), 1);
            Ok(())
        })
        .unwrap();
    let predict = |x: Array, model| Predictor::new(&Device::cpu(), model, 9).unwrap().predict(&x).unwrap();
    assert_same(app().read(&buffers[3]).into_iter(), &[&first, &second].into_iter().fold(x, predict));
}

#[test]
fn exported_normals_are_the_predictors_also_with_the_weights_in_f16() {
    let mut model = field();
    let x = batch(0, 9).0;
    let table =
        uniform(&mut fastrand::Rng::with_seed(1), model.parameter("grid.table").unwrap().shape(), 1.0);
    model.set_parameter("grid.table", table).unwrap();
    for half in [false, true] {
        let wgsl = model
            .to_wgsl_with("net_", 0, 0, WgslOptions { normals: true, half, ..Default::default() })
            .unwrap();
        assert_eq!(wgsl.bytes().len(), wgsl.weights.len() * if half { 2 } else { 4 });
        let source = wgsl.source.clone()
            + "@group(0) @binding(1) var<storage, read> x: array<vec2f>;
               @group(0) @binding(2) var<storage, read_write> normals: array<vec2f>;
               @group(0) @binding(3) var<storage, read_write> values: array<f32>;
               @compute @workgroup_size(9) fn main(@builtin(local_invocation_index) i: u32) {
                   normals[i] = net_normal(x[i]);
                   values[i] = net_forward(x[i]).z;
               }";
        let buffers = [
            app().buffer(&wgsl.bytes()),
            app().buffer(x.values()),
            app().buffer(x.values()),
            app().buffer(&[0.0_f32; 9]),
        ];
        let run = |encoder: &mut wgpu::CommandEncoder| {
            app().compute(encoder, &source, &buffers.each_ref(), 1);
            Ok(())
        };
        app().frame(run).unwrap();
        let mut rounded = model.clone();
        for (name, values) in model.parameters().filter(|_| half) {
            rounded
                .set_parameter(
                    name,
                    Array::from_fn(values.shape(), |at| half::f16::from_f32(values.values()[at]).into()),
                )
                .unwrap();
        }
        let options = Options { normals: true, ..Options::new(Loss::Mse, 9) };
        let mut predictor = Predictor::with_options(&Device::cpu(), &rounded, &options).unwrap();
        assert_same(app().read(&buffers[2]).into_iter(), &predictor.normals(&x).unwrap());
        let output = predictor.predict(&x).unwrap();
        assert_same(
            app().read(&buffers[3]).into_iter(),
            &Array::from_fn([9], |row| output.values()[3 * row + 2]),
        );
    }
    model.set_parameter("fc2.bias", Array::from_fn([3], |_| 7e4)).unwrap();
    let refusal =
        model.to_wgsl_with("net_", 0, 0, WgslOptions { half: true, ..Default::default() }).unwrap_err();
    assert!(refusal.to_string().contains("\"fc2.bias\" has values beyond"));
}

/// What an export with the prefix `net_` and its bindings from 2 on gives for these rows of three or four values.
fn run(wgsl: &Wgsl, x: &Array, outputs: usize) -> Vec<f32> {
    let (device, queue) = (&app().device, &app().queue);
    let inputs = x.shape()[1];
    let each = Vec::from_iter((0..inputs).map(|at| format!("x[{inputs} * i + {at}]"))).join(", ");
    let module = app().shader(&format!(
        "{}
         @group(0) @binding(0) var<storage, read> x: array<f32>;
         @group(0) @binding(1) var<storage, read_write> y: array<f32>;
         @compute @workgroup_size({}) fn main(@builtin(local_invocation_index) i: u32) {{
             _ = net_weights[0];
             var row = net_forward(vec{inputs}f({each}));
             for (var at = 0u; at < {outputs}; at++) {{ y[{outputs} * i + at] = row[at]; }}
         }}",
        wgsl.source,
        x.rows()
    ));
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &module,
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });
    let buffers = [
        app().buffer(x.values()),
        app().buffer(&vec![0.0_f32; x.rows() * outputs]),
        app().buffer(&wgsl.bytes()),
    ];
    let sampled = Vec::from_iter(wgsl.textures.iter().map(|grid| {
        let descriptor = wgpu::TextureDescriptor {
            label: None,
            size: grid.size,
            mip_level_count: grid.mip_levels,
            sample_count: 1,
            dimension: grid.dimension,
            format: grid.format,
            usage: wgpu::TextureUsages::TEXTURE_BINDING,
            view_formats: &[],
        };
        let sampler = device.create_sampler(&wgpu::SamplerDescriptor {
            address_mode_u: grid.address_mode,
            address_mode_v: grid.address_mode,
            address_mode_w: grid.address_mode,
            mag_filter: grid.filter,
            min_filter: grid.filter,
            ..Default::default()
        });
        let texture = device.create_texture_with_data(queue, &descriptor, Default::default(), &grid.bytes);
        (grid.binding, texture.create_view(&Default::default()), sampler)
    }));
    let textures = sampled.iter().flat_map(|(binding, view, sampler)| {
        [
            (*binding, wgpu::BindingResource::TextureView(view)),
            (binding + 1, wgpu::BindingResource::Sampler(sampler)),
        ]
    });
    let resources = (0..).zip(buffers.iter().map(wgpu::Buffer::as_entire_binding)).chain(textures);
    let entries =
        &Vec::from_iter(resources.map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource }));
    let layout = &pipeline.get_bind_group_layout(0);
    let record = |encoder: &mut wgpu::CommandEncoder| {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&pipeline);
        pass.set_bind_group(
            0,
            &device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries }),
            &[],
        );
        pass.dispatch_workgroups(1, 1, 1);
        Ok(())
    };
    app().frame(record).unwrap();
    app().read(&buffers[1])
}

#[test]
fn a_quantised_grid_takes_only_its_bits_and_gives_the_same_values() {
    for (number, variant) in grids::variants().iter().enumerate() {
        let Some(bits) = variant.0.bits else { continue };
        let model = grids::model(variant);
        let x = grids::points(&model, 50);
        let options = WgslOptions { grids: GridStorage::Packed, half: number % 2 == 0, normals: false };
        let wgsl = model.to_wgsl_with("net_", 0, 2, options).unwrap();
        let least = (model.parameter("grid.table").unwrap().values().len() * bits as usize).div_ceil(8);
        assert!((least..least + 16).contains(&wgsl.bytes().len()), "{variant:?}");
        let want = Predictor::new(&Device::cpu(), &model, 50).unwrap().predict(&x).unwrap();
        assert_same(run(&wgsl, &x, want.shape()[1]).into_iter(), &want);
    }
}

#[test]
fn a_grid_as_textures_gives_its_values_to_the_precision_of_a_sampler() {
    let options = WgslOptions { grids: GridStorage::Textures, ..Default::default() };
    let outcomes = Vec::from_iter(grids::variants().iter().map(|variant| {
        let model = grids::model(variant);
        let wgsl = model.to_wgsl_with("net_", 0, 2, options).map_err(|error| error.to_string())?;
        let x = grids::points(&model, 50);
        let want = Predictor::new(&Device::cpu(), &model, 50).unwrap().predict(&x).unwrap();
        // A sampler has 8 bits for a place within a cell, and lavapipe's as many for the result. The values span 2.4.
        let gaps = run(&wgsl, &x, want.shape()[1])
            .into_iter()
            .zip(want.values())
            .map(|(got, want)| (got - want).abs());
        assert!(gaps.fold(0.0, f32::max) < 2.4 * 3.0 / 256.0 && wgsl.bytes().len() == 16, "{variant:?}");
        Ok(wgsl.textures.len())
    }));
    let refusal = |why: &str| Err(format!("no grid can become a texture: \"grid\" {why}"));
    let unfiltered = refusal("is interpolated in a way that a sampler lacks");
    assert_eq!(outcomes, [Ok(3), Ok(1), Ok(6), unfiltered, Ok(3), refusal("is not dense"), Ok(2)]);
}

#[test]
fn several_inputs_are_arguments_and_several_outputs_members() {
    let mut b = Builder::new(0);
    let (point, id) = (b.input("point", &[2]), b.integer_input("id", &[1]));
    let table = b.parameter("table", uniform(&mut fastrand::Rng::with_seed(0), &[4, 5], 1.0));
    let picked = b.op("Gather", &[table, id], &[]);
    let picked = b.reshape(picked, &[0, 5]);
    let both = b.concat(&[point, picked], -1);
    let [first, second] = [("fc1", 2), ("fc2", 1)].map(|(name, width)| b.linear(name, both, width));
    let model = b.finish_named(&[("first", first), ("second", second)]).unwrap();
    let mut wgsl = model.to_wgsl("m_", 0, 2).unwrap();
    wgsl.source = wgsl.source.replace("m_weights", "net_weights")
        + "fn net_forward(x: vec3f) -> vec3f { let y = m_forward(x.xy, x.z); return vec3f(y.a, y.b); }";
    let x = Array::from_fn([4, 3], |at| if at % 3 == 2 { (at / 3) as f32 } else { 0.1 * at as f32 });
    let inputs = Arrays::from_iter([
        ("point", Array::from_fn([4, 2], |at| x.values()[at / 2 * 3 + at % 2])),
        ("id", Array::from_fn([4, 1], |at| at as f32)),
    ]);
    let y = Predictor::new(&Device::cpu(), &model, 4).unwrap().predict_named(&inputs).unwrap();
    let [first, second] = ["first", "second"].map(|name| y.get(name).unwrap().values());
    let want =
        Array::from_fn([4, 3], |at| if at % 3 == 2 { second[at / 3] } else { first[at / 3 * 2 + at % 3] });
    assert_same(run(&wgsl, &x, 3).into_iter(), &want);
}

#[test]
fn a_4k_material_fits_an_export_once_it_is_packed() {
    let mut b = Builder::new(0);
    let x = b.input("x", &[2]);
    let y = b.hash_grid("grid", x, &HashGrid { bits: Some(4), ..HashGrid::texture(&[2048, 2048], 1, 9) });
    let model = b.finish(y).unwrap();
    assert!(model.to_wgsl("net_", 0, 0).unwrap_err().to_string().contains("128 MiB"));
    let packed = WgslOptions { grids: GridStorage::Packed, ..Default::default() };
    assert_eq!(model.to_wgsl_with("net_", 0, 0, packed).unwrap().bytes().len(), 2048 * 2048 * 9 / 2);
}

#[test]
fn a_large_model_or_a_bad_prefix_is_refused() {
    let mut b = Builder::new(0);
    let x = b.input("x", &[784]);
    let y = b.linear("fc", x, 256);
    assert!(b.finish(y).unwrap().to_wgsl("net_", 0, 0).unwrap_err().to_string().contains("too large"));
    assert!(field().to_wgsl("my net", 0, 0).unwrap_err().to_string().contains("prefix"));
}
