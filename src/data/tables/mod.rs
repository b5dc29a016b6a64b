//! CSV and its relatives, as people save them. `docs/data.md` gives the rules.

pub(crate) mod column;
pub(crate) mod layout;
mod number;
mod records;
pub(crate) mod table;
