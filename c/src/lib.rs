//! nilgrad for C. Each function checks and converts its arguments, and makes one call into the library.
//!
//! The doc comments of public items become the headers in `include`, which `tests/header.rs` writes. Their opening
//! comment is the contract that the unsafe code relies on: a pointer is null, or valid for what its type and its
//! count say until the call returns.
#![allow(clippy::missing_safety_doc)]
// Without Vulkan nothing asks whose device an object is on.
#![cfg_attr(target_vendor = "apple", allow(dead_code))]

mod arguments;
mod arrays;
mod bytes;
mod device;
mod handle;
mod model;
mod ports;
mod predictor;
mod results;
mod solver;
mod status;
mod trainer;
#[cfg(any(windows, target_os = "linux", target_os = "android", target_os = "freebsd"))]
mod vulkan;
