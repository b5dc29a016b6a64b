//! Shows downloads on standard error: a bar on a terminal, and a line for each large file elsewhere.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use nilgrad::language::Download;

use crate::report::to_stderr;
use crate::text::bytes;

/// A smaller file comes too fast to be worth a word.
const LARGE: u64 = 8 << 20;

pub fn display() -> impl FnMut(Download) {
    let mut current: Option<(String, ProgressBar)> = None;
    move |Download { file, done, size, .. }| {
        let Some(size) = size.filter(|&size| size >= LARGE) else { return };
        current.take_if(|(name, _)| name != file);
        let (_, bar) = current.get_or_insert_with(|| {
            to_stderr(format_args!("Downloading {file}, {}", bytes(size as usize)));
            let style = ProgressStyle::with_template("{wide_bar} {bytes} {bytes_per_sec} {eta} left");
            let bar = ProgressBar::new(size).with_style(style.expect("the template is valid"));
            (file.to_owned(), bar.with_position(done).with_finish(ProgressFinish::AndClear))
        });
        bar.set_position(done);
        if done == size {
            current = None;
        }
    }
}
