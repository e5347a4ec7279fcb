//! The steps that touch a PCI bridge are only compiled: `cargo lab bare-metal` runs their like.

mod board {
    bareverbs_manual::block!("docs/porting.md", "impl Board for");

    #[test]
    fn it_tells_the_time_and_reports_a_failed_generator() {
        let mut board = MyBoard {
            nanoseconds: || 7,
            trng: |_| None,
        };
        assert_eq!(board.now(), Instant::from_nanos(7));
        assert_eq!(board.fill_entropy(&mut [0]), Err(hal::Error::NoEntropy));
    }
}

mod memory {
    bareverbs_manual::block!("docs/porting.md", "DmaArena::new");

    #[test]
    fn the_arenas_are_made_and_start_empty() {
        assert_eq!(memory(0).unwrap().peak_dma(), 0);
    }
}

#[allow(dead_code)]
mod bridge {
    bareverbs_manual::block!("docs/porting.md", "ecam.enumerate()");
}

#[allow(dead_code)]
mod selftest {
    bareverbs_manual::block!("docs/porting.md", "selftest::run");
}

mod interrupts {
    use bareverbs::hal::{Flag, Instant};

    const MSI_DOORBELL: u64 = 0x0802_0040;
    const CARD_IRQ: u32 = 80;

    fn now() -> Instant {
        Instant::ZERO
    }

    fn idle(_: &Flag, _: Instant) {}

    bareverbs_manual::block!("docs/porting.md", "Interrupt::new");

    #[test]
    fn the_handler_raises_the_one_vector() {
        assert!(interrupt(0).is_some() && interrupt(1).is_none() && !CARD.clear());
        on_card_irq();
        assert!(CARD.wait(Instant::NEVER));
    }
}
