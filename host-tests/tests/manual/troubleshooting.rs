use bareverbs_manual::block;
use bareverbs_sim::Simulation;

use crate::rig::*;

#[test]
fn an_empty_queue_is_diagnosed() -> Outcome {
    let sim = Simulation::new(1);
    let [(node, mut connection), _peer] = connected(&sim)?;
    let report;
    macro_rules! println {
        ($($arguments:tt)*) => { report = format!($($arguments)*) };
    }
    block!("docs/troubleshooting.md", ".diagnose(");
    assert!(report.contains("nothing is posted"), "{report}");
    Ok(())
}
