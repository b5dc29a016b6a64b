//! Embedding: a model's work, recorded into an app's own encoder.

pub(crate) mod commands;
pub(crate) mod parts;
mod script;
mod sources;
