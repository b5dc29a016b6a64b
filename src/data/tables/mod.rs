//! CSV and its relatives, as people save them. `docs/data.md` gives the rules.

pub(crate) mod column;
mod dates;
pub(crate) mod features;
pub(super) mod gaps;
mod header;
mod identifiers;
pub(super) mod join;
pub(crate) mod layout;
pub(super) mod number;
pub(super) mod quantity;
pub(super) mod records;
mod spaces;
pub(crate) mod table;
mod text;
mod times;
mod units;
