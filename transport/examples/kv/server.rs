//! The service: the card answers GETs by itself, and one task takes every client's PUTs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use bareverbs::tokio::{AsyncConnection, AsyncListener, AsyncNode, AsyncSrq};
use bareverbs::{
    Access, ConnectionId, Error, Exposed, Incoming, Options, Platform, RemoteSlice, SrqOptions,
};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::table::{self, Bucket, Entry};

const CLIENTS: u32 = 200;
const BUCKETS: usize = 1024;
const RECEIVES: u32 = 64;

type Clients<P> = Arc<Mutex<HashMap<ConnectionId, AsyncConnection<P>>>>;

/// Serves until the node fails.
pub(crate) async fn serve<P: Platform>(
    node: AsyncNode<P>,
    listener: AsyncListener<P>,
) -> Result<(), Error> {
    node.active().await?;
    // One domain, so that one key opens the table to every client.
    let pd = node.with(|node| node.device_mut().create_pd())?;
    let memory = node.buffer(BUCKETS * table::BUCKET_BYTES)?;
    let table = node.expose(&pd, memory, Access::REMOTE_READ).await?;

    let options = Options::new().pd(&pd).send_depth(4);
    let puts = (node.create_srq(&SrqOptions::new(RECEIVES), CLIENTS, &options)).await?;
    for _ in 0..RECEIVES {
        puts.post_receive(node.buffer(size_of::<Entry>())?)?;
    }

    let (clients, remote) = (Clients::default(), table.remote());
    let admit = async {
        loop {
            let request = listener.request().await?;
            match puts.open().await {
                Ok(client) => _ = tokio::spawn(attend(client, request, remote, clients.clone())),
                // It fails only if the peer has given up already.
                Err(_) => _ = node.reject(&request, b"full"),
            }
        }
    };
    tokio::select! {
        failed = admit => failed,
        failed = store(&puts, table, &clients) => failed,
    }
}

/// Keeps a client's connection for as long as it lasts.
async fn attend<P: Platform>(
    client: AsyncConnection<P>,
    request: Incoming,
    table: RemoteSlice,
    clients: Clients<P>,
) {
    // Its first PUT can overtake the news that it is connected.
    clients.lock().unwrap().insert(client.id(), client.clone());
    let stay = async {
        client.accept(&request, &table.to_bytes()).await?;
        client.closed().await
    };
    let ending = stay.await.map_or_else(|error| error, Error::from);
    if let Some(peer) = client.peer_ip() {
        println!("{peer}: {ending}");
    }
    clients.lock().unwrap().remove(&client.id());
}

async fn store<P: Platform>(
    puts: &AsyncSrq<P>,
    mut table: Exposed<P>,
    clients: &Clients<P>,
) -> Result<(), Error> {
    loop {
        let put = puts.receive().await?;
        let sender = ConnectionId::of(&put);
        let Some(message) = put.into_buffer() else {
            continue;
        };
        let status = insert(&mut table, &message)?;
        puts.post_receive(message)?;
        let client = sender.and_then(|id| clients.lock().unwrap().get(&id).cloned());
        if let Some(client) = client {
            // In a task of its own, so that a slow client holds up no other.
            tokio::spawn(async move { client.send(&[status]).await });
        }
    }
}

fn insert<P: Platform>(table: &mut Exposed<P>, message: &[u8]) -> Result<u8, Error> {
    let entry = Entry::read_from_bytes(message).ok();
    let Some(entry) = entry.filter(|entry| entry.value().is_some()) else {
        return Ok(table::MALFORMED);
    };
    let (start, mut bucket) = (
        table::bucket_of(&entry.key, table.len()),
        Bucket::new_zeroed(),
    );
    table.read(start, bucket.as_mut_bytes())?;
    // Entries are never removed, so a key comes before the first vacancy or not at all.
    let fits = |old: &Entry| old.key == entry.key || old.is_vacant();
    let Some(place) = bucket.iter().position(fits) else {
        return Ok(table::BUCKET_FULL);
    };
    table.write(start + place * size_of::<Entry>(), message)?;
    Ok(table::STORED)
}
