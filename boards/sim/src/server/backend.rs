//! The far end of an Ethernet cable as a QEMU `-netdev stream`: each frame follows its length.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use super::bench::Bench;
use crate::wire::Frame;
use crate::{LinkLayer, NodeId};

/// Frames that wait for a slow backend.
const QUEUE_FRAMES: usize = 4096;
/// QEMU's own limit. A longer length means that the stream is something else.
const MAX_FRAME_BYTES: u32 = 69_632;

/// Serves one backend after another, until the listener is shut down.
pub(super) fn serve(bench: &Bench, tap: NodeId, listener: &UnixListener) {
    while let Ok((stream, _)) = listener.accept() {
        let (sender, outgoing) = mpsc::sync_channel(QUEUE_FRAMES);
        bench.with(|state| state.backend = Some((tap, sender)));
        thread::scope(|scope| {
            let stream = &stream;
            scope.spawn(move || write_frames(stream, &outgoing));
            let mut reader = BufReader::new(stream);
            while let Ok(frame) = read_frame(&mut reader) {
                bench.with(|state| state.fabric.tap_send(tap, frame));
            }
            // Each ends the writer, whichever it is waiting for.
            bench.with(|state| state.backend = None);
            _ = stream.shutdown(Shutdown::Both);
        });
    }
}

fn read_frame(reader: &mut impl Read) -> io::Result<Frame> {
    let mut len = [0; 4];
    reader.read_exact(&mut len)?;
    let len = u32::from_be_bytes(len);
    if len > MAX_FRAME_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut bytes = vec![0; len as usize];
    reader.read_exact(&mut bytes)?;
    Ok(Frame {
        layer: LinkLayer::Ethernet,
        bytes,
    })
}

fn write_frames(mut stream: &UnixStream, frames: &Receiver<Frame>) -> io::Result<()> {
    frames.iter().try_for_each(|frame| {
        let len = (frame.bytes.len() as u32).to_be_bytes();
        stream.write_all(&[&len[..], &frame.bytes].concat())
    })
}
