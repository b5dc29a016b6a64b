//! Damaged models, weights and checkpoints are refused or work, with no panic and little memory.

use prost::Message;

use super::{Sketch, counting};
use crate::model::onnx::proto::{ModelProto, TensorProto};
use crate::tests::allocations::allocated;
use crate::{
    Array, Builder, Device, HashGrid, Inspection, Loss, Model, Optimizer, Options, Solver, Trainer, Training,
};

/// The most bytes that reading one of these small files may ask for in all.
const MOST_BYTES: usize = 64 << 20;

fn samples() -> [ModelProto; 3] {
    let dense = Sketch::new(&[0, 3, 4]).weight("w", &[4, 4]).weight("v", &[4]).nodes(
        "s = Shape x end=1; to = Concat s [1,4] axis=0; e = Expand v to; c = Concat e x axis=1; \
         n = LayerNormalization c v v; m = MatMul n w; t = Transpose m perm=0,2,1; l = Trilu t #1; \
         a b = Split l [1,3] axis=2; r = Slice b [-1] [-9] [1] [-2]; i = Tile r [1,2,1]; \
         g = Gather i [2,0] axis=2; o = BatchNormalization g v v v v; f = Reshape o [0,-1]; y = ReduceMean f [1]",
    );
    let images = Sketch::new(&[0, 2, 5, 6]).weight("w", &[2, 1, 2, 3]).weight("v", &[2]).nodes(
        "p = Pad x [0,0,1,2,0,0,2,1] mode=reflect; c = Conv p w v group=2 strides=2,1 pads=1,0,1,1 dilations=1,2; \
         m = MaxPool c kernel_shape=2,2 strides=1,2 pads=0,1,1,0 dilations=1,1 ceil_mode=1; \
         r = Resize m _ _ [7,3] axes=2,3 mode=linear; t = ConvTranspose r w group=2 strides=1,2 output_padding=0,1; \
         a = AveragePool t kernel_shape=3,2 pads=1,0,1,1 count_include_pad=0; e = Pad a [1,-1] _ [3] mode=edge; \
         g = GroupNormalization e v v num_groups=2; y = GlobalAveragePool g",
    );
    let mut b = Builder::new(0);
    let x = b.input("x", &[2]);
    let y = b.hash_grid("grid", x, &HashGrid { levels: 2, table_size: 16, ..HashGrid::new(2) });
    let grid = ModelProto::decode(&b.finish(y).unwrap().to_onnx().unwrap()[..]).unwrap();
    // Only other runtimes read the definitions.
    [dense.0, images.0, ModelProto { functions: Vec::new(), ..grid }]
}

/// Seeded variants of a file, each with a few bytes changed or put in.
fn mutants(file: &[u8], count: u64) -> impl Iterator<Item = Vec<u8>> {
    (0..count).map(move |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = file.to_vec();
        for _ in 0..random.usize(1..3) {
            let at = random.usize(..bytes.len());
            match random.u8(..13) {
                bit @ ..8 => bytes[at] ^= 1 << bit,
                12 => drop(bytes.splice(at..at, *b"99999999999")),
                other => bytes[at] = [0, 1, b'9', 0xff][usize::from(other - 8)],
            }
        }
        bytes
    })
}

/// Whether the file loads. If it does, it can be saved and loaded again.
#[track_caller]
fn load(bytes: &[u8]) -> Option<Model> {
    let (model, requested) = allocated(|| Model::from_onnx(bytes));
    assert!(requested < MOST_BYTES, "{requested} bytes for {:?}", ModelProto::decode(bytes));
    model.ok().inspect(|model| drop(Model::from_onnx(&model.to_onnx().unwrap()).unwrap()))
}

#[test]
fn a_model_cut_off_anywhere_is_refused() {
    for bytes in &samples().map(|sample| sample.encode_to_vec())[..2] {
        assert!(load(bytes).is_some());
        assert!((0..bytes.len()).all(|len| load(&bytes[..len]).is_none()));
    }
}

#[test]
fn a_model_with_damaged_bytes_is_refused_or_can_be_saved() {
    for sample in samples() {
        let loaded = mutants(&sample.encode_to_vec(), 2000).filter_map(|bytes| load(&bytes)).count();
        assert!((1..1000).contains(&loaded), "{loaded}");
    }
}

/// Every number in an attribute, and every length of the input.
fn numbers(model: &mut ModelProto) -> Vec<&mut i64> {
    let graph = model.graph.as_mut().unwrap();
    let input = graph.input[0].r#type.as_mut().and_then(|r#type| r#type.tensor_type.as_mut()?.shape.as_mut());
    let lengths = input.unwrap().dim.iter_mut().filter_map(|dim| dim.dim_value.as_mut());
    let attributes = graph.node.iter_mut().flat_map(|node| &mut node.attribute);
    attributes
        .flat_map(|attribute| attribute.ints.iter_mut().chain(&mut attribute.i))
        .chain(lengths)
        .collect()
}

/// Changed bytes seldom give a well-formed file with an odd size, so here each size takes each odd value.
#[test]
fn a_model_with_any_odd_size_is_refused_or_gives_a_gradient() {
    const ODD: [i64; 11] = [i64::MIN, -2, -1, 0, 1, 2, 7, 1 << 12, 1 << 27, 1 << 32, i64::MAX];
    let mut solved = 0;
    for mut sample in samples() {
        for (place, value) in
            (0..numbers(&mut sample).len()).flat_map(|place| ODD.map(|value| (place, value)))
        {
            let mut changed = sample.clone();
            if std::mem::replace(numbers(&mut changed)[place], value) == value {
                continue;
            }
            let Some(model) = load(&changed.encode_to_vec()) else { continue };
            let options = Options { input_gradient: true, ..Options::new(Loss::OutputGradient, 2) };
            if Inspection::new(&model, &options).is_ok_and(|plan| plan.statistics.device_bytes < 1 << 16) {
                let mut solver = Solver::new(&Device::cpu(), &model, &options).unwrap();
                let system = &solver.variants.current().code.system;
                let ports = &system.ports;
                let rows = system.graph.rows_for(2);
                let [x, y] = [&ports.inputs[0], &ports.targets[0]].map(|port| counting(&port.shape(rows)));
                solver.gradients(&x, &y).unwrap();
                solved += 1;
            }
        }
    }
    assert!(solved > 100, "{solved}");
}

#[test]
fn damaged_weights_and_checkpoints_are_refused_and_change_nothing_or_are_finite() {
    let statistic = TensorProto::from_array("s", &counting(&[2]));
    let sketch = Sketch::new(&[0, 2]).weight("w", &[2]).tensor(statistic);
    let model = sketch.nodes("y = BatchNormalization x w w s s").load().unwrap();
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let header = r#"{"s":{"dtype":"F16","shape":[2],"data_offsets":[0,4]},"w":{"dtype":"F32","shape":[2],"data_offsets":[4,12]}}"#;
    let weights = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0x7b; 4], &[0x7f; 8]].concat();
    let mut accepted = 0;
    for bytes in mutants(&weights, 1000) {
        std::fs::write(&path, bytes).unwrap();
        let mut changed = model.clone();
        let (outcome, requested) = allocated(|| changed.load_weights(&path));
        assert!(
            requested < 1 << 20
                && (outcome.is_ok() || changed.to_onnx().unwrap() == model.to_onnx().unwrap())
        );
        assert!(changed.parameter("w").unwrap().values().iter().all(|value| value.is_finite()));
        accepted += usize::from(outcome.is_ok());
    }
    assert!((1..500).contains(&accepted), "{accepted}");

    let options = Options::new(Loss::Mse, 2);
    let training = Training::new(Optimizer::Adam, 0.1);
    let mut trainer = Trainer::new(&Device::cpu(), &model, &options, &training).unwrap();
    trainer.step(&counting(&[2, 2]), &Array::from_fn([2, 2], |_| 0.0)).unwrap();
    trainer.save_checkpoint(&path, "notes").unwrap();
    let trained = trainer.model().unwrap();
    for bytes in mutants(&std::fs::read(&path).unwrap(), 1000) {
        std::fs::write(&path, bytes).unwrap();
        let (outcome, requested) = allocated(|| trainer.load_checkpoint(&path));
        assert!(requested < 1 << 20 && outcome.ok().is_none_or(|notes| notes == "notes"));
        assert_eq!(trainer.model().unwrap().parameter("w"), trained.parameter("w"));
    }
}
