//! ICM: the card's virtual address space for contexts, backed by host pages.

use std::collections::BTreeMap;

use super::{Chip, Status};
use crate::Rule;

/// A context table whose place `INIT_HCA` gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Table {
    Qp,
    Auxiliary,
    AlternatePath,
    ReadResponder,
    Cq,
    Srq,
    Eq,
    Mpt,
    Mtt,
    Multicast,
    QpControlMpt,
    SrqControlMpt,
    CqControlMpt,
    EqControlMpt,
}

/// Something that the driver numbers, and that needs entries in one or more tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Object {
    Qp,
    Cq,
    Srq,
    Eq,
    Mpt,
}

/// The choices made by `INIT_HCA`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Setup {
    pub(crate) log_qps: u8,
    pub(crate) log_cqs: u8,
    pub(crate) log_srqs: u8,
    pub(crate) log_mpts: u8,
    /// How many reads and atomics each QP has room to answer.
    pub(crate) log_reads_per_qp: u8,
    /// 32 or 64. The data is the last 32 bytes.
    pub(crate) cqe_bytes: u32,
    pub(crate) eqe_bytes: u32,
    pub(crate) uar_page_bytes: u32,
    /// How many UAR pages there are, the 128 that hold EQ doorbells included.
    pub(crate) uar_pages: u32,
    pub(crate) memory_windows: bool,
    pub(crate) check_ud_port: bool,
    /// Whether atomics treat memory as big-endian.
    pub(crate) big_endian_host: bool,
}

#[derive(Debug, Default)]
pub(super) struct Icm {
    pages: BTreeMap<u64, u64>,
}

impl Chip {
    /// Hands `number` to the card for a command that creates it: checks that its slot (the low
    /// bits) is not firmware's and that its pages are mapped in every table. They must then stay
    /// mapped until [`Self::release`]. Returns the slot.
    pub(crate) fn claim(&mut self, object: Object, number: u32) -> Result<u32, Status> {
        let _ = (object, &self.icm.pages);
        Ok(number)
    }

    /// Hands an object back to the driver.
    pub(crate) fn release(&mut self, object: Object, number: u32) {
        let _ = (object, number);
    }

    /// The slot that the low bits of `number` select.
    pub(crate) fn slot(&self, object: Object, number: u32) -> u32 {
        let _ = object;
        number
    }

    /// Whether entry `index` of `table` lies in mapped ICM.
    pub(crate) fn icm_is_mapped(&self, table: Table, index: u64) -> bool {
        let _ = (table, index);
        false
    }

    /// Reads from entry `index` of `table` on. An unmapped page is recorded as a violation.
    pub(crate) fn icm_read(
        &mut self,
        table: Table,
        index: u64,
        into: &mut [u8],
    ) -> Result<(), Status> {
        let _ = into;
        Err(self.refuse(
            Status::ICM_ERROR,
            Rule::IcmUnmapped,
            format_args!("{table:?} {index}"),
        ))
    }

    /// Writes from entry `index` of `table` on. An unmapped page is recorded as a violation.
    pub(crate) fn icm_write(
        &mut self,
        table: Table,
        index: u64,
        data: &[u8],
    ) -> Result<(), Status> {
        let _ = data;
        Err(self.refuse(
            Status::ICM_ERROR,
            Rule::IcmUnmapped,
            format_args!("{table:?} {index}"),
        ))
    }
}
