//! From data to a trained model, and from that to answers.
//!
//! A [`ModelSource`] names an ONNX file or a recipe. With its data it makes a [`Task`], which a [`Run`] trains
//! in epochs that can be stopped and resumed. A [`Prediction`] reads the result's outputs as classes or numbers.
//! As in [`data`](crate::data), nothing is printed, and messages call a setting by the command's flag.

mod agreement;
mod augment;
mod earlier;
mod ends;
pub(crate) mod examples;
mod head;
mod length;
mod log;
mod material;
mod page;
mod picture;
mod plan;
mod prediction;
mod random;
mod recipe;
pub(crate) mod record;
mod resume;
pub(crate) mod rows;
mod run;
mod scaling;
mod settings;
mod source;
mod start;
pub(crate) mod subject;
mod task;
#[cfg(test)]
mod tests;
mod texture;
mod workload;

pub use material::{LearntMaterial, LearntPicture, Material, MaterialOptions};
pub use picture::Picture;
pub use plan::RunOptions;
pub use prediction::Prediction;
pub use random::random_batch;
pub use record::Epoch;
pub use run::{Run, RunProgress};
pub use source::ModelSource;
pub use task::Task;
