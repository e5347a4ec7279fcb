//! Prints a C file that compiles only if the headers agree with this library's definitions.

fn main() {
    for header in [
        "sys/param.h",
        "infiniband/verbs.h",
        "infiniband/ib.h",
        "rdma/rdma_cma.h",
    ] {
        println!("#include <{header}>");
    }
    for fact in bareverbs_ibverbs::abi::facts() {
        println!("_Static_assert({fact}, \"{fact}\");");
    }
}
