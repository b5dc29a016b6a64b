//! The `nilgrad` command: parses the arguments, runs one command, and prints its report.

mod commands;
mod data;
mod device;
mod digits;
mod downloads;
mod epochs;
mod interrupt;
mod launch;
mod lock;
mod memory;
mod model;
#[cfg(feature = "mpi")]
mod mpi;
mod objective;
mod optimizer;
mod probes;
mod processes;
mod progress;
mod report;
mod results;
mod scores;
mod series;
mod shader;
mod suspects;
mod text;
mod timing;

use std::panic;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::anyhow;
use clap::Parser;

use commands::Command;

/// Neural-network gradients on any GPU: backpropagation as the linear system (I − B) X* = G.
#[derive(Debug, Parser)]
#[command(name = "nilgrad", version, max_term_width = 110, after_help = commands::overview())]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object on standard output
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

fn main() -> ExitCode {
    // SAFETY: no other thread has been started.
    unsafe { device::quieten_mesa() };
    let Arguments { command, json } = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => return report::print_usage(&error, std::env::args_os().any(|word| word == "--json")),
    };
    memory::report_as_json(json);
    // Even a bug, here or in a driver's bindings, ends in one message and valid JSON.
    if std::env::var_os("RUST_BACKTRACE").is_none() {
        panic::set_hook(Box::new(|_| ()));
    }
    let run = || {
        panic::catch_unwind(|| command.run(json)).unwrap_or_else(|payload| {
            let message = payload.downcast_ref::<String>().map(String::as_str);
            let message = message.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
            Err(anyhow!(
                "internal error, which is a bug in nilgrad: {message} (RUST_BACKTRACE=1 shows where)"
            ))
        })
    };
    let trains = matches!(command, Command::Train(_) | Command::Finetune(_));
    match interrupt::guard(json, || if trains { launch::together(json, run) } else { run() }) {
        // A launcher ends all processes once one has failed, so the first needs a moment to say why.
        outcome if !processes::leads() => outcome.map_or_else(
            |_| {
                std::thread::sleep(Duration::from_secs(1));
                report::FAILURE.into()
            },
            |_| ExitCode::SUCCESS,
        ),
        Ok(report) => report.print(json),
        Err(error) => report::print_failure(&error, json),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_has_an_example_that_parses() {
        for command in Arguments::command().get_subcommands() {
            let help = command.get_after_help().unwrap().to_string();
            let examples: Vec<&str> = help.lines().skip(1).collect();
            assert!(!examples.is_empty(), "{} has no example", command.get_name());
            for example in examples {
                if let Err(error) = Arguments::try_parse_from(example.split_whitespace()) {
                    panic!("{example}: {error}");
                }
            }
        }
    }
}
