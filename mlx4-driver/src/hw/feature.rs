//! What QUERY_DEV_CAP's flags stand for.

described! {
    /// Something that not every card can do.
    Feature {
        ReliableConnection = "reliable connections",
        UnreliableConnection = "unreliable connections",
        Datagram = "datagrams",
        Xrc = "XRC",
        SharedReceiveQueue = "shared receive queues",
        Atomics = "atomics",
        Multicast = "multicast",
        MemoryWindow = "type 1 memory windows",
        MemoryWindowType2 = "type 2 memory windows",
        MemoryWindowType2B = "type 2B memory windows",
        LocalInvalidate = "local invalidation",
        RemoteInvalidate = "remote invalidation",
        FastRegistration = "fast registration",
        ReservedLocalKey = "the reserved local key",
        BlueFlame = "BlueFlame",
        RoceV1 = "RoCE v1",
        RoceV2 = "RoCE v2",
        MixedPorts = "InfiniBand and Ethernet at once",
        Counters = "per-queue counters",
        IpoibChecksum = "IPoIB checksums",
        PortManagementEvents = "port management events",
        CableEvents = "cable events",
        AddressSteering = "steering by Ethernet address",
        LinkSensing = "link sensing",
        MadDemux = "the SMP firewall",
    }
}
