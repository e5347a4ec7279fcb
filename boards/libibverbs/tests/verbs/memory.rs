//! Regions and windows.

use crate::rig::*;

/// How a write of one byte to `address` ends, on a connection of its own.
unsafe fn write(rig: &Rig, address: u64, rkey: u32) -> u32 {
    let [a, _] = rig.pair(rig.sizes(IBV_QPT_RC));
    rig.run(
        a,
        rdma(IBV_WR_RDMA_WRITE, address, rkey),
        &[rig.store(0, b"!")],
    )
    .status
}

#[test]
fn bad_registrations_have_the_originals_errno() {
    unsafe {
        let rig = Rig::new();
        let (start, writable) = (rig.memory.cast(), IBV_ACCESS_LOCAL_WRITE);
        let constant = c"read-only".as_ptr().cast_mut().cast();
        for (address, len, access, errno) in [
            (start, 0, 0, EINVAL),
            (start, usize::MAX, 0, EINVAL),
            (start, 1, IBV_ACCESS_REMOTE_WRITE, EINVAL),
            (start, 1, 1 << 15, EINVAL),
            (start, 1, IBV_ACCESS_ON_DEMAND, EOPNOTSUPP),
            (null_mut(), 1, 0, EFAULT),
            (4096 as _, 1, 0, EFAULT),
            (constant, 9, writable, EFAULT),
        ] {
            assert_eq!(
                refused(ibv_reg_mr(rig.pd, address, len, access as _)),
                errno,
                "{address:?} {len} {access}"
            );
        }
        made(ibv_reg_mr(
            rig.pd,
            constant,
            9,
            IBV_ACCESS_OPTIONAL_FIRST as _,
        ));
        assert_eq!(
            refused(ibv_reg_mr_iova(rig.pd, start, 1, start as u64 + 1, 0)),
            EINVAL
        );
    }
}

#[test]
fn a_region_answers_to_the_address_that_it_was_given() {
    unsafe {
        let rig = Rig::new();
        let iova = 0x7000 + rig.memory as u64 % 4096;
        let rkey = (*made(ibv_reg_mr_iova(
            rig.pd,
            rig.memory.cast(),
            BYTES,
            iova,
            RIGHTS,
        )))
        .rkey;
        assert_eq!(
            (write(&rig, iova + 9000, rkey), rig.load(9000)),
            (IBV_WC_SUCCESS, *b"!")
        );
        assert_eq!(
            write(&rig, iova + BYTES as u64, rkey),
            IBV_WC_REM_ACCESS_ERR
        );
    }
}

#[test]
fn a_region_keeps_its_key_when_it_is_registered_anew() {
    unsafe {
        let rig = Rig::new();
        let mr = made(ibv_reg_mr(rig.pd, rig.memory.cast(), 100, 0));
        let (rkey, there) = ((*mr).rkey, rig.sge(5000, 0).addr);
        let changes = IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_ACCESS;
        assert_eq!(
            ibv_rereg_mr(mr, changes, null_mut(), there as _, 10, RIGHTS),
            0
        );
        assert_eq!(((*mr).addr as u64, (*mr).length), (there, 10));
        assert_eq!(write(&rig, there, rkey), IBV_WC_SUCCESS);
        assert_eq!(
            ibv_rereg_mr(mr, 0, null_mut(), null_mut(), 0, RIGHTS),
            IBV_REREG_MR_ERR_INPUT
        );

        let other = made(ibv_alloc_pd(rig.context));
        assert_eq!(
            ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, other, null_mut(), 0, 0),
            0
        );
        assert_eq!(write(&rig, there, rkey), IBV_WC_REM_ACCESS_ERR);
        assert_eq!(
            [
                ibv_dealloc_pd(other),
                ibv_dereg_mr(mr),
                ibv_dealloc_pd(other)
            ],
            [EBUSY, 0, 0]
        );
    }
}

#[test]
fn a_bound_window_opens_its_part_and_keeps_its_region_busy() {
    unsafe {
        let rig = Rig::new();
        let [a, _] = rig.pair(rig.sizes(IBV_QPT_RC));
        let (mw, addr) = (
            made(ibv_alloc_mw(rig.pd, IBV_MW_TYPE_1)),
            rig.sge(100, 0).addr,
        );
        let mr = made(ibv_reg_mr(rig.pd, rig.memory.cast(), BYTES, RIGHTS));
        let bind_info = ibv_mw_bind_info {
            mr,
            addr,
            length: 10,
            mw_access_flags: IBV_ACCESS_REMOTE_WRITE,
        };
        assert_eq!(
            ibv_bind_mw(
                a,
                mw,
                &mut ibv_mw_bind {
                    wr_id: 4,
                    send_flags: IBV_SEND_SIGNALED,
                    bind_info
                }
            ),
            0
        );
        let wc = next(rig.cq);
        assert_eq!(
            (wc.wr_id, wc.status, wc.opcode),
            (4, IBV_WC_SUCCESS, IBV_WC_BIND_MW)
        );
        assert_eq!(ibv_dereg_mr(mr), EBUSY);
        assert_eq!(
            [9, 10].map(|at| write(&rig, addr + at, (*mw).rkey)),
            [IBV_WC_SUCCESS, IBV_WC_REM_ACCESS_ERR]
        );
        assert_eq!([ibv_dealloc_mw(mw), ibv_dereg_mr(mr)], [0; 2]);
        assert_eq!(refused(ibv_alloc_mw(rig.pd, 3)), EINVAL);
    }
}

#[test]
fn a_long_write_arrives_whole_or_fails_on_a_page_that_has_gone() {
    const HALF: usize = 200_000;
    const PAGE: usize = 1 << 16;
    let mut memory = Vec::from_iter((0..2 * HALF).map(|index| (index % 251) as u8));
    let start = memory.as_mut_ptr();
    unsafe {
        let rig = Rig::new();
        let mr = made(ibv_reg_mr(rig.pd, start.cast(), 2 * HALF, RIGHTS));
        let copy = || {
            let [qp, _] = rig.pair(rig.sizes(IBV_QPT_RC));
            let list = [(0, 70_001), (70_001, HALF - 70_001)].map(|(offset, length)| ibv_sge {
                addr: start as u64 + offset,
                length: length as u32,
                lkey: (*mr).lkey,
            });
            let write = rdma(IBV_WR_RDMA_WRITE, start.add(HALF) as u64, (*mr).rkey);
            rig.run(qp, write, &list).status
        };
        assert_eq!(copy(), IBV_WC_SUCCESS);
        assert!(memory[..HALF] == memory[HALF..]);
        for (half, status) in [(0, IBV_WC_LOC_PROT_ERR), (HALF, IBV_WC_REM_ACCESS_ERR)] {
            let page = start.add(half + 1).map_addr(|at| at.next_multiple_of(PAGE));
            assert_eq!(libc::mprotect(page.cast(), PAGE, libc::PROT_NONE), 0);
            let outcome = copy();
            libc::mprotect(page.cast(), PAGE, libc::PROT_READ | libc::PROT_WRITE);
            assert_eq!(outcome, status);
        }
    }
}
