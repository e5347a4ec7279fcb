//! The types and constants of `<infiniband/verbs.h>`, under their own names.
//!
//! An enumeration is a plain integer, since C may pass any value. A field whose name starts with
//! `_` only keeps a place. [`facts`] has every figure, to be checked against the real headers.

#![allow(missing_docs, non_camel_case_types)]

/// An expression in C, and the value that this library takes it to have.
pub type Fact = (&'static str, i64);

/// Defines C's structures, and `$facts` about the size of each and the place of each field.
///
/// One that is `#[growing]` is longer in newer headers, and C says how long its own is.
macro_rules! c_structs {
    ($facts:ident: $($(#[$growing:ident])? struct $name:ident { $($field:ident: $type:ty,)* })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: it holds only integers, raw pointers and optional functions.
                    unsafe { core::mem::zeroed() }
                }
            }
        )*

        pub(crate) const $facts: &[$crate::abi::Fact] = &[$(
            c_structs!(@size $name $($growing)?),
            $(
                (
                    concat!("offsetof(struct ", stringify!($name), ", ", stringify!($field), ")"),
                    core::mem::offset_of!($name, $field) as i64,
                ),
                (
                    concat!("sizeof(((struct ", stringify!($name), " *)0)->", stringify!($field), ")"),
                    size_of::<$type>() as i64,
                ),
            )*
        )*];
    };
    (@size $name:ident) => {
        (concat!("sizeof(struct ", stringify!($name), ")"), size_of::<$name>() as i64)
    };
    (@size $name:ident growing) => {
        (concat!("MIN(sizeof(struct ", stringify!($name), "), OURS)"), size_of::<$name>() as i64)
    };
}

/// Defines C's constants, and `$facts` about their values.
macro_rules! c_constants {
    ($facts:ident: $($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        pub(crate) const $facts: &[$crate::abi::Fact] = &[$($((stringify!($name), $name as i64),)*)*];
    };
}

mod context;
mod device;
mod errno;
mod memory;
mod queues;
mod work;

use alloc::string::String;

pub use context::*;
pub use device::*;
pub use errno::*;
pub use memory::*;
pub use queues::*;
pub use work::*;

/// Every size, offset and constant that the two libraries rely on, as a condition in C.
pub fn facts() -> impl Iterator<Item = String> {
    let lists = [
        context::STRUCTS,
        device::STRUCTS,
        device::CONSTANTS,
        errno::CONSTANTS,
        memory::STRUCTS,
        memory::CONSTANTS,
        queues::STRUCTS,
        queues::CONSTANTS,
        work::STRUCTS,
        work::UNIONS,
        work::CONSTANTS,
    ];
    let all = lists.into_iter().chain(crate::cm::FACTS.iter().copied());
    let is_named =
        |(expression, _): &&Fact| !expression.contains(", _") && !expression.contains("->_");
    all.flatten().filter(is_named).map(|(expression, value)| {
        let expression = expression.replace("r#", "");
        alloc::format!("{expression} == OURS").replace("OURS", &alloc::format!("{value}"))
    })
}
