//! Training through the library's public interface, on the CPU path and on the GPU.

mod accumulation;
mod adapters;
mod bad_steps;
mod batches;
mod checkpoints;
mod defaults;
mod harness;
mod models;
mod modes;
mod pytorch;
mod team;
mod truncation;
