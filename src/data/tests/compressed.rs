//! Small compressed files that stand for huge ones.

use super::*;

/// A gzip file of `head`, and then 5 GiB of `filling`.
fn bomb(head: &[u8], filling: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    encoder.write_all(&filling.repeat((1 << 20) / filling.len())).unwrap();
    [gzip(head), encoder.finish().unwrap().repeat(5 << 10)].concat()
}

fn npz(member: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut zip = rawzip::ZipArchiveWriter::new(&mut bytes);
    let deflated = zip.new_file("x.npy").compression_method(rawzip::CompressionMethod::DEFLATE);
    let (mut entry, config) = deflated.start().unwrap();
    let mut writer = config.wrap(flate2::write::DeflateEncoder::new(&mut entry, flate2::Compression::best()));
    writer.write_all(member).unwrap();
    let (encoder, descriptor) = writer.finish().unwrap();
    encoder.finish().unwrap();
    entry.finish(descriptor).unwrap();
    zip.finish().unwrap();
    bytes
}

#[track_caller]
fn assert_refused_within(file: &[u8], cause: &str, most: usize) {
    let (result, requested) = allocated(|| array(file));
    assert_refused(result, cause);
    assert!(requested < most, "{cause}: {requested} bytes");
}

#[test]
fn an_array_is_unpacked_no_further_than_its_header_says() {
    let claiming = |shape| npy("'<f4'", false, shape, &[]);
    let files = [
        (bomb(&claiming("(3,)"), &[0]), "more than its header says"),
        (bomb(&idx(8, &[300, 300], &[]), &[0]), "more than its header says"),
        (bomb(&claiming("(1342177280,)"), &[0]), "over the limit of 4294967296"),
        (gzip(&claiming("(1000000000,)")), "cut off"),
        (npz(&[claiming("(3,)"), vec![0; 1 << 22]].concat()), "more than its header says"),
        (npz(&[claiming("(1000000000,)"), vec![0; 1 << 22]].concat()), "cut off"),
        (npz(&vec![0; 1 << 22]), "header is damaged"),
    ];
    for (file, cause) in files {
        assert_refused_within(&file, cause, 1 << 20);
    }
}

#[test]
fn data_that_states_no_size_is_stopped_by_its_ratio() {
    for filling in [&b"\0"[..], b"1,2\n"] {
        assert_refused_within(&bomb(b"", filling), "over 200 times its size", 80 << 20);
    }
}

#[test]
fn a_sparse_array_may_pack_as_tightly_as_it_can() {
    let mut mask = vec![0; 1 << 20];
    mask[1_000_000] = 1;
    let file = npy("'|u1'", false, "(1024, 1024)", &mask);
    let mut packed = npz(&file);
    assert!(packed.len() * 500 < file.len());
    for packed in [&packed, &gzip(&file)] {
        assert_eq!(array(packed).unwrap(), array(&file).unwrap());
    }
    // The checksum in the zip file's directory.
    let directory = packed.windows(4).rposition(|word| word == b"PK\x01\x02").unwrap();
    packed[directory + 16] ^= 1;
    assert_refused(array(packed), "damaged");
}
