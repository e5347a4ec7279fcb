//! What differs between the machines: start-up, the counter, interrupts and the memory map.

core::cfg_select! {
    target_arch = "aarch64" => {
        mod aarch64;
        mod arm_map;
        mod gic;
        pub(crate) use {aarch64::*, arm_map::*, gic::*};
    }
    target_arch = "arm" => {
        mod arm_map;
        mod armv7;
        mod polled;
        pub(crate) use {arm_map::*, armv7::*, polled::*};
    }
    target_arch = "riscv64" => {
        mod polled;
        mod riscv64;
        pub(crate) use {polled::*, riscv64::*};
    }
}
