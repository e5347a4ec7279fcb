//! An iSCSI session over iSER.

use std::collections::HashMap;

use bareverbs::RemoteSlice;
use bareverbs::driver::RemoteKey;
use md5::{Digest, Md5};

use crate::scsi::{self, Outcome};
use crate::{ADDRESS, Fault, Reply, Storage, Transfer, big_endian, put};

const ISER: usize = 28;
const HEADERS: usize = ISER + 48;
const CHALLENGE: [u8; 3] = [0x0a, 0xbc, 0xde];
const PING_TAG: [u8; 4] = [0, 0, 0, 9];

#[derive(Default)]
pub struct Session {
    target: Option<usize>,
    stat_sn: u32,
    exp_cmd_sn: u32,
    max_cmd_sn: u32,
    attention: bool,
    is_authentic: bool,
    has_asked: bool,
    /// What did not fit the last response, and that response's flags had it all fitted.
    unsent: Vec<u8>,
    final_flags: u8,
}

pub(crate) fn transfer(request: &[u8]) -> Option<Transfer> {
    let (at, is_input, scsi_flag) = match request[0] {
        0x10 => return None,
        0x18 => (4, true, 0x20),
        0x14 => (16, false, 0x40),
        flags => panic!("the iSER flags {flags:#x}"),
    };
    assert_eq!(request[ISER + 1] & 0x60, scsi_flag);
    let remote = RemoteSlice {
        key: RemoteKey::new(big_endian(&request[at..][..4]) as u32),
        address: big_endian(&request[at + 4..][..8]),
        len: big_endian(&request[ISER + 20..][..4]),
    };
    Some(Transfer { remote, is_input })
}

impl Session {
    fn pdu(
        &mut self,
        storage: &Storage,
        opcode: u8,
        flags: u8,
        itt: &[u8],
        data: &[u8],
    ) -> Vec<u8> {
        let mut pdu = [&[0; HEADERS], data].concat();
        pdu[0] = 0x10;
        let bhs = &mut pdu[ISER..];
        put(bhs, 0, [opcode, flags]);
        put(bhs, 4, (data.len() as u32).to_be_bytes());
        put(bhs, 16, itt);
        self.max_cmd_sn = self.max_cmd_sn.max(self.exp_cmd_sn + storage.window - 1);
        put(
            bhs,
            24,
            [self.stat_sn, self.exp_cmd_sn, self.max_cmd_sn]
                .map(u32::to_be_bytes)
                .concat(),
        );
        self.stat_sn += u32::from(opcode != 0x20);
        pdu
    }

    /// A NOP-In that wants an answer.
    pub(crate) fn ping(&mut self, storage: &Storage) -> Vec<u8> {
        let mut pdu = self.pdu(storage, 0x20, 0x80, &[0xff; 4], &[]);
        put(&mut pdu, ISER + 20, PING_TAG);
        pdu
    }

    pub(crate) fn execute(
        &mut self,
        storage: &mut Storage,
        request: &[u8],
        input: &[u8],
        room: usize,
    ) -> Reply {
        let (bhs, text) = (&request[ISER..HEADERS], &request[HEADERS..]);
        assert_eq!(big_endian(&bhs[4..8]), text.len() as u64);
        let message = match bhs[0] {
            0x01 => return self.command(storage, bhs, input, room),
            0x40 => {
                assert_eq!(bhs[20..24], PING_TAG);
                storage.keep_alives += 1;
                Vec::new()
            }
            0x43 | 0x44 => self.dialogue(storage, bhs, text),
            0x46 => {
                assert!(self.target.is_some(), "tgt has no discovery session to end");
                storage.farewells += 1;
                self.pdu(storage, 0x26, 0x80, &bhs[16..20], &[])
            }
            opcode => panic!("the opcode {opcode:#x}"),
        };
        Reply {
            data: Vec::new(),
            message,
        }
    }

    fn command(&mut self, storage: &mut Storage, bhs: &[u8], input: &[u8], room: usize) -> Reply {
        assert!(
            big_endian(&bhs[24..28]) <= self.max_cmd_sn.into(),
            "a command outside the window"
        );
        self.exp_cmd_sn += 1;
        let unit = (self.target.expect("a normal session"), &bhs[8..16]);
        let outcome = scsi::execute(
            storage,
            unit,
            &mut self.attention,
            &bhs[32..],
            (input, room),
        );
        let (mut data, mut sense, mut status, mut residual) = (Vec::new(), Vec::new(), 0, 0);
        match outcome {
            Outcome::Good(read) => {
                data = read[..read.len().min(room)].to_vec();
                residual = room - data.len() - input.len();
            }
            Outcome::Sense(key, asc, ascq) => {
                sense = vec![
                    0, 18, 0x70, 0, key, 0, 0, 0, 0, 10, 0, 0, 0, 0, asc, ascq, 0, 0, 0, 0,
                ];
                status = 0x02;
            }
            Outcome::Fault(Fault::Silence | Fault::Stall) => return Reply::default(),
            Outcome::Fault(Fault::Short) => residual = room,
            Outcome::Fault(_) => status = 0x28,
        }
        let flags = 0x80 | u8::from(residual != 0) << 1;
        let mut message = self.pdu(storage, 0x21, flags, &bhs[16..20], &sense);
        message[ISER + 3] = status;
        put(&mut message, ISER + 44, (residual as u32).to_be_bytes());
        Reply { data, message }
    }

    /// A login or text response, in pieces if need be.
    fn dialogue(&mut self, storage: &mut Storage, bhs: &[u8], text: &[u8]) -> Vec<u8> {
        let is_login = bhs[0] == 0x43;
        let mut status = Ok(());
        self.exp_cmd_sn = big_endian(&bhs[24..28]) as u32;
        if is_login && bhs[14..16] != [0, 0] {
            // As in tgt, a session lasts as long as its commands.
            status = Err(if storage.stalled.is_empty() {
                0x020a
            } else {
                0x0203
            });
        } else if self.unsent.is_empty() && is_login {
            status = self.login(storage, bhs[1], text);
        } else if self.unsent.is_empty() {
            assert_eq!(
                (text, &bhs[20..24]),
                (&b"SendTargets=All\0"[..], &[0xff; 4][..])
            );
            for target in &storage.targets {
                let address = format!("\0TargetAddress={ADDRESS}:3260,1\0");
                (self.unsent)
                    .extend([b"TargetName=", &target.name[..], address.as_bytes()].concat());
            }
            self.final_flags = 0x80;
        } else {
            assert!(text.is_empty() && (is_login && bhs[1] & 0x80 == 0 || bhs[20..24] == PING_TAG));
        }
        let piece: Vec<_> = (self
            .unsent
            .drain(..self.unsent.len().min(storage.text_limit)))
        .collect();
        let (flags, ttt) = match self.unsent.is_empty() {
            true => (self.final_flags, [0xff; 4]),
            false => (self.final_flags & 0x0c | 0x40, PING_TAG),
        };
        let mut pdu = self.pdu(storage, bhs[0] - 0x20, flags, &bhs[16..20], &piece);
        put(&mut pdu, ISER + 20, ttt);
        put(&mut pdu, ISER + 36, status.err().unwrap_or(0).to_be_bytes());
        pdu
    }

    fn say(&mut self, key: &str, value: &str) {
        self.unsent.extend(format!("{key}={value}\0").bytes());
    }

    fn login(&mut self, storage: &mut Storage, flags: u8, text: &[u8]) -> Result<(), u16> {
        let pairs = text.split(|&byte| byte == 0).filter(|it| !it.is_empty());
        let keys: HashMap<_, _> = pairs
            .map(|pair| {
                let (key, value) = pair.split_at(pair.iter().position(|&it| it == b'=').unwrap());
                (str::from_utf8(key).unwrap(), &value[1..])
            })
            .collect();
        let text = |key| {
            keys.get(key)
                .map(|it| String::from_utf8_lossy(it).into_owned())
        };
        let (stage, mut moves_on) = (flags >> 2 & 3, true);
        if let Some(host) = text("InitiatorName") {
            storage.hosts.push(host);
            let target = keys
                .get("TargetName")
                .map(|name| storage.find(name).ok_or(0x0203u16));
            (self.target, self.attention) = (target.transpose()?, true);
            self.say("TargetPortalGroupTag", "1");
        }
        match (stage, &storage.chap) {
            // As LIO, which takes the first that is offered.
            (0, None) => self.say("AuthMethod", &text("AuthMethod").unwrap()[..4]),
            (0, Some((user, secret))) => {
                let proof = Md5::digest([&[200], &secret[..], &CHALLENGE].concat());
                let proof: String = proof.iter().map(|byte| format!("{byte:02x}")).collect();
                if text("AuthMethod").is_some_and(|methods| methods.contains("CHAP")) {
                    self.say("AuthMethod", "CHAP");
                } else if text("CHAP_A").as_deref() == Some("5") {
                    self.say("CHAP_A", "5\0CHAP_C=0xabcde\0CHAP_I=200");
                } else if (text("CHAP_N"), text("CHAP_R"))
                    == (Some(user.clone()), Some(format!("0x{proof}")))
                {
                    self.is_authentic = true;
                } else {
                    return Err(0x0201);
                }
                moves_on = self.is_authentic;
            }
            // It offers a key of its own, and takes another round for the answer.
            _ if !std::mem::replace(&mut self.has_asked, true) => {
                assert_eq!(text("CHAP_A"), None);
                let is_rdma = text("RDMAExtensions").as_deref() == Some("Yes");
                assert_eq!(is_rdma, self.target.is_some());
                let mut offered: Vec<_> = keys.keys().copied().collect();
                offered.sort_unstable();
                offered
                    .into_iter()
                    .for_each(|key| self.say(key, &text(key).unwrap()));
                self.say("X-org.example.key", "1");
                moves_on = false;
            }
            _ => assert_eq!(text("X-org.example.key").as_deref(), Some("NotUnderstood")),
        }
        self.final_flags = if moves_on { flags } else { flags & 0x0c };
        Ok(())
    }
}
