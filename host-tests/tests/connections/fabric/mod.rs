//! Managed fabrics: partitions, quality of service, routers and address conflicts.

mod address_conflicts;
mod multicast;
mod neighbours;
mod partitions;
mod paths;
mod qos;
mod refusals;
mod routers;
mod site;
