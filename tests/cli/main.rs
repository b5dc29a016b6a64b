//! End-to-end tests, which run the `nilgrad` binary as a user would.
#![cfg(feature = "cli")]

mod audit;
mod bad_input;
mod bench;
mod data_versions;
mod defaults;
mod demo;
mod export;
mod faults;
mod fit_image;
mod grad;
mod harness;
mod images;
mod inspect;
mod models;
mod outputs;
mod predict;
mod resume;
mod tables;
mod train;
mod tune;
mod usage;
mod validation;
