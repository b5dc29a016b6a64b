//! Damaged files of every format end in an error or in finite numbers, quickly and with little memory.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

use super::*;

/// Valid files, each with the name of the array to read from it.
fn samples() -> Vec<(Vec<u8>, Option<&'static str>)> {
    let messy = "Title;;\r\n\r\n;a;\"b\"\r\n0;1,5;−1.234,5\r\n1; 2,125;4e3\r\n";
    let tensor = r#"{"x":{"dtype":"F16","shape":[2,3],"data_offsets":[0,12]}}"#;
    let unnamed = [
        npy("'<f4'", false, "(2, 3)", &[1; 24]),
        npy("'>i2'", true, "(2, 1, 3)", &[1; 12]),
        COMPRESSED_NPZ.to_vec(),
        safetensors(tensor, &[1; 12]),
        idx(8, &[2, 2, 2], &[1; 8]),
        gzip(&idx(8, &[4], &[1; 4])),
        b"a,b\n1,2\n3.5,\"4\"\n".to_vec(),
        b"0,1,2\n3,4,5\n".to_vec(),
        messy.into(),
        utf16(&format!("\u{feff}{messy}"), u16::to_le_bytes),
    ];
    unnamed.into_iter().map(|bytes| (bytes, None)).chain([(TWO_NPZ.to_vec(), Some("x"))]).collect()
}

/// Bytes to put in: noise, a format's punctuation, or an extreme length.
fn insertions() -> impl Strategy<Value = Vec<u8>> {
    let telling: [&[u8]; 6] =
        [b"", b"\xff\xff\xff\x7f", b"\0\0\0\0", b"99999999999", b"\xef\xbb\xbf", b"nan"];
    prop_oneof![
        prop::collection::vec(any::<u8>(), 1..4),
        prop::collection::vec(select(&b"\n\t\",;.-([09 "[..]), 1..4),
        select(telling.map(<[u8]>::to_vec).to_vec()),
    ]
}

/// A place, the bytes to put there, and how many to take out unless as many as that.
type Edit = (Index, Vec<u8>, Option<usize>);

fn edits() -> impl Strategy<Value = Vec<Edit>> {
    prop::collection::vec((any::<Index>(), insertions(), prop::option::of(0..4_usize)), 1..4)
}

fn damage(bytes: &mut Vec<u8>, edits: Vec<Edit>, cut: Option<Index>) {
    for (place, new, removed) in edits {
        let start = place.index(bytes.len() + 1);
        let end = bytes.len().min(start + removed.unwrap_or(new.len()));
        bytes.splice(start..end, new);
    }
    bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len() + 1)));
}

/// A PNG file and a JPEG file of this size, whose pixels rise with `slope`.
fn images(side: u32, slope: u32) -> Vec<Vec<u8>> {
    let picture = ::image::GrayImage::from_fn(side, side, |x, y| [(slope * (x + 3 * y)) as u8].into());
    let encode = |format| {
        let mut file = std::io::Cursor::new(Vec::new());
        picture.write_to(&mut file, format).unwrap();
        file.into_inner()
    };
    [::image::ImageFormat::Png, ::image::ImageFormat::Jpeg].map(encode).into()
}

#[test]
fn a_blank_image_is_read_and_one_that_claims_more_than_it_holds_is_not() {
    assert!(images(1024, 0).iter().all(|bytes| image::decode_bytes(bytes).is_ok()));
    let mut jpeg = images(9, 7).remove(1);
    let frame = jpeg.windows(2).position(|pair| pair == [0xff, 0xc0]).unwrap();
    jpeg[frame + 5..][..4].fill(0x20);
    let error = image::decode_bytes(&jpeg).unwrap_err().to_string();
    assert!(error.contains("claims 8224×8224 pixels"), "{error}");
}

#[test]
fn a_jpeg_that_is_cut_off_is_refused_and_one_with_stray_bytes_is_read() {
    let jpeg = images(64, 7).remove(1);
    let whole = image::decode_bytes(&jpeg).unwrap();
    assert_eq!(whole, ::image::load_from_memory(&jpeg).unwrap());
    let half = &jpeg[..jpeg.len() * 2 / 3];
    for cut in [half.to_vec(), [half, &[0xff, 0xd9]].concat()] {
        super::assert_refused(image::decode_bytes(&cut), "the image is cut off");
    }
    let frame = jpeg.windows(2).position(|pair| pair == [0xff, 0xc0]).unwrap();
    let end = jpeg.len() - 2;
    for (at, stray) in
        [(jpeg.len(), &b"a phone's video"[..]), (end, &[0; 9]), (frame, &[0; 2]), (frame, b"stray")]
    {
        let padded = [&jpeg[..at], stray, &jpeg[at..]].concat();
        assert_eq!(image::decode_bytes(&padded).unwrap(), whole, "{stray:?}");
    }
}

#[test]
fn the_samples_are_valid() {
    for (bytes, name) in samples() {
        assert!(parse(&bytes, name, "file").and_then(Data::into_array).is_ok(), "{bytes:?}");
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 20_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn damage_causes_no_panic_hang_or_huge_allocation(
        (mut bytes, name) in select(samples()),
        edits in edits(),
        cut in prop::option::weighted(0.1, any::<Index>()),
    ) {
        damage(&mut bytes, edits, cut);
let (result, requested) = allocated(|| parse(&bytes, name, "file").and_then(Data::into_array));
        prop_assert!(requested < 1 << 22);
        prop_assert!(result.iter().flat_map(Array::values).all(|value| value.is_finite()));
        NOTICES.take();
    }

    #[test]
    fn a_damaged_image_causes_no_panic_hang_or_huge_allocation(
        mut bytes in select(images(9, 7)),
        edits in edits(),
        cut in prop::option::weighted(0.1, any::<Index>()),
    ) {
        damage(&mut bytes, edits, cut);
        prop_assert!(allocated(|| image::decode_bytes(&bytes)).1 < 1 << 22);
    }
}
