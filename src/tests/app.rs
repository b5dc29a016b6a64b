//! Stands for an app: a device of its own with default limits and no features, and its buffers.

use std::sync::LazyLock;

use wgpu::BufferUsages as Usage;
use wgpu::util::DeviceExt;

use crate::Device;

pub struct App {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub lent: Device,
}

pub fn app() -> &'static App {
    static APP: LazyLock<App> = LazyLock::new(|| App::new(wgpu::Limits::default()));
    &APP
}

impl App {
    pub fn new(limits: wgpu::Limits) -> Self {
        Self::with(limits, wgpu::Features::empty())
    }

    pub fn with(required_limits: wgpu::Limits, required_features: wgpu::Features) -> Self {
        let adapters = crate::backend::gpu::adapters();
        let adapter = adapters.first().expect("the tests need a wgpu adapter");
        let descriptor = wgpu::DeviceDescriptor { required_limits, required_features, ..Default::default() };
        let (device, queue) = pollster::block_on(adapter.request_device(&descriptor)).unwrap();
        Self { lent: Device::from_wgpu(&device, &queue).unwrap(), device, queue }
    }

    pub fn buffer<T: bytemuck::Pod>(&self, values: &[T]) -> wgpu::Buffer {
        let contents = bytemuck::cast_slice(values);
        let usage = Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST;
        self.device.create_buffer_init(&wgpu::util::BufferInitDescriptor { label: None, contents, usage })
    }

    /// Submits what `record` records.
    pub fn frame<T>(
        &self,
        record: impl FnOnce(&mut wgpu::CommandEncoder) -> crate::Result<T>,
    ) -> crate::Result<T> {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let outcome = record(&mut encoder);
        self.queue.submit([encoder.finish()]);
        outcome
    }

    pub fn read(&self, buffer: &wgpu::Buffer) -> Vec<f32> {
        let (sender, receiver) = std::sync::mpsc::channel();
        wgpu::util::DownloadBuffer::read_buffer(&self.device, &self.queue, &buffer.slice(..), move |bytes| {
            sender.send(bytemuck::pod_collect_to_vec(&bytes.unwrap())).unwrap();
        });
        self.device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
        receiver.recv().unwrap()
    }

    pub fn shader(&self, source: &str) -> wgpu::ShaderModule {
        self.device.create_shader_module(wgpu::ShaderModuleDescriptor {
            label: None,
            source: wgpu::ShaderSource::Wgsl(source.into()),
        })
    }

    /// Binds `buffers` from binding `first` on.
    pub fn bind(
        &self,
        layout: &wgpu::BindGroupLayout,
        first: u32,
        buffers: &[&wgpu::Buffer],
    ) -> wgpu::BindGroup {
        let entry = |(binding, buffer): (u32, &&'_ wgpu::Buffer)| (binding, (*buffer).clone());
        let owned: Vec<_> = (first..).zip(buffers).map(entry).collect();
        let entries: Vec<_> = owned
            .iter()
            .map(|(binding, buffer)| wgpu::BindGroupEntry {
                binding: *binding,
                resource: buffer.as_entire_binding(),
            })
            .collect();
        self.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
    }

    /// Runs `groups` workgroups of a shader whose bindings are `buffers`.
    pub fn compute(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        source: &str,
        buffers: &[&wgpu::Buffer],
        groups: usize,
    ) {
        let pipeline = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &self.shader(source),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&pipeline);
        pass.set_bind_group(0, &self.bind(&pipeline.get_bind_group_layout(0), 0, buffers), &[]);
        pass.dispatch_workgroups(groups as u32, 1, 1);
    }
}
