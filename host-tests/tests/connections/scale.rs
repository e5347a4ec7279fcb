//! Many connections on one queue set.

use bareverbs_host_tests::crowd::Crowd;

#[test]
fn a_connection_on_a_shared_set_takes_three_commands_and_gives_its_memory_back() {
    const COUNT: u64 = 300;
    let mut crowd = Crowd::new(COUNT as usize);
    let card = crowd.cards[0].clone();
    let (commands, memory) = (card.counters().commands, card.memory_in_use());
    crowd.connect();
    assert_eq!(card.counters().commands - commands, 3 * COUNT);
    crowd.exchange();
    // The first poll may find a keep-alive check due.
    crowd.rest(std::time::Duration::from_millis(1));
    let reads = card.counters().register_reads;
    crowd.idle(100);
    assert!(card.counters().register_reads - reads <= 1);
    crowd.close();
    assert_eq!(card.memory_in_use(), memory);
}
