use bareverbs_sim::{CardType, Host, Simulation};

bareverbs_manual::block!("README.md", "fn hello");

#[test]
fn hello_reaches_its_server() {
    let sim = Simulation::new(1);
    let mut model = sim.next_model(CardType::ConnectX3);
    // The first port's GUID is the next one, which is that in the README's address.
    model.node_guid = 0x0002_c903_0000_0000;
    let server = sim.add_card_with(model, Host::default());
    let client = sim.add_card(CardType::ConnectX3);
    sim.connect(&client, &server);
    let outcomes = sim.run_both(
        || hello(client.platform()),
        || crate::rig::receive_one(server.platform()),
    );
    assert_eq!(outcomes, (Ok(()), Ok(b"hello".to_vec())));
}
