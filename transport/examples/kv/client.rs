//! A client: any number of GETs at once, and one PUT at a time.

use bareverbs::tokio::{AsyncConnection, AsyncNode};
use bareverbs::{Address, Options, Platform, RemoteSlice, Stage};
use tokio::sync::Mutex;
use zerocopy::{FromBytes, IntoBytes};

use crate::Outcome;
use crate::table::{self, BUCKET_BYTES, Bucket, Entry};

pub(crate) struct Client<P: Platform> {
    connection: AsyncConnection<P>,
    table: RemoteSlice,
    /// Answers carry no number, so PUTs take turns.
    putting: Mutex<()>,
}

impl<P: Platform> Client<P> {
    pub(crate) async fn connect(node: &AsyncNode<P>, server: Address) -> Outcome<Self> {
        let options = Options::new().inline(size_of::<Entry>() as u32);
        let connection = node.open(&options).await?;
        connection.connect(server, b"").await?;
        let table = node
            .with(|node| RemoteSlice::from_bytes(node.private_data(&connection, Stage::Opening)));
        let table = table.filter(|table| table.len >= BUCKET_BYTES as u64);
        Ok(Self {
            table: table.ok_or("the server named no table")?,
            connection,
            putting: Mutex::new(()),
        })
    }

    pub(crate) async fn get(&self, key: &str) -> Outcome<Option<Vec<u8>>> {
        let key = table::pad(key)?;
        let start = table::bucket_of(&key, self.table.len as usize);
        let remote = self.table.slice(start as u64, BUCKET_BYTES as u64);
        let remote = remote.ok_or("the bucket is outside the table")?;
        loop {
            let into = self.connection.node().buffer(BUCKET_BYTES)?;
            let read = self.connection.read(into, remote).await?;
            let bucket = read
                .buffer()
                .and_then(|bytes| Bucket::ref_from_bytes(bytes).ok());
            let mut entries =
                (bucket.ok_or("a short read")?.iter()).filter(|entry| !entry.is_vacant());
            // Otherwise the read met a PUT.
            if entries.clone().all(|entry| entry.value().is_some()) {
                let found = entries.find(|entry| entry.key == key);
                return Ok(found.and_then(Entry::value).map(<[u8]>::to_vec));
            }
        }
    }

    pub(crate) async fn put(&self, key: &str, value: &[u8]) -> Outcome {
        let (entry, _turn) = (Entry::new(key, value)?, self.putting.lock().await);
        self.connection
            .post_receive(self.connection.node().buffer(1)?)?;
        let (_, answer) = tokio::try_join!(
            self.connection.send(entry.as_bytes()),
            self.connection.receive()
        )?;
        match answer.buffer().map(|bytes| &bytes[..]) {
            Some([table::STORED]) => Ok(()),
            Some([table::BUCKET_FULL]) => Err("the key's bucket is full".into()),
            _ => Err("the server refused the entry".into()),
        }
    }
}
