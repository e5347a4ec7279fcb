//! The CPU's barriers towards a PCI device.
//!
//! Rust's atomic fences order only what other CPUs see; a device lies outside that domain on Arm,
//! and register accesses are a class of their own on RISC-V.

macro_rules! barrier {
    ($(#[$doc:meta])* $name:ident {
        x86: $x86:literal, aarch64: $aarch64:literal, arm: $arm:literal, riscv: $riscv:literal
    }) => {
        $(#[$doc])*
        #[inline(always)]
        pub fn $name() {
            core::cfg_select! {
                miri => { core::sync::atomic::fence(core::sync::atomic::Ordering::SeqCst); }
                any(target_arch = "x86", target_arch = "x86_64") => { barrier!(@emit $x86); }
                target_arch = "aarch64" => { barrier!(@emit $aarch64); }
                target_arch = "arm" => { barrier!(@emit $arm); }
                any(target_arch = "riscv32", target_arch = "riscv64") => {
                    barrier!(@emit $riscv);
                }
                _ => { core::sync::atomic::fence(core::sync::atomic::Ordering::SeqCst); }
            }
        }
    };
    (@emit $instruction:literal) => {
        // SAFETY: a barrier changes no state. Without `nomem` it also stops the compiler.
        unsafe { core::arch::asm!($instruction, options(nostack, preserves_flags)) }
    };
}

barrier! {
    /// The card sees earlier stores to memory before later ones.
    stores { x86: "", aarch64: "dmb oshst", arm: "dmb sy", riscv: "fence w,w" }
}

barrier! {
    /// Earlier loads from memory finish before later loads and stores.
    loads { x86: "", aarch64: "dmb oshld", arm: "dmb sy", riscv: "fence r,rw" }
}

barrier! {
    /// The card sees earlier stores to memory before a later register write.
    doorbell { x86: "", aarch64: "dmb oshst", arm: "dsb sy", riscv: "fence w,o" }
}

barrier! {
    /// Earlier stores leave the write-combining buffers before later ones enter.
    flush_combined { x86: "sfence", aarch64: "dsb st", arm: "dsb sy", riscv: "fence ow,ow" }
}

barrier! {
    /// Every earlier access, to memory or a register, comes before every later one.
    full { x86: "mfence", aarch64: "dsb sy", arm: "dsb sy", riscv: "fence iorw,iorw" }
}
