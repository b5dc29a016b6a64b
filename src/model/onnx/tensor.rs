//! Reads and writes the elements of a `TensorProto`.

use half::{bf16, f16};
use prost::bytes::Bytes;

use super::proto::TensorProto;
use crate::base::limits::{MAX_ELEMENTS, MAX_RANK, MAX_WHOLE};
use crate::base::{Array, Encoding, Error, Result, mapped, room};
use crate::graph::Bounds;

/// The element types that nilgrad reads, with ONNX's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Type {
    F32 = 1,
    U8 = 2,
    I8 = 3,
    U16 = 4,
    I16 = 5,
    I32 = 6,
    I64 = 7,
    Bool = 9,
    F16 = 10,
    F64 = 11,
    U32 = 12,
    U64 = 13,
    Bf16 = 16,
}

impl Type {
    pub fn numbered(number: i64) -> Option<Self> {
        use Type::*;
        [F32, U8, I8, U16, I16, I32, I64, Bool, F16, F64, U32, U64, Bf16]
            .into_iter()
            .find(|&known| known as i64 == number)
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    /// The encoding that has the same bytes.
    pub fn encoding(self) -> Option<Encoding> {
        match self {
            Self::F32 => Some(Encoding::F32),
            Self::F16 => Some(Encoding::F16),
            Self::Bf16 => Some(Encoding::Bf16),
            _ => None,
        }
    }

    pub fn is_integer(self) -> bool {
        !self.is_float() && self != Self::Bool
    }

    /// For integers and truth values: those that the type and `f32` both hold.
    pub fn bounds(self) -> Option<Bounds> {
        let most = MAX_WHOLE as f64;
        let span = 256_f64.powi(self.bytes() as i32);
        let [least, greatest] = match self {
            Self::F16 | Self::Bf16 | Self::F32 | Self::F64 => return None,
            Self::Bool => [0.0, 1.0],
            Self::U8 | Self::U16 | Self::U32 | Self::U64 => [0.0, span - 1.0],
            Self::I8 | Self::I16 | Self::I32 | Self::I64 => [-span / 2.0, span / 2.0 - 1.0],
        };
        Some(Bounds { least: least.max(-most), most: greatest.min(most), of_axis: false })
    }

    /// What a tensor of this type holds for `value`.
    pub fn round(self, value: f64) -> f64 {
        match self {
            Self::I64 => value.trunc(),
            _ => self.decode(self.encode(value) & u64::MAX >> (64 - 8 * self.bytes())),
        }
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::Bool => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }

    /// The element that the low bits of `bits` hold.
    fn decode(self, bits: u64) -> f64 {
        match self {
            Self::F16 => f16::from_bits(bits as u16).into(),
            Self::Bf16 => bf16::from_bits(bits as u16).into(),
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F64 => f64::from_bits(bits),
            Self::I8 => (bits as i8).into(),
            Self::I16 => (bits as i16).into(),
            Self::I32 => (bits as i32).into(),
            Self::I64 => bits as i64 as f64,
            Self::U8 | Self::U16 | Self::U32 | Self::U64 => bits as f64,
            Self::Bool => (bits != 0).into(),
        }
    }

    fn encode(self, value: f64) -> u64 {
        match self {
            Self::F16 => f16::from_f64(value).to_bits().into(),
            Self::Bf16 => bf16::from_f64(value).to_bits().into(),
            Self::F32 => (value as f32).to_bits().into(),
            Self::F64 => value.to_bits(),
            Self::Bool => (value != 0.0).into(),
            _ => value as i64 as u64,
        }
    }
}

/// The `data_type` of `f32` values in an encoding. The negative ones are nilgrad's, and are never saved.
fn packed_type(encoding: Encoding) -> i32 {
    if encoding == Encoding::F32 { Type::F32 as i32 } else { -(encoding as i32) }
}

/// The number of elements in a shape that is within the limits. The other axes of an empty tensor
/// are held to them too, so that no product of lengths can overflow.
pub(crate) fn checked_count(shape: &[usize]) -> Result<usize, String> {
    if shape.len() > MAX_RANK {
        return Err(format!("it has {} axes; the limit is {MAX_RANK}", shape.len()));
    }
    if shape.iter().fold(1_usize, |count, &len| count.saturating_mul(len.max(1))) > MAX_ELEMENTS {
        return Err(format!("its shape {shape:?} has more than the limit of {MAX_ELEMENTS} elements"));
    }
    Ok(shape.iter().product())
}

impl TensorProto {
    /// A tensor of `f32` with the array's own bytes, whatever their encoding.
    pub fn from_array(name: &str, array: &Array) -> Self {
        Self {
            name: name.to_owned(),
            dims: array.shape().iter().map(|&len| len as i64).collect(),
            data_type: packed_type(array.encoding()),
            raw_data: Some(array.stored_bytes()),
            ..Self::default()
        }
    }

    /// The encoding of a tensor of `f32` that has other bytes than those.
    pub fn packing(&self) -> Option<Encoding> {
        Encoding::ALL.into_iter().skip(1).find(|&encoding| packed_type(encoding) == self.data_type)
    }

    /// Makes such a tensor one that ONNX knows.
    pub fn unpack(&mut self) -> Result<()> {
        if self.packing().is_some() {
            self.raw_data = Some(self.to_array()?.bytes());
            self.data_type = Type::F32 as i32;
        }
        Ok(())
    }

    fn damaged(&self, why: String) -> Error {
        Error::Format(format!("tensor \"{}\": {why}", self.name))
    }

    pub fn is_float(&self) -> bool {
        self.element_type().is_ok_and(Type::is_float)
    }

    pub fn element_type(&self) -> Result<Type> {
        Type::numbered(self.data_type.into())
            .or(self.packing().map(|_| Type::F32))
            .ok_or_else(|| self.damaged(format!("ONNX's element type {} is not supported", self.data_type)))
    }

    pub fn shape(&self) -> Result<Vec<usize>> {
        let shape: Result<Vec<_>, _> = self.dims.iter().map(|&len| usize::try_from(len)).collect();
        let shape = shape.map_err(|_| self.damaged("its shape has a negative length".to_owned()))?;
        checked_count(&shape).map_err(|why| self.damaged(why))?;
        Ok(shape)
    }

    /// The elements, each passed through `convert`. Only what the file really holds is allocated.
    pub fn elements<T>(&self, convert: impl Fn(f64) -> T) -> Result<Vec<T>> {
        if self.packing().is_some() {
            return Ok(self.to_array()?.values().iter().map(|&value| convert(value.into())).collect());
        }
        let shape = self.shape()?;
        let kind = self.element_type()?;
        let count: usize = shape.iter().product();
        let read = |bits: u64| convert(kind.decode(bits));
        let elements: Vec<T> = match (&self.raw_data, kind) {
            (Some(raw), _) if raw.len() as u64 != count as u64 * kind.bytes() as u64 => {
                return Err(self.damaged(format!("{} bytes do not fill its shape {shape:?}", raw.len())));
            }
            (Some(raw), Type::F32) => {
                raw.as_chunks().0.iter().map(|&bytes| convert(f32::from_le_bytes(bytes).into())).collect()
            }
            (Some(raw), _) => raw
                .chunks_exact(kind.bytes())
                .map(|bytes| read(bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte))))
                .collect(),
            (None, Type::F32) => self.float_data.iter().map(|&value| convert(value.into())).collect(),
            (None, Type::F64) => self.double_data.iter().map(|&value| convert(value)).collect(),
            (None, Type::I64) => self.int64_data.iter().map(|&value| read(value as u64)).collect(),
            (None, Type::U32 | Type::U64) => self.uint64_data.iter().map(|&value| read(value)).collect(),
            (None, _) => self.int32_data.iter().map(|&value| read(value as u64)).collect(),
        };
        if elements.len() != count {
            return Err(self.damaged(format!("{} values do not fill its shape {shape:?}", elements.len())));
        }
        Ok(elements)
    }

    /// The encoding of its bytes, if an [`Array`] can have those.
    pub fn encoding(&self) -> Option<Encoding> {
        self.packing().or_else(|| self.element_type().ok().filter(|_| self.raw_data.is_some())?.encoding())
    }

    /// A view of its own bytes, where those can serve. Vectors and scalars are small, and always become `f32`.
    pub fn to_array(&self) -> Result<Array> {
        let shape = self.shape()?;
        let Some(encoding) = self.encoding().filter(|_| self.packing().is_some() || !shape.contains(&0))
        else {
            return Array::new(shape, self.elements(|value| value as f32)?);
        };
        let stored = Array::of_stored(&shape, encoding, self.raw_data.clone().unwrap_or_default());
        let array = stored.map_err(|why| self.damaged(why))?;
        array.in_encoding(if shape.len() > 1 { encoding } else { Encoding::F32 }, &self.name)
    }

    /// Gives it these bytes: where they lie if that is a mapped file, or else in memory of their own that starts on a
    /// cache line. They then keep no other file alive.
    pub fn take_bytes(&mut self, bytes: Bytes) -> Result<()> {
        let is_aligned = self.data_type != Type::F32 as i32 || bytes.as_ptr().cast::<f32>().is_aligned();
        if is_aligned && mapped::is_mapped(&bytes) {
            self.raw_data = Some(bytes);
        } else {
            self.raw_data = Some(room::aligned(&bytes)?);
            mapped::let_go(&bytes);
        }
        Ok(())
    }

    /// Like [`store`](Self::store), and with no copy where the array has its type.
    pub fn store_array(&mut self, values: &Array) -> Result<()> {
        if self.element_type()?.encoding() != Some(values.encoding()) {
            return self.store(values.values().iter().map(|&value| value.into()));
        }
        self.store(std::iter::empty())?;
        self.raw_data = Some(values.stored_bytes());
        Ok(())
    }

    /// Replaces the elements, and keeps the element type.
    pub fn store(&mut self, values: impl ExactSizeIterator<Item = f64>) -> Result<()> {
        let kind = self.element_type()?;
        let mut raw = Vec::with_capacity(values.len() * kind.bytes());
        for value in values {
            let bits = kind.encode(value);
            if value.is_finite() && !kind.decode(bits).is_finite() {
                let name = &self.name;
                return Err(Error::Data(format!("\"{name}\" holds {value}, too much for its type {kind:?}")));
            }
            raw.extend_from_slice(&bits.to_le_bytes()[..kind.bytes()]);
        }
        *self = Self {
            dims: std::mem::take(&mut self.dims),
            data_type: kind as i32,
            name: std::mem::take(&mut self.name),
            raw_data: Some(raw.into()),
            doc_string: std::mem::take(&mut self.doc_string),
            metadata_props: std::mem::take(&mut self.metadata_props),
            ..Self::default()
        };
        Ok(())
    }
}
