//! Lists the images in a folder, each with the subfolder that gives its class.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use unicode_normalization::UnicodeNormalization;
use walkdir::WalkDir;

use super::order;
use crate::data::messages::{DataFile, Notices, listed, quoted};
use crate::data::rules::Rules;
use crate::data::tables::column::Column;
use crate::data::tables::table::Table;

const EXTENSIONS: [&str; 5] = ["png", "jpg", "jpeg", "jpe", "jfif"];
/// Images that would go missing from the data if they were skipped.
const OTHER_IMAGES: [&str; 9] = ["avif", "bmp", "gif", "heic", "heif", "jxl", "tif", "tiff", "webp"];

/// The images of a folder in the order of their paths, or a single image.
#[derive(Clone, Debug)]
pub(crate) struct Folder {
    pub root: PathBuf,
    pub files: Vec<PathBuf>,
    source: DataFile,
    rules: Rules,
}

impl Folder {
    /// `None` for a file that is no image.
    pub(crate) fn open(path: &Path, rules: Rules, notices: &Notices) -> Result<Option<Self>> {
        let source = DataFile::new(path.display(), notices);
        let mut files = match path.is_dir() {
            true => list(path, &source).with_context(|| source.to_string())?,
            false if is_image(path) => vec![path.to_owned()],
            false => return Ok(None),
        };
        if !rules.are_earlier() {
            order::sort(&mut files);
        }
        Ok(Some(Self { root: path.to_owned(), files, source, rules }))
    }

    /// For each image, the name of the subfolder of the root that holds it.
    pub(crate) fn classes(&self) -> Result<Vec<String>> {
        let class = |file: &PathBuf| {
            let mut parts = file.strip_prefix(&self.root)?.iter();
            match (parts.next(), parts.next()) {
                (Some(class), Some(_)) => Ok(class.to_string_lossy().into_owned()),
                _ => bail!(
                    "{} has no class: put each image in a subfolder named after its class, or give --target",
                    file.display()
                ),
            }
        };
        self.files.iter().map(class).collect()
    }

    /// Where a column of a table of targets names image files: takes it, and gives each image's row. A name
    /// can be any end of the image's path, with or without its extension.
    pub(crate) fn rows_in(&self, table: &mut Table) -> Result<Option<Vec<usize>>> {
        let Some(name) = self.column_of_files(table)? else {
            self.require_clear_order()?;
            return Ok(None);
        };
        let column = table.take_column(&name)?;
        let mut rows = HashMap::new();
        for (row, name) in column.texts()?.into_iter().enumerate() {
            ensure!(
                rows.insert(unpadded(as_path(name)), row).is_none(),
                "the targets name {} twice",
                quoted(name)
            );
        }
        let mut owners = HashMap::new();
        let row = |file| {
            let parts =
                Vec::from_iter(Path::iter(file).filter(|part| *part != std::path::MAIN_SEPARATOR_STR));
            let row = (0..parts.len()).find_map(|first| {
                let end = composed(&PathBuf::from_iter(&parts[first..]));
                rows.get(&end).or_else(|| rows.get(&unpadded(end.with_extension(""))))
            });
            let row = *row.with_context(|| format!("the targets have no row for {}", file.display()))?;
            match owners.insert(row, file) {
                Some(other) => {
                    bail!("one row of the targets fits both {} and {}", other.display(), file.display())
                }
                None => Ok(row),
            }
        };
        let found: Vec<usize> = self.files.iter().map(PathBuf::as_path).map(row).collect::<Result<_>>()?;
        if rows.len() > found.len() {
            let rest = rows.len() - found.len();
            self.source.notice(format_args!("no image is here for {rest} of the targets"));
        }
        Ok(Some(found))
    }

    fn column_of_files(&self, table: &Table) -> Result<Option<String>> {
        const USUAL: [&str; 6] = ["file", "image", "img", "id", "name", "path"];
        let is_file = |cell: &str| EXTENSIONS.contains(&&*extension(cell.as_ref()));
        if let Some(column) = table.columns().iter().find(|column| column.cells().next().is_some_and(is_file))
        {
            return Ok(Some(column.name().to_owned()));
        }
        let stems = HashSet::<_>::from_iter(
            self.files.iter().filter_map(|file| Some(unpadded(composed(file.file_stem()?.as_ref())))),
        );
        // Labels can be numbers too, but they recur.
        let has_stems = |column: &&Column| {
            let found =
                column.cells().filter_map(|cell| stems.get(&unpadded(as_path(cell).file_name()?.into())));
            let is_distinct = HashSet::<_>::from_iter(column.cells()).len() == table.rows();
            table.columns().len() > 1 && is_distinct && 2 * HashSet::<_>::from_iter(found).len() > stems.len()
        };
        let fitting = Vec::from_iter(table.columns().iter().filter(has_stems).map(Column::name));
        let is_usual = |name: &&str| {
            name.to_lowercase().split(['_', ' ', '.']).any(|word| {
                USUAL.contains(&word.strip_suffix("name").filter(|rest| !rest.is_empty()).unwrap_or(word))
            })
        };
        let name = match (&fitting[..], &Vec::from_iter(fitting.iter().copied().filter(is_usual))[..]) {
            ([], _) => return Ok(None),
            ([name], _) | (_, [name]) => *name,
            _ => bail!(
                "{}: each of {} could name the images; remove the others",
                table.source(),
                listed(fitting)
            ),
        };
        table.source().notice(format_args!("the column {} names the images", quoted(name)));
        Ok(Some(name.to_owned()))
    }

    /// For targets that go with the images by their order alone.
    pub(crate) fn require_clear_order(&self) -> Result<()> {
        if let Some([first, second]) = order::disputed(&self.files).filter(|_| !self.rules.are_earlier()) {
            bail!(
                "programs differ on whether {} comes before {}, so targets cannot go by the order of the images: \
                 give them as a table with a column of file names",
                first.display(),
                second.display()
            );
        }
        let first = self
            .files
            .iter()
            .take(4)
            .map(|file| file.strip_prefix(&self.root).unwrap_or(file).to_string_lossy());
        if self.files.len() > 1 {
            let message = format!("the targets go with the images in the order {}", listed(first));
            self.source.notice(message + " and so on");
        }
        Ok(())
    }
}

/// Whether a file or a folder is one that a system keeps for itself, such as its thumbnails.
pub(super) fn is_hidden(name: &str) -> bool {
    const OWN: [&str; 11] = [
        "__MACOSX",
        "__pycache__",
        "@eaDir",
        "@Recycle",
        "@Recently-Snapshot",
        "@__thumb",
        "#recycle",
        "#snapshot",
        "$RECYCLE.BIN",
        "System Volume Information",
        "lost+found",
    ];
    name.starts_with('.') || OWN.iter().any(|reserved| reserved.eq_ignore_ascii_case(name))
}

fn as_path(name: &str) -> PathBuf {
    name.split(['/', '\\']).filter(|part| !matches!(*part, "" | ".")).collect()
}

/// The path with its accents as a table's text has them. A Mac stores them apart from their letters.
fn composed(path: &Path) -> PathBuf {
    path.to_str().map_or(path.to_owned(), |text| String::from_iter(text.nfc()).into())
}

/// A spreadsheet saves the name 007 as 7.
fn unpadded(path: PathBuf) -> PathBuf {
    let number = path.file_name().and_then(|name| name.to_str()?.parse::<u128>().ok());
    number.map_or(path.clone(), |number| path.with_file_name(number.to_string()))
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Looks only into an ordinary file, since a pipe can be read just once.
pub(crate) fn is_image(path: &Path) -> bool {
    let mut start = [0; 8];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && (start == *b"\x89PNG\r\n\x1a\n" || start.starts_with(b"\xff\xd8\xff"))
}

fn list(root: &Path, source: &DataFile) -> Result<Vec<PathBuf>> {
    let entries = WalkDir::new(root).min_depth(1).follow_links(true).sort_by_file_name().into_iter();
    let mut files = Vec::new();
    let mut folders = Vec::new();
    let mut skipped = Vec::new();
    for entry in entries.filter_entry(|entry| !is_hidden(&entry.file_name().to_string_lossy())) {
        // The error's text has its cause already.
        let entry = entry.map_err(|error| anyhow::anyhow!("{error}"))?;
        let path = entry.path();
        let extension = extension(path);
        if entry.file_type().is_dir() {
            folders.extend((entry.depth() == 1).then(|| entry.into_path()));
        } else if entry.file_type().is_file() && EXTENSIONS.contains(&&*extension) || is_image(path) {
            files.push(entry.into_path());
        } else if OTHER_IMAGES.contains(&&*extension) {
            bail!("{} is not a PNG or JPEG image; convert it, or move it away", path.display());
        } else {
            skipped.push(entry.into_path());
        }
    }
    ensure!(!files.is_empty(), "the folder holds no PNG or JPEG image");
    let holds_image = |folder: &PathBuf| {
        files.get(files.partition_point(|file| file < folder)).is_some_and(|file| file.starts_with(folder))
    };
    folders.retain(|folder| !holds_image(folder));
    for (paths, what) in [(skipped, "files that are no images"), (folders, "folders with no image")] {
        if !paths.is_empty() {
            let names = paths.iter().map(|path| path.strip_prefix(root).unwrap_or(path).to_string_lossy());
            source.notice(format_args!("skipped {what}: {}", listed(names)));
        }
    }
    Ok(files)
}
