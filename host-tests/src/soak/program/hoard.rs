//! Another part of a station's program, which takes all there is of something.

use std::any::Any;

use bareverbs::driver::queue::SetOptions;
use bareverbs::{Error, Node, Options, Platform};

#[derive(Clone, Copy, Debug)]
pub(in crate::soak) enum Goods {
    Connections,
    CompletionQueues,
    QueuePairs,
    Domains,
    Keys,
    Translations,
    DmaMemory,
}

impl Goods {
    pub(in crate::soak) const TABLES: [Self; 6] = [
        Self::Connections,
        Self::CompletionQueues,
        Self::QueuePairs,
        Self::Domains,
        Self::Keys,
        Self::Translations,
    ];
}

/// Dropping it gives everything back.
#[derive(Default)]
pub(in crate::soak) struct Hoard(Vec<Box<dyn Any>>);

impl Hoard {
    /// Takes `goods` until the node refuses.
    pub(in crate::soak) fn grab<P: Platform + 'static>(
        &mut self,
        node: &mut Node<P>,
        goods: Goods,
    ) -> Result<(), Error> {
        let options = Options::new().send_depth(1).receive_depth(1);
        let qp = options.queue_pair();
        let device = node.device_mut();
        match goods {
            Goods::Connections => self.all(|| node.open(&options)),
            Goods::CompletionQueues => {
                self.all(|| device.create_queue_set(&SetOptions::for_qps(1, &qp)))
            }
            Goods::QueuePairs => {
                let set = device.create_queue_set(&SetOptions::for_qps(64, &qp))?;
                let (mut set, pd) = (set.into_parts()?.1, device.create_pd()?);
                while device.create_qp(&mut set, &pd, &qp).is_ok() {}
                self.0.push(Box::new(set));
            }
            Goods::Domains => self.all(|| device.create_pd()),
            Goods::Keys => {
                let (pd, bytes) = (device.create_pd()?, device.allocate(1)?.freeze());
                self.all(|| device.publish(&pd, &bytes));
            }
            Goods::Translations => {
                let pd = device.create_pd()?;
                for pages in (0..9).rev().map(|order| 1 << order) {
                    self.all(|| device.create_fast_region_for_pages(&pd, pages));
                }
            }
            Goods::DmaMemory => {
                for bytes in (12..24).rev().map(|order| 1 << order) {
                    self.all(|| device.allocate(bytes));
                }
            }
        }
        Ok(())
    }

    fn all<T: Any, E>(&mut self, mut take: impl FnMut() -> Result<T, E>) {
        while let Ok(one) = take() {
            self.0.push(Box::new(one));
        }
    }
}
