//! What differs between the machines: start-up, the counter and the memory map.

core::cfg_select! {
    target_arch = "aarch64" => {
        mod aarch64;
        mod arm_map;
        pub(crate) use {aarch64::*, arm_map::*};
    }
    target_arch = "arm" => {
        mod arm_map;
        mod armv7;
        pub(crate) use {arm_map::*, armv7::*};
    }
    target_arch = "riscv64" => {
        mod riscv64;
        pub(crate) use riscv64::*;
    }
}
