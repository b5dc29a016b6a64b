//! A window in which a picture sharpens as a network learns it, on eframe's own device.
//!
//! `cargo run --release --manifest-path examples/window/Cargo.toml -- [PNG or JPEG]`

mod learner;

use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow};
use eframe::egui::{self, Slider};
use eframe::egui_wgpu::{Callback, CallbackResources, CallbackTrait, RenderState};
use learner::{Canvas, Learner, MOST_PIXELS, Picture, STEPS};
use nilgrad::wgpu;

/// A picture with a longer side is scaled down.
const LONGEST: u32 = 2048;

struct App {
    gpu: RenderState,
    picture: Arc<Picture>,
    original: egui::TextureHandle,
    compiling: Option<JoinHandle<Result<Learner>>>,
    learner: Option<Result<Learner>>,
    paused: bool,
    pixels: usize,
    steps_per_frame: u64,
}

impl App {
    fn new(context: &eframe::CreationContext, picture: Picture) -> Result<Self> {
        let image = egui::ColorImage::from_rgba_unmultiplied(picture.size, &picture.bytes);
        let mut app = Self {
            gpu: context.wgpu_render_state.clone().context("eframe does not run on wgpu")?,
            picture: Arc::new(picture),
            original: context.egui_ctx.load_texture("original", image, Default::default()),
            compiling: None,
            learner: None,
            paused: false,
            // Few enough that the sharpening can be watched.
            pixels: MOST_PIXELS / 8,
            steps_per_frame: 1,
        };
        app.restart();
        Ok(app)
    }

    /// Compiles on another thread, so that the window stays alive.
    fn restart(&mut self) {
        let gpu = self.gpu.clone();
        let picture = self.picture.clone();
        let compile = move || Learner::new(&gpu.device, &gpu.queue, gpu.target_format, &picture);
        self.compiling = Some(std::thread::spawn(compile));
        self.learner = None;
    }

    /// Submits this frame's steps, ahead of egui's drawing. Says whether another frame is needed.
    fn train(&mut self) -> bool {
        if let Some(thread) = self.compiling.take_if(|thread| thread.is_finished()) {
            self.learner = Some(thread.join().unwrap_or_else(|_| Err(anyhow!("compiling panicked"))));
        }
        let Some(Ok(learner)) = &mut self.learner else { return self.compiling.is_some() };
        let steps = if self.paused { 0 } else { self.steps_per_frame.min(STEPS - learner.steps) };
        let mut encoder = self.gpu.device.create_command_encoder(&Default::default());
        match (0..steps).try_for_each(|_| learner.step(&mut encoder, self.pixels)) {
            Ok(()) => drop(self.gpu.queue.submit([encoder.finish()])),
            Err(error) => self.learner = Some(Err(error)),
        }
        steps > 0
    }

    fn controls(&mut self, ui: &mut egui::Ui) {
        if ui.add_enabled(self.compiling.is_none(), egui::Button::new("Restart")).clicked() {
            self.restart();
        }
        ui.toggle_value(&mut self.paused, "Pause");
        ui.add(Slider::new(&mut self.pixels, 1..=MOST_PIXELS).logarithmic(true).text("pixels a step"));
        ui.add(Slider::new(&mut self.steps_per_frame, 1..=16).text("steps a frame"));
    }

    /// The largest rectangle of the picture's shape that fits.
    fn place(&self, ui: &mut egui::Ui) -> egui::Rect {
        let size = self.original.resolution_vec2();
        ui.allocate_space(size * (ui.available_size() / size).min_elem().max(0.0)).1
    }

    fn pictures(&self, [left, right]: &mut [egui::Ui; 2]) {
        left.label("The picture");
        let place = self.place(left);
        egui::Image::new(&self.original).paint_at(left, place);
        match &self.learner {
            None => drop(right.label("Compiling…")),
            Some(Err(error)) => {
                drop(right.colored_label(right.visuals().error_fg_color, format!("{error:#}")))
            }
            Some(Ok(learner)) => {
                let quality = learner.psnr.map_or(String::new(), |psnr| format!(": {psnr:.1} dB"));
                right.label(format!("The network after {} steps{quality}", learner.steps));
                let place = self.place(right);
                right.painter().add(Callback::new_paint_callback(place, Paint(learner.canvas.clone())));
            }
        }
    }
}

impl eframe::App for App {
    fn ui(&mut self, ui: &mut egui::Ui, _: &mut eframe::Frame) {
        egui::Panel::top("controls").show(ui, |ui| ui.horizontal_wrapped(|ui| self.controls(ui)));
        egui::Panel::bottom("adapter").show(ui, |ui| ui.weak(self.gpu.adapter.get_info().name));
        if self.train() {
            ui.ctx().request_repaint();
        }
        egui::CentralPanel::default_margins()
            .show(ui, |ui| ui.columns_const(|columns| self.pictures(columns)));
    }
}

struct Paint(Canvas);

impl CallbackTrait for Paint {
    fn paint(&self, _: egui::PaintCallbackInfo, pass: &mut wgpu::RenderPass<'static>, _: &CallbackResources) {
        self.0.draw(pass);
    }
}

fn load(path: &Path) -> Result<Picture> {
    let mut decoder = image::ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    let orientation = image::ImageDecoder::orientation(&mut decoder)?;
    let mut image = image::DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    if image.width().max(image.height()) > LONGEST {
        image = image.thumbnail(LONGEST, LONGEST);
    }
    let bytes = image.to_rgb8().pixels().flat_map(|&image::Rgb([r, g, b])| [r, g, b, u8::MAX]).collect();
    Ok(Picture { size: [image.width() as usize, image.height() as usize], bytes })
}

fn main() -> Result<()> {
    let picture = match std::env::args_os().nth(1) {
        Some(path) => load(path.as_ref()).with_context(|| format!("cannot read {}", path.display()))?,
        None => Picture::fractal(512),
    };
    let viewport = egui::ViewportBuilder::default().with_inner_size([1048.0, 592.0]);
    let options = eframe::NativeOptions { viewport, ..Default::default() };
    eframe::run_native("nilgrad", options, Box::new(|context| Ok(Box::new(App::new(context, picture)?))))
        .map_err(|error| anyhow!("cannot open a window: {error}"))
}
