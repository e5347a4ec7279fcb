//! A no_std, register-level driver for Mellanox ConnectX-2 and ConnectX-3 cards.

#![no_std]
