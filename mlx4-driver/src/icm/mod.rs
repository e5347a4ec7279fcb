//! Context memory (ICM): host memory in which the card keeps its tables, and their entries.

mod layout;
mod mapping;
mod mtt;
mod numbers;

pub(crate) use layout::{CardTables, IcmLayout, REGIONS, SPECIAL_QPS, TableId};
pub(crate) use mapping::{Mapping, PIECES_PER_COMMAND};
pub(crate) use mtt::{MttAllocator, MttRange};
pub(crate) use numbers::Numbers;
