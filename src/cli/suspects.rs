//! What `audit --rows` shows: its progress, and the rows that are most likely to be mislabelled.

use std::path::Path;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use nilgrad::{RowReport, Suspect};

use crate::report::Report;
use crate::text::{self, Align, counted, figure};

/// The rows in the table, and the characters of each one's text.
const LINES: usize = 8;
const WIDTH: usize = 60;

/// A bar on a terminal.
pub fn progress() -> impl FnMut(usize, usize) {
    let style =
        ProgressStyle::with_template("row {pos}/{len} {wide_bar} {eta} left").expect("the template is valid");
    let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    move |done, all| {
        bar.set_length(all as u64);
        bar.set_position(done as u64);
    }
}

/// Also says that the figures are in `path`.
pub fn summarise(report: &mut Report, rows: &RowReport, path: &Path) -> Result<()> {
    let line = |suspect: &Suspect| {
        let [loss, norm, influence] = [Some(suspect.loss), Some(suspect.gradient_norm), suspect.influence]
            .map(|value| value.map_or(String::new(), |value| figure(value.into())));
        let [label, answer] = [&suspect.label, &suspect.answer].map(|text| text.clone().unwrap_or_default());
        // A path and a conversation both differ most at their ends.
        let text = Vec::from_iter(suspect.text.split_whitespace().flat_map(|word| word.chars().chain([' '])));
        let cut = text.len().saturating_sub(WIDTH);
        let end = String::from_iter((cut > 0).then_some(&'…').into_iter().chain(&text[cut..]));
        vec![suspect.row.to_string(), loss, norm, influence, label, answer, end.trim_end().to_owned()]
    };
    let mut lines = Vec::from_iter(rows.suspects.iter().take(LINES).map(line));
    let headings = ["row", "loss", "gradient", "influence", "label", "model says", "content"];
    let used =
        Vec::from_iter((0..headings.len()).filter(|&at| lines.iter().any(|line| !line[at].is_empty())));
    lines.iter_mut().for_each(|line| *line = used.iter().map(|&at| line[at].clone()).collect());
    let columns = Vec::from_iter(
        used.iter().map(|&at| (headings[at], if at < 4 { Align::Right } else { Align::Left })),
    );
    report.line("\nThe rows most likely to be mislabelled, counted from 0:");
    report.lines(text::table(&columns, lines));
    report.lines(rows.caveats());
    report.line(format_args!("\nWrote {} to {}", counted(rows.numbers.len(), "row"), path.display()));
    report.set("rows", path.display().to_string())?;
    report.set("suspects", &rows.suspects)
}
