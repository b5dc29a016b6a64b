//! Small models that show whether a driver runs each kind of kernel right.

use nilgrad::fit::random_batch;
use nilgrad::{AdapterClass, Array, Builder, Device, HashGrid, Loss, Model, Options, Solver, Value};
use serde::Serialize;

struct Probe {
    kind: &'static str,
    /// The shape of one row of the input.
    row: &'static [usize],
    layers: fn(&mut Builder, Value) -> Value,
}

/// Not a multiple of any tile, so the edges run too.
const ROWS: usize = 75;

const CHAIN: &str = "chain";

/// Each needs the first two as well, for its loss and its sums over the rows.
const PROBES: [Probe; 6] = [
    Probe {
        kind: "map",
        row: &[37],
        layers: |b, x| {
            let x = scaled(b, x);
            let parts = ["Tanh", "Erf", "Sin", "Softplus", "Elu"].map(|function| b.op(function, &[x], &[]));
            b.concat(&parts, 1)
        },
    },
    Probe {
        kind: "fold",
        row: &[3, 300],
        layers: |b, x| {
            let x = b.layer_norm("norm", x);
            b.softmax(x, 2)
        },
    },
    Probe { kind: "product", row: &[261], layers: |b, x| dense(b, x, &[200, 131]) },
    Probe {
        kind: "convolution",
        row: &[3, 8, 8],
        layers: |b, x| {
            let x = convolved(b, x, 6);
            let x = b.op("MaxPool", &[x], &[("kernel_shape", [2, 2].into()), ("strides", [2, 2].into())]);
            let x = convolved(b, x, 8);
            let x = b.reshape(x, &[0, -1]);
            dense(b, x, &[10])
        },
    },
    Probe { kind: CHAIN, row: &[16], layers: |b, x| dense(b, x, &[32, 32, 32, 4]) },
    Probe {
        kind: "scatter",
        row: &[2],
        layers: |b, x| {
            let point = b.sigmoid(x);
            let mut grid = HashGrid::new(64);
            grid.levels = 4;
            grid.table_size = 256;
            b.hash_grid("grid", point, &grid)
        },
    },
];

fn scaled(b: &mut Builder, x: Value) -> Value {
    let scale = b.parameter("scale", Array::from_fn([b.shape(x)[1]], |i| (i as f32).cos()));
    b.mul(x, scale)
}

fn convolved(b: &mut Builder, x: Value, channels: usize) -> Value {
    let values = Array::from_fn([channels, b.shape(x)[1], 3, 3], |i| (i as f32).powi(2).sin() / 4.0);
    let filters = b.parameter(&format!("filters{channels}"), values);
    let x = b.op("Conv", &[x, filters], &[("pads", [1, 1, 1, 1].into())]);
    b.tanh(x)
}

fn dense(b: &mut Builder, x: Value, widths: &[usize]) -> Value {
    widths.iter().enumerate().fold(x, |h, (number, &width)| {
        let h = b.linear(&format!("fc{number}"), h, width);
        b.tanh(h)
    })
}

/// How one kind of kernel has fared on a device.
#[derive(Serialize)]
pub struct KindCheck {
    pub kind: &'static str,
    /// What is wrong, if anything is.
    pub fault: Option<String>,
}

impl Probe {
    fn model(&self) -> nilgrad::Result<Model> {
        let mut b = Builder::new(0);
        let x = b.input("x", self.row);
        let output = (self.layers)(&mut b, x);
        b.finish(output)
    }

    fn options(&self, class: Option<AdapterClass>) -> Options {
        let mut options = Options::new(Loss::Mse, ROWS);
        // A software adapter's own plans have no chains.
        let borrows = self.kind == CHAIN && class == Some(AdapterClass::Software);
        options.kernels_for = if borrows { Some(AdapterClass::Discrete) } else { class };
        options
    }

    fn fault(&self, device: &Device) -> nilgrad::Result<Option<String>> {
        let model = self.model()?;
        let (input, target) = random_batch(&model, ROWS, 0)?;
        let check =
            Solver::new(device, &model, &self.options(device.info().class))?.check_named(&input, &target)?;
        Ok((!check.passed)
            .then(|| format!("{} has a relative error of {:.1e}", check.worst_tensor, check.relative_error)))
    }

    fn run(&self, device: &Device) -> KindCheck {
        KindCheck {
            kind: self.kind,
            fault: self.fault(device).unwrap_or_else(|error| Some(error.to_string())),
        }
    }
}

/// Compares each probe's gradients with the CPU's in f64. A kernel that does not compile is a fault too.
pub fn check(device: &Device) -> Vec<KindCheck> {
    PROBES.iter().map(|probe| probe.run(device)).collect()
}

#[cfg(test)]
mod tests {
    use nilgrad::Inspection;

    use super::*;

    #[test]
    fn each_probe_has_its_kind_of_kernel_on_each_class_of_adapter() {
        for class in [AdapterClass::Discrete, AdapterClass::Integrated, AdapterClass::Software] {
            for probe in &PROBES {
                let kernels =
                    Inspection::new(&probe.model().unwrap(), &probe.options(Some(class))).unwrap().kernels;
                let mark = match probe.kind {
                    "map" => "fn sine(",
                    "fold" => "_spread(",
                    "product" | "convolution" => "_BLOCKS_M",
                    CHAIN => "fn run_stage(",
                    _ => "atomicAdd(",
                };
                assert!(kernels.values().any(|source| source.contains(mark)), "{} on {class}", probe.kind);
            }
        }
    }

    #[test]
    fn a_result_that_differs_from_the_reference_is_a_fault() {
        // In f32 the offset swallows the input.
        let layers = |b: &mut Builder, x| {
            let x = scaled(b, x);
            let offset = b.constant(Array::from_fn([1], |_| 1e9));
            let sum = b.add(x, offset);
            b.sub(sum, offset)
        };
        let fault = Probe { kind: "map", row: &[8], layers }.run(&Device::cpu()).fault;
        assert!(fault.as_ref().is_some_and(|fault| fault.contains("relative error")), "{fault:?}");
    }
}
