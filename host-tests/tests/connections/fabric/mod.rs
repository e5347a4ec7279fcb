//! Managed fabrics: partitions, quality of service, routers and address conflicts.
