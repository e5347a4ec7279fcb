//! A disk as embedded-sdmmc wants it.

use core::cell::RefCell;

use bareverbs::{Node, Platform};
use embedded_sdmmc::{Block, BlockCount, BlockIdx};

use crate::{Disk, Error};

/// A disk and its node, as a blocking [`embedded_sdmmc::BlockDevice`].
///
/// That trait has blocks of 512 bytes, whatever the disk's are, and reaches the first 2 TiB.
#[derive(Debug)]
pub struct BlockDevice<'a, P: Platform>(RefCell<(&'a mut Disk<P>, &'a mut Node<P>)>);

impl<'a, P: Platform> BlockDevice<'a, P> {
    /// Borrows both for as long as the volume is in use.
    pub fn new(disk: &'a mut Disk<P>, node: &'a mut Node<P>) -> Self {
        Self(RefCell::new((disk, node)))
    }
}

fn offsets(first: BlockIdx) -> impl Iterator<Item = u64> {
    (first.into_bytes()..).step_by(Block::LEN)
}

impl<P: Platform> embedded_sdmmc::BlockDevice for BlockDevice<'_, P> {
    type Error = Error;

    fn read(&self, blocks: &mut [Block], first: BlockIdx) -> Result<(), Error> {
        let (disk, node) = &mut *self.0.borrow_mut();
        let mut blocks = blocks.iter_mut().zip(offsets(first));
        blocks.try_for_each(|(block, offset)| disk.read_at(node, offset, &mut block.contents))
    }

    fn write(&self, blocks: &[Block], first: BlockIdx) -> Result<(), Error> {
        let (disk, node) = &mut *self.0.borrow_mut();
        let mut blocks = blocks.iter().zip(offsets(first));
        blocks.try_for_each(|(block, offset)| disk.write_at(node, offset, &block.contents))
    }

    fn num_blocks(&self) -> Result<BlockCount, Error> {
        let (disk, node) = &mut *self.0.borrow_mut();
        let blocks = disk.wait_ready(node)?.bytes() / Block::LEN as u64;
        Ok(BlockCount(blocks.try_into().unwrap_or(u32::MAX)))
    }
}
