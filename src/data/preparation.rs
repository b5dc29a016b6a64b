//! How images are prepared: what a caller asks for, and what a saved model remembers.

use serde::{Deserialize, Serialize};

use crate::base::limits::MAX_IMAGE_SIDE;

/// How images become a model's inputs. What is `None` comes from the model, or else has its default.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ImageOptions {
    /// The width and the height. With no model, the default is the first image's.
    pub size: Option<[usize; 2]>,
    /// How an image gets those proportions.
    pub fit: Option<ImageFit>,
    /// Subtracted from values of 0 to 1: one number, or one for each channel. By default 0.
    pub mean: Option<Vec<f32>>,
    /// Then divides them. By default 1.
    pub std: Option<Vec<f32>>,
}

impl ImageOptions {
    /// The longest side that [`size`](Self::size) can have.
    pub const MAX_SIDE: usize = MAX_IMAGE_SIDE;
}

/// How an image gets the model's proportions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ImageFit {
    /// Keep the largest part in the centre.
    #[default]
    Crop,
    /// Keep all of it, distorted.
    Stretch,
}

/// What is done to each image, beyond what the model's input shape says. A saved model remembers it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Preparation {
    pub fit: ImageFit,
    /// Of values from 0 to 1: one number for all channels, or one for each.
    pub mean: Vec<f32>,
    pub std: Vec<f32>,
}

impl Default for Preparation {
    fn default() -> Self {
        Self { fit: ImageFit::default(), mean: vec![0.0], std: vec![1.0] }
    }
}
