//! Folders of images as inputs, and transfer learning on them.

use std::fs;

use image::{DynamicImage, ImageBuffer, ImageEncoder, Luma, LumaA, Rgb, RgbImage, Rgba};
use nilgrad::{Array, Builder, Model};
use serde_json::json;

use crate::harness::{Folder, assert_has, each, number};

const TUNE: &str = "train base.onnx --input photos --loss cross-entropy --new-head --out tuned.onnx";
const COLOURS: [(&str, [u8; 3]); 3] =
    [("blue", [30, 40, 220]), ("green", [20, 200, 60]), ("red", [210, 30, 30])];

/// What a model with rows of this shape is given for the image `file`.
fn seen(folder: &Folder, shape: &[usize], file: &str, flags: &str) -> Vec<f64> {
    let mut b = Builder::new(0);
    let x = b.input("x", shape);
    let y = b.op("Identity", &[x], &[]);
    b.finish(y).unwrap().save(folder.path("echo.onnx")).unwrap();
    let report = folder.json(&format!("predict echo.onnx --input {file} --device cpu {flags}"));
    report["outputs"][0].as_array().unwrap().iter().map(number).collect()
}

#[track_caller]
fn assert_near(got: &[f64], want: &[f64], tolerance: f64) {
    let near = got.len() == want.len() && got.iter().zip(want).all(|(a, b)| (a - b).abs() <= tolerance);
    assert!(near, "{got:?} is not {want:?}");
}

/// A folder with `photos`, which has 6 images in each of three colours, and a classifier of five classes.
fn with_photos() -> Folder {
    let folder = Folder::new();
    for (class, colour) in COLOURS {
        fs::create_dir_all(folder.path(&format!("photos/{class}"))).unwrap();
        for number in 0..6 {
            let pixel = |x, y| Rgb(colour.map(|value| value + ((x * 7 + y * 3 + number * 5) % 30) as u8));
            let file = format!("photos/{class}/{number}.{}", ["png", "JPG"][number as usize % 2]);
            RgbImage::from_fn(10 + number, 16 - number, pixel).save(folder.path(&file)).unwrap();
        }
    }
    let mut b = Builder::new(0);
    let x = b.input("x", &[3, 12, 12]);
    let filters =
        b.parameter("filters", Array::from_fn([6, 3, 3, 3], |at| 0.3 * ((at / 9) as f32).powi(2).sin()));
    let h = b.op("Conv", &[x, filters], &[]);
    let h = b.op("GlobalAveragePool", &[h], &[]);
    let h = b.op("Flatten", &[h], &[]);
    let y = b.linear("fc", h, 5);
    b.finish(y).unwrap().save(folder.path("base.onnx")).unwrap();
    folder
}

#[test]
fn every_kind_of_pixel_comes_out_as_it_looks() {
    let folder = Folder::new();
    let deep = f64::from(0x1234_u16) / 65535.0;
    let images: [(DynamicImage, [f64; 3]); 6] = [
        (ImageBuffer::from_pixel(1, 1, Luma([51_u8])).into(), [0.2; 3]),
        (ImageBuffer::from_pixel(1, 1, Luma([0x1234_u16])).into(), [deep; 3]),
        (ImageBuffer::from_pixel(3, 3, Rgb([0x1234_u16, 0, 65535])).into(), [deep, 0.0, 1.0]),
        (ImageBuffer::from_pixel(1, 1, Rgba([255_u8, 51, 0, 255])).into(), [1.0, 0.2, 0.0]),
        (ImageBuffer::from_pixel(2, 2, Rgba([255_u8, 0, 0, 51])).into(), [1.0, 0.8, 0.8]),
        (ImageBuffer::from_pixel(1, 1, LumaA([0_u8, 0])).into(), [1.0; 3]),
    ];
    for (image, colour) in images {
        image.save(folder.path("one.png")).unwrap();
        assert_near(&seen(&folder, &[3, 1, 1], "one.png", ""), &colour, 2e-5);
    }

    let mut encoder = png::Encoder::new(fs::File::create(folder.path("palette.png")).unwrap(), 2, 1);
    encoder.set_color(png::ColorType::Indexed);
    encoder.set_palette(&[0, 0, 0, 51, 102, 255, 9, 9, 9][..]);
    encoder.set_trns(&[255, 255, 0][..]);
    encoder.write_header().unwrap().write_image_data(&[1, 2]).unwrap();
    assert_near(&seen(&folder, &[3, 1, 2], "palette.png", ""), &[0.2, 1.0, 0.4, 1.0, 1.0, 1.0], 2e-5);
}

#[test]
fn a_shape_on_transparency_stands_out_in_any_colour() {
    let folder = Folder::new();
    for (grey, ground) in [(255_u8, 0.0), (230, 0.0), (128, 1.0), (0, 1.0)] {
        ImageBuffer::from_fn(2, 1, |x, _| LumaA([grey, [255, 0][x as usize]]))
            .save(folder.path("icon.png"))
            .unwrap();
        assert_near(&seen(&folder, &[1, 2], "icon.png", ""), &[f64::from(grey) / 255.0, ground], 2e-5);
    }
}

/// Saves a square of one shade under each path.
fn with_squares(squares: &[(&str, u32, u8)]) -> Folder {
    let folder = Folder::new();
    for &(file, side, shade) in squares {
        fs::create_dir_all(folder.path(file).parent().unwrap()).unwrap();
        ImageBuffer::from_pixel(side, side, Luma([shade])).save(folder.path(file)).unwrap();
    }
    folder
}

#[test]
fn numbered_images_go_with_their_targets_by_value() {
    let folder = with_squares(&[("x/img1.png", 1, 10), ("x/img2.png", 1, 20), ("x/img10.png", 1, 100)]);
    folder.write("ordered.csv", "y\n1\n2\n10\n");
    folder.write("named.csv", "file,y\nimg10.png,10\nimg1.png,1\nimg2.png,2\n");
    let grad = "grad mlp:4 --input x --loss mse --device cpu --target";
    assert_eq!(
        folder.json(&format!("{grad} ordered.csv"))["loss"],
        folder.json(&format!("{grad} named.csv"))["loss"]
    );
    for [first, second] in [["x/3fa9.png", "x/12b0.png"], ["x/0.5.png", "x/0.25.png"], ["x/a.png", "x/B.png"]]
    {
        let folder = with_squares(&[(first, 1, 0), (second, 1, 9)]);
        folder.write("y.csv", "y\n1\n2\n");
        folder.assert_fails(&format!("{grad} y.csv"), 1, &[first, second, "a column of file names"]);
    }
}

#[test]
fn split_folders_are_found_by_their_usual_names_and_classes_by_any_spelling() {
    let train = "train mlp:2 --input x --loss cross-entropy --epochs 1 --device cpu --out m.onnx";
    for [training, test] in [
        ["training_set", "test_set"],
        ["Training", "Testing"],
        ["seg_train/seg_train", "seg_test/seg_test"],
        ["archive/TrainData", "archive/testset"],
    ] {
        let files = [(training, "café"), (training, "dog"), (training, "Dog."), (test, "Cafe\u{301}")]
            .map(|(part, class)| format!("x/{part}/{class}/0.png"));
        let report = with_squares(&files.each_ref().map(|file| (&**file, 1, 0))).json(train);
        assert_eq!(report["classes"], json!(["café", "dog"]), "{training}");
        assert_eq!(each(&report["test_classes"], "support"), json!([1]), "{training}");
    }
    let classes = with_squares(&[("x/train_station/0.png", 1, 0), ("x/test_tube/0.png", 1, 0)]).json(train);
    assert_eq!(classes["classes"], json!(["test_tube", "train_station"]));
}

#[test]
fn the_typical_image_sets_the_size() {
    let folder =
        with_squares(&[("x/a/0.png", 2, 0), ("x/a/1.png", 6, 0), ("x/b/0.png", 6, 9), ("x/b/1.png", 40, 9)]);
    folder.json("train mlp:2 --input x --loss cross-entropy --epochs 1 --device cpu --out m.onnx");
    assert_eq!(Model::load(folder.path("m.onnx")).unwrap().input_shape(), [3, 6, 6]);
}

#[test]
fn a_photograph_is_turned_as_its_exif_data_says() {
    let folder = Folder::new();
    // Orientation 6 asks for a quarter turn clockwise, which brings the left half to the top.
    let exif = b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let stored = ImageBuffer::from_fn(32, 16, |x, _| Luma([if x < 16 { 255_u8 } else { 0 }]));
    let file = fs::File::create(folder.path("turned.jpg")).unwrap();
    let mut encoder = image::codecs::jpeg::JpegEncoder::new_with_quality(file, 100);
    encoder.set_exif_metadata(exif.to_vec()).unwrap();
    stored.write_with_encoder(encoder).unwrap();
    let upright = Vec::from_iter((0..32 * 16).map(|at| f64::from(at < 16 * 16)));
    assert_near(&seen(&folder, &[32, 16], "turned.jpg", ""), &upright, 0.01);
}

#[test]
fn the_flags_set_the_fit_and_the_scaling_and_the_model_sets_the_layout() {
    let folder = Folder::new();
    let pixel = |x, _| Rgb([[0, 0, 0], [255, 51, 0], [0, 102, 255], [0, 0, 0]][x as usize]);
    RgbImage::from_fn(4, 2, pixel).save(folder.path("wide.png")).unwrap();
    let planes = [1.0, 0.0, 1.0, 0.0, 0.2, 0.4, 0.2, 0.4, 0.0, 1.0, 0.0, 1.0];
    assert_near(&seen(&folder, &[3, 2, 2], "wide.png", ""), &planes, 1e-6);
    assert_near(&seen(&folder, &[2, 2, 3], "wide.png", "")[..6], &[1.0, 0.2, 0.0, 0.0, 0.4, 1.0], 1e-6);
    assert_near(&seen(&folder, &[1, 2, 2], "wide.png", "")[..2], &[0.4164, 0.3488], 1e-6);
    let scaled = seen(&folder, &[2, 2, 3], "wide.png", "--image-mean 0.5,0.2,-1 --image-std 0.5");
    assert_near(&scaled[..3], &[1.0, 0.0, 2.0], 1e-6);
    let stretched = seen(&folder, &[3, 2, 2], "wide.png", "--image-size 4x1 --image-fit stretch");
    assert_near(&stretched[..4], &[0.0, 1.0, 0.0, 0.0], 1e-6);
    folder.assert_fails(
        "predict echo.onnx --input wide.png --image-mean 1,2",
        2,
        &["2 numbers", "3 channels"],
    );
    folder.assert_fails("predict echo.onnx --input wide.png --image-std 0", 2, &["above 0"]);
}

#[test]
fn a_new_head_learns_the_subfolders_and_predict_remembers_the_preparation() {
    for device in ["cpu", "gpu"] {
        let folder = with_photos();
        let settings = "--train-last 1 --image-size 8 --image-mean 0.5 --image-std 0.25 --lr 0.05 --batch 8";
        let report = folder.json(&format!("{TUNE} --test-input photos {settings} --device {device}"));
        assert_eq!(
            (&report["classes"], number(&report["test_accuracy"])),
            (&json!(["blue", "green", "red"]), 1.0)
        );
        let [base, tuned] = ["base.onnx", "tuned.onnx"].map(|name| Model::load(folder.path(name)).unwrap());
        assert_eq!((tuned.input_shape(), tuned.output_shape()), (&[3, 8, 8][..], &[3][..]));
        assert_eq!(tuned.parameter("filters"), base.parameter("filters"));

        folder.text("predict tuned.onnx --input photos --out answers.csv");
        let rows = folder.rows("answers.csv");
        assert_eq!(rows[0], ["file", "class", "p(blue)", "p(green)", "p(red)"]);
        assert!(rows.len() == 19 && rows[1..].iter().all(|row| row[0].contains(&row[1])), "{rows:?}");
        let outputs = |flags| {
            folder.json(&format!("predict tuned.onnx --input photos/red/1.JPG {flags}"))["outputs"].clone()
        };
        assert_eq!(outputs(""), outputs("--image-mean 0.5 --image-std 0.25"));
        assert_ne!(outputs(""), outputs("--image-mean 0"));

        // The saved names keep their numbers when a class is missing.
        fs::remove_dir_all(folder.path("photos/blue")).unwrap();
        let report = folder
            .json(&format!("grad tuned.onnx --input photos --loss cross-entropy --check --device {device}"));
        assert!(number(&report["loss"]) < 0.3, "{report}");
    }
}

#[test]
fn unreadable_images_are_all_named_before_training_starts() {
    let folder = with_photos();
    for file in ["photos/red/1.JPG", "photos/blue/2.png"] {
        let bytes = folder.read(file);
        folder.write(file, &bytes[..bytes.len() - 30]);
    }
    folder.write("photos/green/empty.png", "");
    folder.assert_fails(TUNE, 1, &["3 images cannot be read", "1.JPG", "2.png", "empty.png"]);
    assert!(!folder.path("tuned.onnx.checkpoint").exists());
}

#[test]
fn what_is_no_image_or_has_no_class_is_told() {
    let folder = with_photos();
    folder.write("photos/red/notes.txt", "seen on Monday");
    folder.write("photos/red/._0.png", "a Mac's resource fork");
    fs::create_dir(folder.path("photos/yellow")).unwrap();
    let outcome = folder.run(&format!("{TUNE} --epochs 1"));
    assert_eq!(outcome.status, Some(0), "{outcome:#?}");
    assert_has(&outcome.stderr, &["notes.txt", "folders with no image: \"yellow\""]);

    let grad = |model| format!("grad {model} --input photos --loss cross-entropy");
    folder.assert_fails(&grad("base.onnx"), 1, &["5 classes", "--new-head"]);
    folder.assert_fails("grad tuned.onnx --input photos --loss mse", 2, &["--target"]);
    folder.write("photos/yellow/a.png", folder.read("photos/red/0.png"));
    folder.assert_fails(&grad("tuned.onnx"), 1, &["yellow", "none of the model's classes"]);
    folder.write("photos/stray.png", folder.read("photos/red/0.png"));
    folder.assert_fails(&grad("tuned.onnx"), 1, &["stray.png", "has no class"]);
    folder.write("photos/red/b.webp", "RIFF");
    folder.assert_fails(&grad("tuned.onnx"), 1, &["b.webp", "not a PNG or JPEG"]);
}

#[test]
fn subfolders_can_give_class_numbers() {
    let folder = with_photos();
    for ((class, _), number) in COLOURS.iter().zip([1, 2, 4]) {
        fs::rename(folder.path(&format!("photos/{class}")), folder.path(&format!("photos/{number}")))
            .unwrap();
    }
    folder.write("y.csv", "1\n".repeat(6) + &"2\n".repeat(6) + &"4\n".repeat(6));
    let loss = |flags| {
        folder.json(&format!("grad base.onnx --input photos --loss cross-entropy {flags}"))["loss"].clone()
    };
    assert_eq!(loss(""), loss("--target y.csv"));
    fs::rename(folder.path("photos/4"), folder.path("photos/5")).unwrap();
    folder.assert_fails("grad base.onnx --input photos --loss cross-entropy", 1, &["subfolder 5", "0 to 4"]);
}

#[test]
fn a_recipe_takes_images() {
    let words =
        "train mlp:8 --input photos --test-input photos --loss cross-entropy --image-size 3 --lr 0.05";
    assert_eq!(with_photos().json(&format!("{words} --epochs 30 --out m.onnx"))["test_accuracy"], 1.0);
}

#[test]
fn a_table_of_targets_can_name_its_images_in_any_order() {
    let folder = with_photos();
    let row = |at: usize| format!("{0},{0}/{1}.{2}\n", COLOURS[at % 3].0, at / 3, ["png", "JPG"][at / 3 % 2]);
    let table = format!("colour,file\n{}", String::from_iter((0..18).rev().map(row)));
    folder.write("y.csv", &table);
    let grad = "grad mlp:4 --input photos --image-size 4 --loss cross-entropy";
    let named = format!("{grad} --target y.csv");
    assert_eq!(folder.json(&named)["loss"], folder.json(grad)["loss"]);
    for (old, new, cause) in [("red/4.png", "red/9.png", "no row for"), ("red/4.png", "red/2.png", "twice")] {
        folder.write("y.csv", table.replace(old, new));
        folder.assert_fails(&named, 1, &[cause]);
    }
}

#[test]
fn an_output_never_replaces_an_input_image() {
    let folder = with_photos();
    folder.assert_fails(&TUNE.replace("tuned.onnx", "photos/red/0.png"), 1, &["one of this run's inputs"]);
}

#[test]
fn a_new_convolution_as_the_head_gets_the_targets_channels() {
    let folder = Folder::with_case("u-net-dynamo");
    folder.write_tensor("y", "y", &[2, 5, 8, 8], &[0.5; 640]);
    let outcome = folder
        .run("train model.onnx --input input.npy --target y --loss mse --new-head --epochs 1 --out m.onnx");
    assert_has(
        &outcome.stderr,
        &["head.weight is new, with the shape [5, 12, 1, 1] in place of [3, 12, 1, 1]"],
    );
    assert_eq!(Model::load(folder.path("m.onnx")).unwrap().output_shape(), [5, 8, 8]);
}
