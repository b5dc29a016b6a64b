//! The `nilgrad` command.

fn main() {}
