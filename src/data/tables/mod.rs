//! CSV and its relatives, as people save them. `docs/tables.md` gives the rules.

pub(crate) mod column;
mod dates;
pub(crate) mod features;
mod header;
pub(crate) mod layout;
mod number;
mod records;
mod spaces;
pub(crate) mod table;
