//! The commands at the head of a push, and the report that refuses them. gitprotocol-pack(5) has both formats.

use std::io::{self, Read};

use gix_hash::ObjectId;
use gix_packetline::blocking_io::{StreamingPeekableIter, encode};
use gix_packetline::{Channel, PacketLineRef};

/// The decider takes 4096 steps at once, and the connection is one of them.
pub const MAX_REFS: usize = 4000;
const MAX_REF_BYTES: usize = 1024;
const MAX_HEAD_BYTES: u64 = 8 << 20;
/// What fits one packet of a side band.
const BAND_BYTES: usize = 65_515;

/// The server changes the ref only if it still has the value `old`.
pub struct Command {
    pub old: ObjectId,
    pub new: ObjectId,
    pub name: String,
}

#[derive(Default)]
pub struct Commands {
    pub list: Vec<Command>,
    pub has_options: bool,
    capabilities: String,
    /// The packets that were read, written anew. So the server gets nothing that was not understood here.
    pub packets: Vec<u8>,
}

/// Each message completes the sentence "the push is refused, since ...".
#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error("its list of refs is cut short, or is over {MAX_HEAD_BYTES} bytes: {0}")]
    Io(#[from] io::Error),
    #[error("its list of refs is malformed")]
    Malformed,
    #[error("it names an invalid ref, or one outside refs/")]
    Name,
    #[error("it is signed; push without --signed")]
    Signed,
    #[error("it has more than {MAX_REFS} refs; push them in parts")]
    TooMany,
}

impl Commands {
    /// Reads up to the pack, and no further.
    pub fn read(source: impl Read) -> Result<Self, CommandError> {
        let mut packets = StreamingPeekableIter::new(source.take(MAX_HEAD_BYTES), &[], false);
        let mut commands = Self::default();
        while let Some(line) = commands.next_line(&mut packets)? {
            commands.add(&line)?;
        }
        // A server may split the capabilities at any white space, so this errs towards finding the word.
        if commands.capabilities.contains("push-options") {
            while commands.next_line(&mut packets)?.is_some() {
                commands.has_options = true;
            }
        }
        Ok(commands)
    }

    pub fn needs_a_pack(&self) -> bool {
        self.list.iter().any(|command| !command.new.is_null())
    }

    /// What `git-receive-pack` would answer if it refused every ref. It is empty if the client reads no report.
    pub fn report(&self, reason: &str) -> io::Result<Vec<u8>> {
        let has = |name: &str| self.capabilities.split(' ').any(|it| it.starts_with(name));
        let mut report = Vec::new();
        if !has("report-status") {
            return Ok(report);
        }
        encode::text_to_write(b"unpack ok", &mut report)?;
        // The reason names its ref, and is given once since it may be long.
        let is_named = |it: &&Command| reason.contains(&format!(" {}'", it.name));
        let refused = self.list.iter().find(is_named).or(self.list.first());
        for Command { name, .. } in &self.list {
            let is_refused = refused.is_some_and(|it| it.name == *name);
            let reason = if is_refused { reason } else { "the push is refused as a whole" };
            encode::text_to_write(format!("ng {name} {reason}").as_bytes(), &mut report)?;
        }
        encode::flush_to_write(&mut report)?;
        if !has("side-band-64k") {
            return Ok(report);
        }
        let mut bands = Vec::new();
        for piece in report.chunks(BAND_BYTES) {
            encode::band_to_write(Channel::Data, piece, &mut bands)?;
        }
        encode::flush_to_write(&mut bands)?;
        Ok(bands)
    }

    /// `None` for the packet that ends a list.
    fn next_line(
        &mut self,
        packets: &mut StreamingPeekableIter<impl Read>,
    ) -> Result<Option<String>, CommandError> {
        let packet = packets.read_line().ok_or(CommandError::Malformed)??;
        let packet = packet.map_err(|_| CommandError::Malformed)?;
        encode::write_packet_line(&packet, &mut self.packets)?;
        match packet {
            PacketLineRef::Flush => Ok(None),
            PacketLineRef::Data(data) => {
                let line = str::from_utf8(data).map_err(|_| CommandError::Name)?;
                Ok(Some(line.strip_suffix('\n').unwrap_or(line).into()))
            }
            _ => Err(CommandError::Malformed),
        }
    }

    fn add(&mut self, line: &str) -> Result<(), CommandError> {
        let id =
            |hex: &str| ObjectId::from_hex(hex.as_bytes()).map_err(|_| CommandError::Malformed);
        let mut line = line;
        if self.list.is_empty() {
            if let Some(hex) = line.strip_prefix("shallow ") {
                return id(hex).map(drop);
            }
            if let Some((command, capabilities)) = line.split_once('\0') {
                self.capabilities = capabilities.into();
                line = command;
            }
        }
        if line == "push-cert" {
            return Err(CommandError::Signed);
        }
        let [old, new, name] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else {
            return Err(CommandError::Malformed);
        };
        let command = Command { old: id(old)?, new: id(new)?, name: name.into() };
        let hash = self.list.first().unwrap_or(&command).old.kind();
        if command.old.kind() != hash
            || command.new.kind() != hash
            || self.capabilities.contains('\0')
        {
            return Err(CommandError::Malformed);
        }
        check_name(name)?;
        if self.list.len() == MAX_REFS {
            return Err(CommandError::TooMany);
        }
        self.list.push(command);
        Ok(())
    }
}

pub fn check_name(name: &str) -> Result<(), CommandError> {
    let is_valid = name.len() <= MAX_REF_BYTES
        && name.starts_with("refs/")
        && gix_validate::reference::name(name.into()).is_ok();
    if is_valid { Ok(()) } else { Err(CommandError::Name) }
}
