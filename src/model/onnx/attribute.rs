//! An attribute's value, for those who write nodes.

use super::proto::AttributeProto;

/// The value of an ONNX attribute, for [`Builder::op`](crate::Builder::op). Numbers, lists of them and text convert to it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Attribute {
    /// One float.
    Float(f32),
    /// One integer.
    Int(i64),
    /// A list of integers.
    Ints(Vec<i64>),
    /// A list of floats.
    Floats(Vec<f32>),
    /// A string.
    Text(String),
}

macro_rules! attribute_from {
    ($($source:ty => |$value:ident| $attribute:expr),*) => {$(
        impl From<$source> for Attribute {
            fn from($value: $source) -> Self {
                $attribute
            }
        }
    )*};
}
attribute_from!(
    f32 => |value| Self::Float(value),
    f64 => |value| Self::Float(value as f32),
    i32 => |value| Self::Int(value.into()),
    i64 => |value| Self::Int(value),
    &[i64] => |values| Self::Ints(values.to_vec()),
    Vec<i64> => |values| Self::Ints(values),
    &[f32] => |values| Self::Floats(values.to_vec()),
    &str => |text| Self::Text(text.to_owned())
);

impl<const N: usize> From<[i64; N]> for Attribute {
    fn from(values: [i64; N]) -> Self {
        Self::Ints(values.to_vec())
    }
}

impl Attribute {
    pub(crate) fn named(&self, name: &str) -> AttributeProto {
        let typed = |r#type| AttributeProto { name: name.to_owned(), r#type, ..AttributeProto::default() };
        match self.clone() {
            Self::Float(value) => AttributeProto { f: Some(value), ..typed(AttributeProto::FLOAT) },
            Self::Int(value) => AttributeProto { i: Some(value), ..typed(AttributeProto::INT) },
            Self::Ints(ints) => AttributeProto { ints, ..typed(AttributeProto::INTS) },
            Self::Floats(floats) => AttributeProto { floats, ..typed(AttributeProto::FLOATS) },
            Self::Text(text) => AttributeProto { s: Some(text.into()), ..typed(AttributeProto::STRING) },
        }
    }
}
