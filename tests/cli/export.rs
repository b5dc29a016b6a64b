//! `nilgrad export`. glslang compiles its GLSL and HLSL, and the driver runs that SPIR-V as it is.

use std::process::Command;

use nilgrad::{Array, Builder, Device, HashGrid, Model, Predictor};
use wgpu::util::{BufferInitDescriptor, DeviceExt, DownloadBuffer};

use crate::harness::{Folder, assert_has};

/// A line of the picture for each row, and a pixel for each of its outputs.
const ROWS: usize = 16;
const PITCH: usize = 64;

/// Each row's input, as the shaders below compute it too.
fn inputs(width: usize) -> Array {
    Array::from_fn([ROWS, width], |at| ((at / width * 7 + at % width * 3) % 16) as f32 / 16.0 + 0.01)
}

/// From five values to seven, with most of the functions that an export brings.
fn with_arrays() -> Model {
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
    b.finish(y).unwrap()
}

/// From two values to three, through a hashed grid and a quantised one.
fn with_grids() -> Model {
    let mut b = Builder::new(2);
    let x = b.input("x", &[2]);
    let (mut hashed, mut quantised) = (HashGrid::new(40), HashGrid::texture(&[8, 4], 2, 3));
    (hashed.levels, hashed.table_size, quantised.bits) = (2, 256, Some(4));
    let parts = [b.hash_grid("hashed", x, &hashed), b.hash_grid("quantised", x, &quantised)];
    let h = b.concat(&parts, -1);
    let h = b.linear("fc1", h, 16);
    let h = b.relu(h);
    let y = b.linear("fc2", h, 3);
    let mut model = b.finish(y).unwrap();
    for table in ["hashed.table", "quantised.table"] {
        let values = Array::from_fn(model.parameter(table).unwrap().shape(), |at| (at as f32 * 1.7).sin());
        model.set_parameter(table, values).unwrap();
    }
    model
}

/// A fragment shader around the exports `a_` of [`with_arrays`] and `net_` of [`with_grids`]. Its pixels have the former's
/// outputs, and then the latter's.
fn fragment_shader(folder: &Folder, language: &str) -> Vec<u32> {
    let [arrays, grids] =
        ["a", "net"].map(|name| String::from_utf8(folder.read(&format!("{name}.{language}"))).unwrap());
    let (start, vector, end) = match language {
        "glsl" => (
            "#version 450\n",
            "vec",
            "layout(location = 0) out float colour; void main() { colour = pixel(gl_FragCoord); }",
        ),
        _ => ("", "float", "float main(float4 place : SV_Position) : SV_Target { return pixel(place); }"),
    };
    let pixel = format!(
        "float pixel({vector}4 place) {{
             float x[5];
             for (int at = 0; at < 5; at++) {{ x[at] = float((int(place.y) * 7 + at * 3) % 16) / 16.0 + 0.01; }}
             float first[7] = a_forward(x);
             {vector}3 second = net_forward({vector}2(x[0], x[1]));
             int at = int(place.x);
             return at < 7 ? first[min(at, 6)] : second[clamp(at - 7, 0, 2)];
         }}\n"
    );
    folder.write("shader", [start, &arrays, &grids, &pixel, end].concat());
    let mut glslang = Command::new("glslangValidator");
    glslang.args(["-V", "-S", "frag", "-e", "main"]).args((language == "hlsl").then_some("-D"));
    let done = glslang.arg(folder.path("shader")).arg("-o").arg(folder.path("shader.spv")).output();
    let done = done.expect("glslangValidator is needed (glslang-tools)");
    assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stdout));
    bytemuck::pod_collect_to_vec(&folder.read("shader.spv"))
}

/// The pixels of that shader, with these bytes at the bindings from 0 on.
fn draw(spirv: &[u32], weights: [Vec<u8>; 2]) -> Vec<f32> {
    let instance = wgpu::InstanceDescriptor {
        backends: wgpu::Backends::VULKAN,
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    };
    let adapter =
        pollster::block_on(wgpu::Instance::new(instance).request_adapter(&Default::default())).unwrap();
    let wanted = wgpu::DeviceDescriptor {
        required_features: wgpu::Features::PASSTHROUGH_SHADERS,
        ..Default::default()
    };
    let (device, queue) = pollster::block_on(adapter.request_device(&wanted)).unwrap();
    let entry_points = [wgpu::PassthroughShaderEntryPoint { name: "main".into(), workgroup_size: (0, 0, 0) }];
    let given = wgpu::ShaderModuleDescriptorPassthrough {
        spirv: Some(spirv.into()),
        entry_points: (&entry_points).into(),
        ..Default::default()
    };
    // SAFETY: glslang has made it, and it reads only the two buffers that are bound below.
    let fragment = unsafe { device.create_shader_module_passthrough(given) };
    let corners = "@vertex fn main(@builtin(vertex_index) i: u32) -> @builtin(position) vec4f {
        return vec4f(f32(i % 2u) * 4.0 - 1.0, f32(i / 2u) * 4.0 - 1.0, 0.0, 1.0);
    }";
    let vertex = device.create_shader_module(wgpu::ShaderModuleDescriptor {
        label: None,
        source: wgpu::ShaderSource::Wgsl(corners.into()),
    });
    let ty = wgpu::BindingType::Buffer {
        ty: wgpu::BufferBindingType::Storage { read_only: true },
        has_dynamic_offset: false,
        min_binding_size: None,
    };
    let entries = &[0, 1].map(|binding| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::FRAGMENT,
        ty,
        count: None,
    });
    let layout = &device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries });
    let format = wgpu::TextureFormat::R32Float;
    let groups = wgpu::PipelineLayoutDescriptor { bind_group_layouts: &[Some(layout)], ..Default::default() };
    let pipeline = device.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
        label: None,
        layout: Some(&device.create_pipeline_layout(&groups)),
        vertex: wgpu::VertexState {
            module: &vertex,
            entry_point: None,
            compilation_options: Default::default(),
            buffers: &[],
        },
        fragment: Some(wgpu::FragmentState {
            module: &fragment,
            entry_point: Some("main"),
            compilation_options: Default::default(),
            targets: &[Some(format.into())],
        }),
        primitive: Default::default(),
        depth_stencil: None,
        multisample: Default::default(),
        multiview_mask: None,
        cache: None,
    });
    let size = wgpu::Extent3d { width: 10, height: ROWS as u32, depth_or_array_layers: 1 };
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
    let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST;
    let buffer =
        |contents: &[u8]| device.create_buffer_init(&BufferInitDescriptor { label: None, contents, usage });
    let (buffers, pixels) = (weights.map(|bytes| buffer(&bytes)), buffer(&[0; 4 * PITCH * ROWS]));
    let entries = &[0, 1]
        .map(|at| wgpu::BindGroupEntry { binding: at as u32, resource: buffers[at].as_entire_binding() });
    let view = &texture.create_view(&Default::default());
    let target = wgpu::RenderPassColorAttachment {
        view,
        depth_slice: None,
        resolve_target: None,
        ops: Default::default(),
    };
    let mut encoder = device.create_command_encoder(&Default::default());
    let mut pass = encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
        color_attachments: &[Some(target)],
        ..Default::default()
    });
    pass.set_pipeline(&pipeline);
    pass.set_bind_group(
        0,
        &device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries }),
        &[],
    );
    pass.draw(0..3, 0..1);
    drop(pass);
    let layout = wgpu::TexelCopyBufferLayout { bytes_per_row: Some(4 * PITCH as u32), ..Default::default() };
    encoder.copy_texture_to_buffer(
        texture.as_image_copy(),
        wgpu::TexelCopyBufferInfo { buffer: &pixels, layout },
        size,
    );
    queue.submit([encoder.finish()]);
    let (sender, receiver) = std::sync::mpsc::channel();
    DownloadBuffer::read_buffer(&device, &queue, &pixels.slice(..), move |bytes| {
        sender.send(bytemuck::pod_collect_to_vec(&bytes.unwrap())).unwrap();
    });
    device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
    receiver.recv().unwrap()
}

fn with_models() -> Folder {
    let folder = Folder::new();
    with_arrays().save(folder.path("arrays.onnx")).unwrap();
    with_grids().save(folder.path("grids.onnx")).unwrap();
    folder
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Vulkan and glslang")]
fn two_exports_in_one_fragment_shader_give_the_librarys_outputs() {
    let folder = with_models();
    let [first, second] = [with_arrays(), with_grids()].map(|model| {
        Predictor::new(&Device::cpu(), &model, ROWS)
            .unwrap()
            .predict(&inputs(model.input_shape()[0]))
            .unwrap()
    });
    for language in ["glsl", "hlsl"] {
        folder.text(&format!("export arrays.onnx --out a.{language} --prefix a_ --binding 1"));
        folder.text(&format!("export grids.onnx --out net.{language}"));
        let weights = ["net", "a"].map(|name| folder.read(&format!("{name}.{language}.bin")));
        let pixels = draw(&fragment_shader(&folder, language), weights);
        for (row, line) in pixels.chunks(PITCH).enumerate() {
            let want = [&first.values()[7 * row..][..7], &second.values()[3 * row..][..3]].concat();
            assert!(
                line.iter().zip(&want).all(|(got, want)| (got - want).abs() < 1e-5),
                "{language}: {line:?}, {want:?}"
            );
        }
    }
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs glslang")]
fn halves_normals_and_textures_compile_too() {
    let folder = with_models();
    for language in ["glsl", "hlsl"] {
        folder.text(&format!("export arrays.onnx --out a.{language} --prefix a_ --group 1 --half --normals"));
        let report = folder.json(&format!("export grids.onnx --out net.{language} --textures"));
        fragment_shader(&folder, language);
        assert_eq!(report["textures"].as_array().unwrap().len(), 2);
    }
    let texture = ddsfile::Dds::read(&folder.read("net.hlsl.1.dds")[..]).unwrap();
    assert_eq!((texture.get_width(), texture.get_height(), texture.data.len()), (8, 4, 4 * 8 * 4));
}

#[test]
fn metal_takes_the_resources_as_arguments() {
    let folder = with_models();
    folder.text("export grids.onnx --out net.metal --textures");
    let source = String::from_utf8(folder.read("net.metal")).unwrap();
    let signature =
        "metal::float3 net_forward(metal::float2 input, device const void* net_weights, metal::texture2d<";
    assert_has(&source, &[signature, "using net_detail::net_forward;"]);
    assert!(!source.contains("kernel"));
}

#[test]
fn what_cannot_be_exported_is_refused_and_leaves_no_file() {
    let folder = with_models();
    for (words, status, part) in [
        ("grids.onnx --out net.txt", 2, ".metal"),
        ("grids.onnx --out net.glsl --prefix 3d", 1, "prefix"),
        ("grids.onnx --out net.glsl --prefix gl_", 1, "reserves"),
        ("arrays.onnx --out net.glsl --textures", 1, "no grid"),
        ("mnist --out net.glsl", 1, "too large"),
        ("absent.onnx --out net.glsl", 1, "absent.onnx"),
    ] {
        folder.assert_fails(&format!("export {words}"), status, &[part]);
    }
    assert!(!folder.path("net.glsl").exists() && !folder.path("net.glsl.bin").exists());
}
