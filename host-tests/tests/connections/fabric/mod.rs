//! Managed fabrics: partitions, quality of service, routers and address conflicts.

mod addresses;
mod groups;
mod neighbours;
mod partitions;
mod paths;
mod quality;
mod refusals;
mod routers;
mod site;
mod wiretap;
