//! Arrays, errors and files: what every other folder uses.

pub(crate) mod array;
pub(crate) mod arrays;
pub(crate) mod bits;
pub(crate) mod drafts;
mod encoded;
pub(crate) mod encoding;
mod error;
pub(crate) mod file;
pub(crate) mod limits;
pub(crate) mod mapped;
pub(crate) mod numbers;
pub(crate) mod page;
pub(crate) mod room;
pub(crate) mod safetensors;
pub(crate) mod shape;
pub mod text;
pub(crate) mod wait;

pub use array::Array;
pub use arrays::Arrays;
pub use encoding::Encoding;
pub use error::{Error, Result};
