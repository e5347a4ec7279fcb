use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use bareverbs::{Config, Node};
use bareverbs_host_tests::executor::Executor;
use bareverbs_manual::block;
use bareverbs_mock_targets::{Fault, HOST, Server, Storage};
use bareverbs_sim::Simulation;
use bareverbs_storage::asynch::{self, AsyncDisk};
use bareverbs_storage::{Disk, Options, Request, Url};
use futures_util::future::join;

use crate::rig::*;

/// A host that has its address, and a server whose sector `n` is full of `n`.
fn host_and_server(sim: &Simulation, scheme: &str) -> Outcome<(SimNode, Server, Url)> {
    let [near, far] = cabled(sim);
    let mut server = Server::start(&far, Storage::default());
    let sectors: Vec<_> = (0..64).flat_map(|sector| [sector; 512]).collect();
    server.storage.unit().write(0, &sectors);
    let mut node: Node<_> = server.beside(sim, || client(near.platform(), &Config::minimal()))?;
    node.add_address(HOST.parse()?)?;
    let url = format!("{scheme}://10.0.0.1/{}/1", Storage::NAME).parse()?;
    Ok((node, server, url))
}

#[test]
fn a_disk_is_used_blocking_and_polled() -> Outcome {
    let sim = Simulation::new(1);
    let (mut node, mut server, url) = host_and_server(&sim, "nvme+rdma")?;
    server.beside(&sim, || -> Outcome {
        block!("docs/storage.md", "wait_ready");
        assert_eq!(first_blocks.unwrap()[15 * 512], 15);

        let mut disk = Disk::open(&mut node, &url, &Options::new())?;
        let mut sectors = BTreeMap::new();
        block!("docs/storage.md", "next_completion");
        assert!(
            sectors
                .iter()
                .all(|(&id, it)| it.as_ref().unwrap()[0] == id as u8)
        );
        Ok(())
    })?;
    assert_eq!(server.storage.unit().read(509, 4), [0, 0x55, 0xaa, 1]);
    Ok(())
}

/// Has a task poll `server`.
fn spawn_server(tasks: &mut Executor<'_>, server: Server) -> Rc<std::cell::RefCell<Server>> {
    let (server, clock) = (Rc::new(std::cell::RefCell::new(server)), tasks.clock());
    let polled = server.clone();
    tasks.spawn(async move {
        loop {
            polled.borrow_mut().poll();
            clock.sleep(Duration::from_micros(200)).await;
        }
    });
    server
}

#[test]
fn tasks_share_a_disk_with_no_lost_wake_up_and_may_be_cancelled() -> Outcome {
    let sim = Simulation::new(1);
    let (node, server, url) = host_and_server(&sim, "iser")?;
    let mut tasks = Executor::new(&sim);
    let (shared, server) = (tasks.share(node), spawn_server(&mut tasks, server));
    let (node, disk_url) = (shared.clone(), url.clone());
    tasks.block_on(async move {
        block!("docs/storage.md", "AsyncDisk::open");
        assert_eq!(second?[0], 8);
        Outcome::Ok(())
    })?;
    assert_eq!(server.borrow_mut().storage.unit().read(23 * 512, 1), [7]);

    let node = shared.clone();
    let disk = Rc::new(tasks.block_on(async move {
        let (mut found, options) = (Vec::new(), Options::new().depth(2));
        asynch::list(&node, &disk_url, &options, |url| found.push(url)).await?;
        AsyncDisk::open(&node, &found[0], &options).await
    })?);
    let read = |tasks: &mut Executor<'_>, block| {
        let (disk, buffer) = (disk.clone(), shared.buffer(512).unwrap());
        tasks.spawn(async move { disk.read(block, buffer).await.map(|it| it[0]) })
    };
    // Abandoned requests fill the queue, and the first costs its connection.
    server.borrow_mut().holds = true;
    server.borrow_mut().storage.faults = [Some(Fault::Attention)].into();
    let cancelled = [0, 1].map(|block| read(&mut tasks, block));
    tasks.run_for(Duration::from_millis(10));
    cancelled.into_iter().for_each(|task| tasks.cancel(task));
    server.borrow_mut().holds = false;
    let next = read(&mut tasks, 2);
    assert_eq!(tasks.finish(&next), Ok(2));

    let start = sim.now();
    let many: Vec<_> = (24..64).map(|block| read(&mut tasks, block)).collect();
    assert!(
        (24..)
            .zip(&many)
            .all(|(block, task)| tasks.finish(task) == Ok(block))
    );
    assert!(sim.now().since(start) < bareverbs::POLL_INTERVAL);
    Ok(())
}
