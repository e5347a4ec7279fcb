//! The bandwidth and latency program, against itself.

use bareverbs::Options;
use bareverbs_apps::perf::{self, Error, Kind, Report, Test};
use bareverbs_apps::task;

use crate::pair::*;

fn test(kind: Kind, size: usize) -> Test {
    let mut test = Test::new(kind);
    (test.size, test.iterations) = (size, 50);
    // A side that waits for data polls without a pause, which is slow in virtual time.
    test.timeout = std::time::Duration::from_millis(10);
    test
}

/// The client's outcome and the server's.
fn run(pair: &mut Pair, tests: [Test; 2]) -> (Result<Report, Error>, Result<Report, Error>) {
    let (address, listeners) = (pair.address(), [pair.listener]);
    let Pair {
        client,
        server,
        sim,
        ..
    } = pair;
    let finish = |node: &mut SimNode, outcome| node.shutdown().map(|()| outcome).unwrap();
    sim.run_both(
        || {
            let outcome = task::run(perf::measure(client, &Options::new(), address, &tests[0]));
            finish(client, outcome)
        },
        || {
            let outcome = task::run(perf::serve(server, &Options::new(), &listeners, &tests[1]));
            finish(server, outcome)
        },
    )
}

#[test]
fn each_test_moves_its_bytes_and_both_sides_report() {
    for (kind, size, senders) in [
        (Kind::WriteBandwidth, 5000, [true, false]),
        (Kind::ReadBandwidth, 5000, [false, true]),
        (Kind::SendLatency, 5000, [true, true]),
        (Kind::SendLatency, 2, [true, true]),
    ] {
        let mut pair = Pair::new();
        match run(&mut pair, [test(kind, size); 2]) {
            (
                Ok(Report::Bandwidth { rate: measured, .. }),
                Ok(Report::Bandwidth {
                    size: 5000,
                    iterations: 50,
                    rate,
                }),
            ) => {
                assert!(rate > 0.0 && (rate / measured - 1.0).abs() < 1e-9);
            }
            (Ok(Report::Latency { least, mean, most }), Ok(Report::Latency { .. })) => {
                assert!(!least.is_zero() && least <= mean && mean <= most);
            }
            other => panic!("{kind:?} gave {other:?}"),
        }
        let sent =
            [&pair.client_card, &pair.server_card].map(|card| card.counters().payload_bytes_sent);
        assert_eq!(sent.map(|bytes| bytes >= 50 * size as u64), senders);
    }
}

#[test]
fn sides_that_run_different_tests_both_fail() {
    for kinds in [
        [Kind::WriteBandwidth, Kind::ReadBandwidth],
        [Kind::SendLatency, Kind::WriteBandwidth],
    ] {
        let (client, server) = run(&mut Pair::new(), kinds.map(|kind| test(kind, 100)));
        assert!(client.is_err() && server.is_err(), "{client:?} {server:?}");
    }
}
