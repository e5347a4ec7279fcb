//! The lab: stock Linux and firmware images under QEMU, on simulated cards.
