//! Simulated ConnectX cards and cables, for tests and for QEMU.
