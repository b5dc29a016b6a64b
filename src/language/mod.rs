//! Fine-tunes language models with low-rank adapters, and generates with them.
//!
//! A [`LanguageModel`] comes from a folder, a GGUF file or Hugging Face. With a file of chats it makes a [`ChatTask`],
//! which a [`Run`](crate::fit::Run) trains. `docs/language.md` has the formats and a whole program. As in
//! [`fit`](crate::fit), nothing is printed, and messages call a setting by the command's flag.

mod chats;
mod config;
mod decoder;
mod folder;
mod generate;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
mod merge;
mod model;
mod network;
mod packing;
mod results;
mod rows;
mod source;
mod task;
mod template;
#[cfg(test)]
mod tests;
mod turns;
mod vocabulary;

pub use generate::{Answer, Generation};
pub use model::LanguageModel;
pub use results::ChatSummary;
pub use source::Download;
pub use task::{ChatOptions, ChatTask};
