//! The `nilgrad` command.

mod data;

fn main() {}
