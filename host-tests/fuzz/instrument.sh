#!/bin/sh
# Wraps rustc, and adds libFuzzer's counters to the code under test. The simulator gets none, so it
# runs at full speed and its paths do not count as progress. The driver is generic, so much of it
# is compiled in the host tests. Comparisons are not traced: that halves the speed, and the inputs
# are mostly changes to messages that are valid already.
case "$CARGO_CRATE_NAME" in
bareverbs | bareverbs_apps | bareverbs_host_tests | bareverbs_mlx4 | bareverbs_storage | smoltcp | fuzz)
    exec "$@" --cfg fuzzing -Cpasses=sancov-module \
        -Cllvm-args=-sanitizer-coverage-level=3 \
        -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
        -Cllvm-args=-sanitizer-coverage-pc-table
    ;;
esac
exec "$@"
