//! The functions through which a kernel reads and writes a tensor: `get_N`, `get4_N`, `put_N` and `put4_N`.

use super::body::Needs;
use super::decode;
use super::template::Values;
use crate::backend::plan::kernel::{Atomic, Operand};
use crate::base::Encoding;

/// A storage binding as a module declares it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::backend::plan) struct Buffer {
    pub storage: Storage,
    pub writable: bool,
}

/// The type of an array's elements.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::backend::plan) enum Storage {
    Scalars,
    /// Can be written only four elements at a time.
    Vectors,
    /// The same two in f16.
    Halves,
    HalfVectors,
    /// Words that hold values in an encoding other than `f32`.
    Words(Encoding),
    /// A scatter's results. To put is to join.
    Atomic(Atomic),
}

impl Storage {
    pub fn of(operand: &Operand, vectors: bool) -> Self {
        match (operand.atomic, operand.half, vectors) {
            (Some(atomic), ..) => Self::Atomic(atomic),
            _ if operand.encoding != Encoding::F32 => Self::Words(operand.encoding),
            (_, false, false) => Self::Scalars,
            (_, false, true) => Self::Vectors,
            (_, true, false) => Self::Halves,
            (_, true, true) => Self::HalfVectors,
        }
    }

    /// The same elements, one by one.
    pub fn narrowed(self) -> Self {
        match self {
            Self::Vectors => Self::Scalars,
            Self::HalfVectors => Self::Halves,
            other => other,
        }
    }

    pub fn is_half(self) -> bool {
        matches!(self, Self::Halves | Self::HalfVectors)
    }

    /// The number of the element at this offset in words.
    pub fn element_at(self, offset: usize) -> usize {
        offset << usize::from(self.is_half())
    }

    pub(super) fn element(self) -> &'static str {
        match self {
            Self::Scalars => "f32",
            Self::Vectors => "vec4f",
            Self::Halves => "f16",
            Self::HalfVectors => "vec4h",
            Self::Words(_) => "u32",
            Self::Atomic(_) => "atomic<u32>",
        }
    }
}

impl Buffer {
    pub(super) fn declaration(self, number: usize) -> String {
        let (access, element) = match (self.writable, self.storage) {
            (true, storage) => ("read_write", storage.element()),
            // WGSL has no atomics that are only read.
            (false, Storage::Atomic(_)) => ("read", "u32"),
            (false, storage) => ("read", storage.element()),
        };
        format!("@group(0) @binding({}) var<storage, {access}> buffer{number}: array<{element}>;", number + 2)
    }

    /// The accessors that are needed for tensor `t`, which starts at element `base` of `array`.
    pub(super) fn accessors(
        self,
        t: usize,
        array: &str,
        base: &str,
        puts: bool,
        needs: &Needs,
    ) -> Vec<String> {
        let (one, four) = match self.storage {
            Storage::Atomic(atomic) => {
                let mut values = Values::default();
                values.text("T", t).text("ARRAY", array).text("BASE", base).text("JOINS", puts);
                values
                    .text("SUMS", atomic == Atomic::Sums)
                    .text("LOAD", if self.writable { "atomicLoad" } else { "*" });
                return vec![values.expand(include_str!("../../../../shaders/scatter.wgsl"))];
            }
            Storage::Words(encoding) => return vec![decode::accessors(encoding, t, Some(array), base)],
            Storage::Scalars | Storage::Halves => (format!("{array}[{base} + i]"), None),
            Storage::Vectors | Storage::HalfVectors => {
                (format!("{array}[({base} + i) >> 2u][i & 3u]"), Some(format!("{array}[({base} + i) >> 2u]")))
            }
        };
        // The mask changes nothing, but shows a compiler that it may join the four into one access.
        let lanes = [0, 1, 2, 3].map(|lane| format!("{array}[(({base} + i) & ~3u) + {lane}u]"));
        let convert = |to: &str, value: &str| {
            if self.storage.is_half() { format!("{to}({value})") } else { value.to_owned() }
        };
        let (get4, put4) = match four {
            Some(place) => (convert("vec4f", &place), format!("{place} = {};", convert("vec4h", "value"))),
            None => (
                format!("vec4f({})", lanes.each_ref().map(|lane| convert("f32", lane)).join(", ")),
                [0, 1, 2, 3]
                    .map(|lane| format!("{} = {};", lanes[lane], convert("f16", &format!("value[{lane}]"))))
                    .join(" "),
            ),
        };
        let get = convert("f32", &one);
        let put = format!("{one} = {};", convert("f16", "value"));
        let mut functions = Vec::new();
        if needs.scalars.contains(&t) {
            functions.push(format!("fn get_{t}(i: u32) -> f32 {{ return {get}; }}"));
            functions.extend(puts.then(|| format!("fn put_{t}(i: u32, value: f32) {{ {put} }}")));
        }
        if needs.vectors.contains(&t) {
            functions.push(format!("fn get4_{t}(i: u32) -> vec4f {{ return {get4}; }}"));
            functions.extend(puts.then(|| format!("fn put4_{t}(i: u32, value: vec4f) {{ {put4} }}")));
        }
        functions
    }
}

/// The accessors of tensor `t`, which starts at word `base` of the mirror.
pub(super) fn mirrored(encoding: Encoding, t: usize, base: &str) -> Vec<String> {
    if encoding != Encoding::F32 {
        return vec![decode::accessors(encoding, t, None, base)];
    }
    vec![
        format!("fn get4_{t}(i: u32) -> vec4f {{ return bitcast<vec4f>(mirrored_words({base} + i)); }}"),
        format!("fn get_{t}(i: u32) -> f32 {{ return get4_{t}(i)[({base} + i) & 3u]; }}"),
    ]
}
