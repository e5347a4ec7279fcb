//! `libbareverbs_firmware.a`: the calls of `include/`, for firmware that makes them on one core
//! and not from an interrupt handler.

#![no_std]

extern crate alloc;

use alloc::boxed::Box;
use alloc::format;
use core::alloc::{GlobalAlloc, Layout};
use core::cell::{Cell, RefCell};
use core::error::Error;
use core::ffi::{CStr, c_char, c_int, c_void};
use core::mem::MaybeUninit;
use core::panic::PanicInfo;
use core::ptr::{self, NonNull};
use core::time::Duration;

use bareverbs::driver::Model;
use bareverbs::hal::bare_metal::{self, BareMetal, Ecam, Memory, Window};
use bareverbs::hal::{self, BusAddress, CoherentBus, DmaArena, Instant, TableArena};
use bareverbs::{Config, IpAddress, ManagerScope, PortNumber};
use bareverbs_ibverbs::abi::*;
use bareverbs_ibverbs::verbs;
use linked_list_allocator::Heap;

/// `struct bareverbs_range`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Range {
    start: usize,
    bytes: usize,
}

impl Range {
    fn window(self) -> Window {
        Window::new(self.start, self.bytes)
    }

    /// # Safety
    ///
    /// It is RAM that nothing else uses, ever.
    unsafe fn take(self) -> &'static mut [MaybeUninit<u8>] {
        // SAFETY: the caller's promise.
        unsafe {
            core::slice::from_raw_parts_mut(
                ptr::with_exposed_provenance_mut(self.start),
                self.bytes,
            )
        }
    }
}

/// `struct bareverbs_board`.
#[repr(C)]
struct Board {
    configuration: Range,
    window: Range,
    enumerate: c_int,
    ram: Range,
    dma: Range,
    heap: Range,
    connections: u32,
    address: *const c_char,
    manage_cable: c_int,
    nanoseconds: Option<extern "C" fn() -> u64>,
    entropy: Option<extern "C" fn(*mut c_void, usize) -> c_int>,
    log: Option<extern "C" fn(*const c_char)>,
}

struct Callbacks {
    nanoseconds: extern "C" fn() -> u64,
    entropy: extern "C" fn(*mut c_void, usize) -> c_int,
}

impl bare_metal::Board for Callbacks {
    type Bus = CoherentBus;

    fn now(&self) -> Instant {
        Instant::ZERO + Duration::from_nanos((self.nanoseconds)())
    }

    fn fill_entropy(&mut self, bytes: &mut [u8]) -> Result<(), hal::Error> {
        match (self.entropy)(bytes.as_mut_ptr().cast(), bytes.len()) {
            0 => Ok(()),
            _ => Err(hal::Error::NoEntropy),
        }
    }
}

/// The heap and the log.
struct Runtime {
    heap: RefCell<Heap>,
    log: Cell<Option<extern "C" fn(*const c_char)>>,
}

// SAFETY: one core makes all calls, and no interrupt handler makes any.
unsafe impl Sync for Runtime {}

#[global_allocator]
static RUNTIME: Runtime = Runtime {
    heap: RefCell::new(Heap::empty()),
    log: Cell::new(None),
};

// SAFETY: the heap's own promise.
unsafe impl GlobalAlloc for Runtime {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let block = self.heap.borrow_mut().allocate_first_fit(layout);
        block.map_or(ptr::null_mut(), NonNull::as_ptr)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { (self.heap.borrow_mut()).deallocate(NonNull::new_unchecked(block), layout) }
    }
}

impl Runtime {
    /// It takes no heap, since it also says that the heap is full. A long line is cut.
    fn say(&self, text: impl core::fmt::Display) {
        use core::fmt::Write;
        let mut line = heapless::String::<255>::new();
        _ = write!(line, "{text}");
        let mut terminated = [0; 256];
        terminated[..line.len()].copy_from_slice(line.as_bytes());
        self.log
            .get()
            .inspect(|log| log(terminated.as_ptr().cast()));
    }
}

impl log::Log for Runtime {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        self.say(record.args());
    }

    fn flush(&self) {}
}

#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    RUNTIME.say(info);
    loop {
        core::hint::spin_loop();
    }
}

/// # Safety
///
/// The board is as it says, and the heap has its part of the board's.
unsafe fn start(
    board: &Board,
    tables: &'static mut [MaybeUninit<u8>],
) -> Result<(), Box<dyn Error>> {
    let callbacks = Callbacks {
        nanoseconds: board.nanoseconds.ok_or("the board has no clock")?,
        entropy: board.entropy.ok_or("the board has no source of entropy")?,
    };
    // SAFETY: the caller's promise.
    let address = (!board.address.is_null()).then(|| unsafe { CStr::from_ptr(board.address) });
    let address = address.map(|text| text.to_string_lossy().parse::<IpAddress>());
    let address = (address.transpose()).map_err(|error| format!("the board's address: {error}"))?;
    let scope = match board.manage_cable {
        0 => ManagerScope::Off,
        _ => ManagerScope::Cable,
    };
    let config =
        Config::for_connections(board.connections).subnet_manager_on(PortNumber::One, scope);
    // SAFETY: the caller's promise.
    let card = unsafe {
        let Range { start, bytes } = board.configuration;
        let bus = Ecam::new(start, bytes, board.window.window());
        if board.enumerate != 0 {
            bus.enumerate();
        }
        let mut cards = bus.find(|vendor, device| Model::from_pci_id(vendor, device).is_some());
        let place = cards.next().ok_or("no ConnectX card is on the PCI bus")?;
        let dma = DmaArena::new(board.dma.take(), BusAddress(board.dma.start as u64));
        let reach = Box::leak(Box::new([board.ram.window()]));
        let memory = Memory::new(dma, TableArena::new(tables)?).with_reach(reach);
        BareMetal::new(bus, place, memory, callbacks)
    };
    Ok(bareverbs_ibverbs::start(card, &config, address.as_slice())?)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bareverbs_start(board: &Board) -> c_int {
    /// Enough to say what else is wrong.
    const LEAST_HEAP: usize = 64 << 10;
    RUNTIME.log.set(board.log);
    if board.heap.bytes < LEAST_HEAP || log::set_logger(&RUNTIME).is_err() {
        RUNTIME.say("the heap is under 64 KiB, or the library has been started before");
        return -1;
    }
    log::set_max_level(log::LevelFilter::Info);
    // SAFETY: the board's promise. Half is for the driver's and the protocols' tables.
    let (heap, tables) = unsafe { board.heap.take() }.split_at_mut(board.heap.bytes / 2);
    RUNTIME.heap.borrow_mut().init_from_slice(heap);
    // SAFETY: the board's promise.
    let started = unsafe { start(board, tables) }.inspect_err(|error| RUNTIME.say(error));
    started.map_or(-1, |()| 0)
}

#[unsafe(no_mangle)]
extern "C" fn bareverbs_poll() {
    bareverbs_ibverbs::poll();
}

/// Exports the calls that Linux's header has inline.
macro_rules! export {
    ($($name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $output {
            // SAFETY: the caller's promise.
            unsafe { verbs::$name($($argument),*) }
        }
    )*};
}

export! {
    ibv_poll_cq(cq: *mut ibv_cq, room: c_int, list: *mut ibv_wc) -> c_int;
    ibv_req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int;
    ibv_modify_cq(cq: *mut ibv_cq, attr: *mut ibv_modify_cq_attr) -> c_int;
    ibv_post_send(qp: *mut ibv_qp, wr: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> c_int;
    ibv_post_recv(qp: *mut ibv_qp, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int;
    ibv_post_srq_recv(srq: *mut ibv_srq, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int;
    ibv_create_qp_ex(context: *mut ibv_context, attr: *mut ibv_qp_init_attr_ex) -> *mut ibv_qp;
    ibv_open_qp(context: *mut ibv_context, attr: *mut ibv_qp_open_attr) -> *mut ibv_qp;
    ibv_create_srq_ex(context: *mut ibv_context, attr: *mut ibv_srq_init_attr_ex) -> *mut ibv_srq;
    ibv_get_srq_num(srq: *mut ibv_srq, number: *mut u32) -> c_int;
    ibv_open_xrcd(context: *mut ibv_context, attr: *mut ibv_xrcd_init_attr) -> *mut ibv_xrcd;
    ibv_close_xrcd(xrcd: *mut ibv_xrcd) -> c_int;
    ibv_alloc_mw(pd: *mut ibv_pd, kind: u32) -> *mut ibv_mw;
    ibv_bind_mw(qp: *mut ibv_qp, mw: *mut ibv_mw, bind: *mut ibv_mw_bind) -> c_int;
    ibv_dealloc_mw(mw: *mut ibv_mw) -> c_int;
}
