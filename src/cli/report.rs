//! Everything that the command prints: its report as text or JSON, notices, errors, and the exit status.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::Mutex;

use anyhow::Result;
use nilgrad::data::Notices;
use nilgrad::{Check, DeviceInfo, Error};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::processes;

pub const FAILURE: u8 = 1;
const WRONG_USAGE: u8 = 2;
const CHECK_FAILED: u8 = 3;

/// What a command found, both for people and as JSON. Nothing reaches standard output before the
/// command has ended, so a failure never leaves half a report.
#[derive(Debug, Default)]
pub struct Report {
    text: String,
    fields: Map<String, Value>,
    /// Why the run's check failed, if it did.
    objection: Option<String>,
}

impl Report {
    /// Adds a line of text.
    pub fn line(&mut self, line: impl Display) {
        self.text += &escaped(&format!("{line}\n"));
    }

    /// Adds several lines of text.
    pub fn lines(&mut self, lines: impl IntoIterator<Item = impl Display>) {
        lines.into_iter().for_each(|line| self.line(line));
    }

    /// Sets a key of the JSON object.
    pub fn set(&mut self, key: &str, value: impl Serialize) -> Result<()> {
        self.fields.insert(key.to_owned(), serde_json::to_value(value)?);
        Ok(())
    }

    /// Sets a key for each field of a struct.
    pub fn set_all(&mut self, fields: impl Serialize) -> Result<()> {
        self.fields.extend(serde_json::from_value::<Map<_, _>>(serde_json::to_value(fields)?)?);
        Ok(())
    }

    /// Sets `device` and `backend`.
    pub fn set_device(&mut self, device: &DeviceInfo) -> Result<()> {
        self.set("device", &device.name)?;
        self.set("backend", &device.backend)
    }

    /// Adds a check's line and its `check` key. One that failed decides the exit status.
    pub fn check(&mut self, check: &Check) -> Result<()> {
        let Check { passed, worst_tensor, relative_error, tolerance, excused, lost_at, .. } = check;
        let mut finding = format!(
            "the worst tensor, {worst_tensor}, has a relative error of {relative_error:.1e} \
             (limit {tolerance:.0e})"
        );
        if let Some(expected) = check.expected_error {
            finding += &format!("; storing in float16 makes {expected:.1e} the error to expect");
        }
        if let Some(node) = lost_at {
            let format = if check.expected_error.is_some() { "float16" } else { "float32" };
            finding += &format!("; {format} itself loses the digits at \"{node}\", on any device");
        }
        if !excused.is_empty() {
            finding += &format!("; about zero, and right within rounding: {}", nilgrad::text::names(excused));
        }
        self.line(format_args!(
            "Check against f64: {}; {finding}",
            if *passed { "passed" } else { "FAILED" }
        ));
        if !passed {
            self.objection = Some(format!("the check against f64 failed: {finding}"));
        }
        self.set("check", check)
    }

    /// Makes the exit status say that the run worked, and that its result is not acceptable.
    pub fn object(&mut self, why: String) {
        self.objection = Some(why);
    }

    fn status(&self) -> u8 {
        if self.objection.is_some() { CHECK_FAILED } else { 0 }
    }

    /// Prints the report, and gives the exit status.
    pub fn print(self, json: bool) -> ExitCode {
        let status = self.status();
        if !json {
            return finish(&self.text, status);
        }
        self.objection.iter().for_each(notice);
        finish(&json_text(&self.fields.into()), status)
    }
}

/// Prints why a command failed, and gives the exit status.
pub fn print_failure(error: &anyhow::Error, json: bool) -> ExitCode {
    let mut message = format!("{error:#}");
    if matches!(error.downcast_ref(), Some(Error::OutOfMemory(_))) {
        message += "; try a lower --memory-limit, --quantize, or smaller inputs";
    }
    if let Some(seat) = processes::seat().filter(|_| !processes::leads()) {
        // It is ending on its own, and the first process cannot speak for it.
        let _ =
            writeln!(io::stderr(), "{}", escaped(&format!("error: process {}: {message}", seat.team.rank())));
        return FAILURE.into();
    }
    to_stderr(format_args!("error: {message}"));
    let status = if matches!(error.downcast_ref(), Some(Error::Usage(_))) { WRONG_USAGE } else { FAILURE };
    if json { finish(&json_text(&json!({ "error": message })), status) } else { status.into() }
}

/// Prints the parser's objection, or the help or version that was asked for, and gives the exit status.
pub fn print_usage(error: &clap::Error, json: bool) -> ExitCode {
    let status = if error.use_stderr() { WRONG_USAGE } else { 0 };
    if error.use_stderr() || !json {
        // With its stream closed there is nobody left to tell.
        let _ = error.print();
    }
    if !json {
        return status.into();
    }
    let text = error.render().to_string();
    let object = if error.use_stderr() {
        // The first paragraph is the objection; tips and the usage line follow it.
        let objection = text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
        json!({ "error": objection.map(str::trim).collect::<Vec<_>>().join(" ") })
    } else {
        json!({ "help": text })
    };
    finish(&json_text(&object), status)
}

/// Tells the user something on standard error, once however often it comes up.
pub fn notice(message: impl Display) {
    static TOLD: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if TOLD.lock().is_ok_and(|mut told| told.insert(message.to_string())) {
        to_stderr(format_args!("note: {message}"));
    }
}

/// Passes the library's notices on to the user.
pub fn notices() -> Notices {
    Notices::new(|message| notice(message))
}

/// Says what is under way, if someone is watching.
pub fn progress(message: impl Display) {
    if io::stderr().is_terminal() {
        to_stderr(message);
    }
}

fn json_text(object: &Value) -> String {
    escaped(&format!("{object:#}\n"))
}

/// `text` with no character that would steer a terminal, such as a name in a file may hold. They are written as JSON has them.
pub fn escaped(text: &str) -> String {
    let steers = |c: char| {
        c.is_control() && !matches!(c, '\n' | '\t')
            || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if steers(c) { safe += &format!("\\u{:04x}", u32::from(c)) } else { safe.push(c) }
    }
    safe
}

/// Prints a line on standard error.
pub fn to_stderr(line: impl Display) {
    if processes::leads() {
        // A closed standard error is no reason to fail.
        let _ = writeln!(io::stderr(), "{}", escaped(&line.to_string()));
    }
}

fn finish(text: &str, status: u8) -> ExitCode {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        // A reader such as `head` closes the pipe once it has enough.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            to_stderr(format_args!("error: cannot write to standard output: {error}"));
            FAILURE.into()
        }
        _ => status.into(),
    }
}
