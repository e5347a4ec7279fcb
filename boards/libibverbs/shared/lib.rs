//! `libbareverbs_verbs.so`, which `bareverbs run` gives a program as libibverbs and librdmacm.

#[cfg(target_os = "linux")]
use bareverbs_ibverbs as _;
