//! Frozen weights in their own encodings.

use serde_json::Value;

use super::case::{Case, SINGLE};
use super::net::{Net, uniform};
use super::{CLASSES, devices, gpu};
use crate::graph::Op;
use crate::{Array, Builder, Device, Encoding, Loss, Options, Predictor, Solver};

fn sample(encoding: Encoding) -> Value {
    let all: Value = serde_json::from_str(include_str!("../../tests/fixtures/blocks.json")).unwrap();
    all[encoding.to_string()].clone()
}

fn blocks_of(sample: &Value) -> Vec<u8> {
    let digits = sample["bytes"].as_str().unwrap();
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}

/// Random values. Those of a block format are the sample's blocks, drawn at random.
pub fn encoded(random: &mut fastrand::Rng, shape: &[usize], encoding: Encoding) -> Array {
    let plain = uniform(random, shape, 0.3);
    let values = plain.values().iter();
    let bytes: Vec<u8> = match (encoding, encoding.blocks()) {
        (_, Some(layout)) => {
            let all = blocks_of(&sample(encoding));
            let blocks = Vec::from_iter(all.chunks(layout.bytes));
            values.step_by(layout.len).flat_map(|_| blocks[random.usize(..blocks.len())]).copied().collect()
        }
        (Encoding::F16, _) => values.flat_map(|&value| half::f16::from_f32(value).to_le_bytes()).collect(),
        (Encoding::Bf16, _) => values.flat_map(|&value| half::bf16::from_f32(value).to_le_bytes()).collect(),
        _ => return plain,
    };
    Array::encoded(shape, encoding, bytes).unwrap()
}

fn checksum(bytes: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum()
}

#[test]
fn blocks_decode_and_encode_to_the_bits_of_the_gguf_package() {
    for encoding in Encoding::ALL.into_iter().filter(|encoding| encoding.blocks().is_some()) {
        let sample = sample(encoding);
        let array = Array::encoded(&[512], encoding, blocks_of(&sample)).unwrap();
        assert_eq!(checksum(bytemuck::cast_slice(array.values())), sample["decoded"], "{encoding}");
        for written in Encoding::WRITTEN {
            let plain = Array::new([512], array.values()).unwrap();
            let quantised = plain.in_encoding(written, "w").unwrap();
            assert_eq!(checksum(quantised.stored()), sample[written.to_string()], "{encoding} to {written}");
        }
    }
}

#[test]
fn each_device_looks_up_those_same_values() {
    let mut random = fastrand::Rng::with_seed(0);
    for encoding in Encoding::ALL {
        let table = encoded(&mut random, &[3, 256], encoding);
        let mut b = Builder::new(0);
        let x = b.input("x", &[2]);
        let rows = b.op("Cast", &[x], &[("to", 7.into())]);
        let weight = b.parameter("table", table.clone());
        let y = b.op("Gather", &[weight, rows], &[]);
        let model = b.finish(y).unwrap();
        assert_eq!(model.parameter("table").unwrap().encoding(), encoding);
        for device in devices() {
            let rows = Array::new([1, 2], [2.0, 0.0]).unwrap();
            let got = Predictor::new(&device, &model, 1).unwrap().predict(&rows).unwrap();
            let want = table.select_rows(&[2, 0]).unwrap();
            assert_eq!(got.values(), want.values(), "{encoding} on {}", device.info());
        }
    }
}

/// A trained layer under two frozen ones, of which one is transposed. The second has f32 weights of the same values.
fn twins(encoding: Encoding, width: usize, rows: usize) -> [Case; 2] {
    [encoding, Encoding::F32].map(|held| {
        let (mut net, x) = Net::new(0, &[1, 5]);
        let x = net.linear("trained", x, width);
        let [down, up] = ["down", "up"].map(|name| {
            let values = encoded(&mut net.random, &[37, width], encoding);
            net.parameter(name, values.in_encoding(held, name).unwrap())
        });
        let down = net.op(Op::Transpose(vec![1, 0]), &[down]);
        let x = net.op(Op::MatMul, &[x, down]);
        let y = net.op(Op::MatMul, &[x, up]);
        let case = net.case(&format!("{encoding} at {rows} rows"), y, Loss::Mse, rows);
        case.with(|options| options.parameters = vec!["trained.*".to_owned()])
    })
}

#[test]
fn products_decode_them_forwards_and_backwards() {
    for (number, encoding) in Encoding::ALL.into_iter().enumerate().skip(1) {
        let width = if encoding.blocks().is_some() { 256 } else { 75 };
        for (turn, rows) in [1, 70].into_iter().enumerate() {
            let [case, plain] = twins(encoding, width, rows);
            let exact = plain.exact();
            let case = case.with(|options| options.kernels_for = Some(CLASSES[(number + turn) % 3]));
            for device in [&Device::cpu(), gpu()] {
                case.on(device).assert_close(&exact, SINGLE, &format!("{} on {}", case.name, device.info()));
            }
        }
    }
}

#[test]
fn quantised_weights_take_less_room_and_are_checked_as_they_decode() {
    let mut b = Builder::new(0);
    let x = b.input("x", &[64]);
    let x = b.linear("trained", x, 512);
    let y = b.linear("frozen", x, 512);
    let model = b.finish(y).unwrap();
    let mut random = fastrand::Rng::with_seed(0);
    let [x, y] = [[2, 64], [2, 512]].map(|shape| uniform(&mut random, &shape, 1.0));
    for device in devices() {
        let [plain, quantised] = [None, Some(Encoding::Q4_0)].map(|quantize| {
            let parameters = vec!["trained.*".to_owned()];
            let options = Options { parameters, quantize, ..Options::new(Loss::Mse, 2) };
            let mut solver = Solver::new(&device, &model, &options).unwrap();
            assert!(solver.check(&x, &y).unwrap().passed);
            (solver.gradients(&x, &y).unwrap().loss(), solver.statistics().device_bytes)
        });
        assert!(plain.0 != quantised.0 && (plain.0 / quantised.0 - 1.0).abs() < 0.02);
        assert!(plain.1 - quantised.1 > 3 * 512 * 512, "{plain:?} {quantised:?}");
    }
}

#[test]
fn a_model_with_blocks_is_saved_with_their_values() {
    let weight = encoded(&mut fastrand::Rng::with_seed(0), &[2, 32], Encoding::Q5_1);
    let mut b = Builder::new(0);
    let x = b.input("x", &[2]);
    let w = b.parameter("w", weight.clone());
    let y = b.matmul(x, w);
    let again = crate::Model::from_onnx(&b.finish(y).unwrap().to_onnx().unwrap()).unwrap();
    assert_eq!(again.parameter("w").map(|w| (w.encoding(), w)), Some((Encoding::F32, &weight)));
}

#[test]
fn bytes_that_do_not_fill_their_shape_are_refused() {
    for (shape, bytes) in [([2, 32], 35), ([4, 16], 36), ([usize::MAX, 32], 18)] {
        let error = Array::encoded(&shape, Encoding::Q4_0, vec![0; bytes]).unwrap_err();
        assert!(error.to_string().contains("do not fill the shape"), "{error}");
    }
}
