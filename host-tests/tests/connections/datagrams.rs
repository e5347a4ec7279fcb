//! A stranger's datagram does no harm.
