//! RDMA without an operating system's RDMA stack.

#![no_std]
