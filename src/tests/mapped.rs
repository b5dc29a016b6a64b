//! Large files of weights, which are mapped, and what happens when they change.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::base::mapped::Sources;
use crate::model::onnx::{export, read};
use crate::{Array, Builder, Device, Model, Predictor};

const WIDTH: usize = 2100;

/// Saves a model of over 16 MiB, with a side file as if it were too large for one.
fn saved(path: &Path) -> Model {
    let mut b = Builder::new(0);
    let x = b.input("x", &[WIDTH]);
    let y = b.linear("fc", x, WIDTH);
    let model = b.finish(y).unwrap();
    let proto = read::decode(&model.to_onnx().unwrap()[..], None, &[]).unwrap();
    export::save(proto, path, &Sources::default(), 1 << 20).unwrap();
    model
}

fn predictor(model: &Model) -> Predictor {
    Predictor::new(&Device::cpu(), model, 1).unwrap()
}

fn row() -> Array {
    Array::from_fn([1, WIDTH], |at| (at as f32).sin())
}

#[test]
fn a_large_model_is_saved_with_a_side_file_and_mapped_from_that() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.onnx");
    let model = saved(&path);
    assert!(path.metadata().unwrap().len() < 1024);
    let loaded = Model::load(&path).unwrap();
    assert!(crate::base::mapped::is_mapped(loaded.parameter("fc.weight").unwrap().stored()));

    // Saving over the files that it is mapped from changes nothing for it.
    let mut predictor = predictor(&loaded);
    saved(&path);
    assert_eq!(predictor.predict(&row()).unwrap(), self::predictor(&model).predict(&row()).unwrap());
}

#[cfg(unix)]
#[test]
fn a_file_that_shrinks_or_changes_while_it_is_mapped_gives_an_error() {
    let changes: [fn(&mut File); 2] = [
        |file| file.set_len(4096).unwrap(),
        |file| {
            file.seek(SeekFrom::Start(1 << 20)).unwrap();
            file.write_all(&[1; 4]).unwrap();
        },
    ];
    for change in changes {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("m.onnx");
        saved(&path);
        let mut side_file = File::options().write(true).open(path.with_added_extension("data")).unwrap();
        side_file.set_modified(SystemTime::now() - Duration::from_secs(60)).unwrap();
        let model = Model::load(&path).unwrap();
        let mut predictor = predictor(&model);
        predictor.predict(&row()).unwrap();

        change(&mut side_file);
        let fresh = Predictor::new(super::gpu(), &model, 1).and_then(|mut fresh| fresh.predict(&row()));
        for error in [predictor.predict(&row()).err(), fresh.err(), model.to_onnx().err()] {
            assert!(
                error.as_ref().is_some_and(|error| error.to_string().contains("it has changed")),
                "{error:?}"
            );
        }
    }
}
