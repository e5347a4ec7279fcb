//! What needs a kernel or a newer card, and what has no work to do without them.
//!
//! C ignores arguments that a function does not take, so none are declared.

use core::ffi::{c_char, c_int, c_void};
use core::ptr;

use crate::abi::{EOPNOTSUPP, IBV_FORK_UNNEEDED};
use crate::call;
use crate::error::Error;

const ABSENT: Error = Error::new(EOPNOTSUPP, "this card, or this library, does not offer it");

macro_rules! absent {
    ($($($name:ident)* -> $type:ty = |$errno:pat_param| $result:expr;)*) => {$($(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> $type {
            let $errno = call::fail(stringify!($name), ABSENT);
            $result
        }
    )*)*};
}

absent! {
    ibv_import_device ibv_import_pd ibv_import_mr ibv_import_dm ibv_reg_dmabuf_mr ibv_qp_to_qp_ex
        -> *mut c_void = |_| ptr::null_mut();
    ibv_query_ece ibv_set_ece -> c_int = |errno| errno;
}

macro_rules! constant {
    ($($(#[$doc:meta])* $name:ident -> $type:ty = $result:expr;)*) => {$(
        $(#[$doc])*
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> $type {
            $result
        }
    )*};
}

constant! {
    /// A parent's registered memory stays its own after a fork, so there is nothing to prepare.
    ibv_fork_init -> c_int = 0;
    ibv_is_fork_initialized -> c_int = IBV_FORK_UNNEEDED;
    ibv_dontfork_range -> c_int = 0;
    ibv_dofork_range -> c_int = 0;
    /// The card makes no such promise.
    ibv_query_qp_data_in_order -> c_int = 0;
    ibv_get_sysfs_path -> *const c_char = c"/sys".as_ptr();
    ibv_unimport_pd -> () = ();
    ibv_unimport_mr -> () = ();
    ibv_unimport_dm -> () = ();
    /// Stands for what only the providers of rdma-core import.
    bareverbs_nothing -> c_int = EOPNOTSUPP;
}
