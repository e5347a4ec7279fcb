//! Numbers that a peer cannot predict.

use siphasher::sip::SipHasher13;

/// SipHash of a counter under a secret key.
pub(crate) struct Random {
    key: [u8; 16],
    counter: u64,
}

impl Random {
    /// `seed` must differ between boots.
    pub(crate) fn new(seed: [u8; 16]) -> Self {
        Self {
            key: seed,
            counter: 0,
        }
    }

    /// A generator whose output says nothing about this one's.
    pub(crate) fn fork(&mut self) -> Self {
        Self::new((u128::from(self.next()) << 64 | u128::from(self.next())).to_le_bytes())
    }

    pub(crate) fn next(&mut self) -> u64 {
        self.counter = self.counter.wrapping_add(1);
        self.hash(&self.counter.to_le_bytes())
    }

    /// A hash for which a peer cannot choose collisions. Eight-byte inputs are `next`'s.
    pub(crate) fn hash(&self, bytes: &[u8]) -> u64 {
        SipHasher13::new_with_key(&self.key).hash(bytes)
    }
}
