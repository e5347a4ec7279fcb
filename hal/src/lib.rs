//! What a platform supplies to the bareverbs RDMA stack.

#![no_std]
