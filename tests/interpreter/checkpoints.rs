//! Stand-ins for the files and shell checkpoints.
//!
//! The project is shown at [`ROOT`], where nothing really is, so no direct call can reach it.
//! Nothing in or named `secret` may be opened, listed or removed, `ro` may only be read and `wo` only
//! written. A command with the argument `forbidden` is refused, unless it only passes that on. A look
//! at `restart` ends the connection.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use bulkhead_proto::v1::file_call::{Call, Purpose};
use bulkhead_proto::v1::file_reply::{self, Attributes, Entries, Entry, Reply};
use bulkhead_proto::v1::job_status::Status;
use bulkhead_proto::v1::{
    Attach, FileCall, FileReply, FilesGreeting, JobStatus, ProcessEnded, Recorded, attach,
};
use bulkhead_proto::{Channel, text};

pub const ROOT: &str = "/bulkhead-test/project";
pub const PROGRAM: &str = env!("CARGO_BIN_EXE_bulkhead-interpreter");

pub struct Checkpoints {
    pub top: PathBuf,
    pub log: Mutex<Vec<String>>,
}

enum Open {
    File(File),
    Listing(Vec<Entry>),
}

impl Checkpoints {
    pub fn start(top: &Path) -> Arc<Self> {
        let checkpoints = Arc::new(Self { top: top.to_owned(), log: Mutex::default() });
        let services = [("files", Self::files as fn(&Self, Channel)), ("shell", Self::shell)];
        for (name, serve) in services {
            let listener = UnixListener::bind(top.join(name)).unwrap();
            let checkpoints = checkpoints.clone();
            std::thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let checkpoints = checkpoints.clone();
                    std::thread::spawn(move || serve(&checkpoints, stream.into()));
                }
            });
        }
        checkpoints
    }

    fn note(&self, line: String) {
        self.log.lock().unwrap().push(line);
    }

    /// Maps a path below [`ROOT`] to the real project.
    fn real(&self, path: &[u8]) -> PathBuf {
        let path = text::path(path);
        path.strip_prefix(ROOT).map_or(path.into(), |rest| self.top.join("project").join(rest))
    }

    fn files(&self, channel: Channel) {
        let _ = channel.send(&FilesGreeting { roots: vec![ROOT.into()] });
        let mut handles = HashMap::new();
        while let Ok(FileCall { call: Some(call), .. }) = channel.receive() {
            if matches!(&call, Call::Stat(it) if it.path.ends_with(b"/restart")) {
                return drop(channel.send(&FileReply { reply: Some(Reply::Errno(2)) }));
            }
            let reply = self.link_or_denial(&call).or_else(|| {
                let made = self.make(call, &mut handles);
                made.unwrap_or_else(|error| Some(Reply::Errno(error.raw_os_error().unwrap())))
            });
            assert!(handles.len() <= 64);
            let _ = channel.send(&FileReply { reply });
        }
    }

    /// Returns the reply for a call that must not be made: a link in its path, or a denial.
    fn link_or_denial(&self, call: &Call) -> Option<Reply> {
        let (paths, follow) = match call {
            Call::Stat(stat) => (vec![&stat.path], stat.follow),
            Call::Open(open) => (vec![&open.path], true),
            Call::List(path) | Call::Enter(path) => (vec![path], true),
            Call::SetMode(it) => (vec![&it.path], true),
            Call::SetTime(it) => (vec![&it.path], true),
            Call::MakeFolder(it) => (vec![&it.path], false),
            Call::ReadLink(path) | Call::RemoveFile(path) | Call::RemoveFolder(path) => {
                (vec![path], false)
            }
            Call::Rename(pair) | Call::HardLink(pair) => (vec![&pair.from, &pair.to], false),
            Call::Symlink(pair) => (vec![&pair.to], false),
            Call::Read(_) | Call::Write(_) | Call::Close(_) | Call::Lock(_) => return None,
        };
        paths.into_iter().map(|path| text::path(path)).find_map(|path| {
            assert!(path.starts_with(ROOT) && path.iter().all(|name| name != ".."), "{path:?}");
            let above = path.ancestors().skip(usize::from(!follow)).map(text::bytes);
            let above = above.filter(|path| path.len() > ROOT.len());
            let link = above.filter_map(|path| Some((self.real(&path).read_link().ok()?, path)));
            if let Some((target, path)) = link.last() {
                return Some(Reply::Link(file_reply::Link { path, target: text::bytes(target) }));
            }
            let is_secret = path.iter().any(|name| name == "secret");
            let is_denied = match call {
                Call::Stat(_) => false,
                Call::Open(it) if it.purpose() == Purpose::Read => {
                    is_secret || path.ends_with("wo")
                }
                _ => is_secret || path.ends_with("ro"),
            };
            is_denied.then(|| Reply::Denied("policy denied the secret".into()))
        })
    }

    fn make(&self, call: Call, handles: &mut HashMap<u64, Open>) -> io::Result<Option<Reply>> {
        let attributes = |found: fs::Metadata| Attributes {
            mode: found.mode(),
            size: found.size(),
            modified_seconds: found.mtime(),
            modified_nanoseconds: found.mtime_nsec() as u32,
        };
        let fresh = handles.keys().max().map_or(0, |last| last + 1);
        let reply = match call {
            Call::Lock(_) => return Ok(None),
            Call::Stat(it) => {
                Reply::Attributes(attributes(self.real(&it.path).symlink_metadata()?))
            }
            Call::Open(it) => {
                self.note(format!(
                    "open {:?} {}",
                    it.purpose(),
                    text::as_text(text::path(&it.path))
                ));
                let mut options = OpenOptions::new();
                match it.purpose() {
                    Purpose::Read => options.read(true),
                    Purpose::Replace => options.write(true).create(true).truncate(true),
                    Purpose::Append => options.append(true).create(true),
                };
                handles.insert(fresh, Open::File(options.mode(it.mode).open(self.real(&it.path))?));
                Reply::Handle(fresh)
            }
            Call::List(path) => {
                let entries = self.real(&path).read_dir()?.flatten().map(|entry| Entry {
                    name: text::bytes(entry.file_name()),
                    attributes: entry.metadata().ok().map(attributes),
                });
                handles.insert(fresh, Open::Listing(entries.collect()));
                Reply::Handle(fresh)
            }
            Call::Read(handle) => match handles.get_mut(&handle).unwrap() {
                Open::Listing(entries) => Reply::Entries(Entries { entries: entries.split_off(0) }),
                Open::File(file) => {
                    let mut data = Vec::new();
                    file.take(100_000).read_to_end(&mut data)?;
                    Reply::Data(data)
                }
            },
            Call::ReadLink(path) => Reply::Data(text::bytes(self.real(&path).read_link()?)),
            other => return self.change(other, handles).map(|()| None),
        };
        Ok(Some(reply))
    }

    fn change(&self, call: Call, handles: &mut HashMap<u64, Open>) -> io::Result<()> {
        match call {
            Call::Write(it) => match handles.get_mut(&it.handle) {
                Some(Open::File(file)) => file.write_all(&it.data),
                _ => panic!("no such file is open"),
            },
            Call::Close(handle) => handles.remove(&handle).map(|_| Ok(())).unwrap(),
            Call::MakeFolder(it) => fs::DirBuilder::new().mode(it.mode).create(self.real(&it.path)),
            Call::RemoveFile(path) => fs::remove_file(self.real(&path)),
            Call::RemoveFolder(path) => fs::remove_dir(self.real(&path)),
            Call::Rename(it) => fs::rename(self.real(&it.from), self.real(&it.to)),
            Call::HardLink(it) => fs::hard_link(self.real(&it.from), self.real(&it.to)),
            Call::Symlink(it) => {
                std::os::unix::fs::symlink(text::path(&it.from), self.real(&it.to))
            }
            Call::SetMode(it) => {
                fs::set_permissions(self.real(&it.path), fs::Permissions::from_mode(it.mode))
            }
            Call::SetTime(it) => File::open(self.real(&it.path))?
                .set_modified(UNIX_EPOCH + Duration::new(it.seconds as u64, it.nanoseconds)),
            _ => Ok(()),
        }
    }

    fn shell(&self, channel: Channel) {
        let Ok((attach, mut descriptors)) = channel.receive_with::<Attach>() else { return };
        let Some(attach::Command::Call(call)) = attach.command else { panic!("not a call") };
        let words = [&call.typed].into_iter().chain(&call.args);
        let line = words.map(|word| String::from_utf8_lossy(word)).collect::<Vec<_>>().join(" ");
        self.note(format!("ask {line}"));
        let answer = |status| drop(channel.send(&JobStatus { status: Some(status) }));
        let is_python = call.typed.starts_with(b"python");
        let launchers = ["env", "find", "nohup", "timeout", "xargs"];
        let launches = launchers.iter().any(|name| name.as_bytes() == call.typed);
        if !launches && call.args.iter().any(|word| word == b"forbidden") {
            return answer(Status::Refused("policy denied the command".into()));
        } else if !is_python && (call.embedded || call.script_for.ends_with("sh")) {
            drop(descriptors);
            answer(Status::RunIt(true));
            if let Ok(ProcessEnded { status, .. }) = channel.receive() {
                self.note(format!("ended {status} {line}"));
                let _ = channel.send(&Recorded {});
            }
            return;
        } else if !is_python && call.file.is_empty() {
            return answer(Status::NotFound(true));
        }
        let mut command =
            Command::new(if is_python { PROGRAM.into() } else { self.real(&call.file) });
        command.arg0(text::path(&call.typed)).env_clear();
        command.args(call.args.iter().map(|word| text::path(word)));
        for entry in &attach.env {
            let (name, value) = entry.split_at(entry.iter().position(|it| *it == b'=').unwrap());
            command.env(OsStr::new(text::path(name)), text::path(&value[1..]));
        }
        if is_python {
            command.env("BULKHEAD_FILES_SOCKET", self.top.join("files"));
            command.env("BULKHEAD_CWD", text::path(&call.cwd));
        } else {
            command.current_dir(self.real(&call.cwd));
        }
        // Safe code cannot give a child a fourth descriptor, so it is shown this process's.
        let others = descriptors.split_off(3);
        if is_python && let Some(relay) = others.last() {
            let path = format!("/proc/{}/fd/{}", std::process::id(), relay.as_raw_fd());
            command.env("BULKHEAD_NOTICES", path);
        }
        let [stdin, stdout, stderr] = descriptors.try_into().unwrap();
        let mut child = command.stdin(stdin).stdout(stdout).stderr(stderr).spawn().unwrap();
        drop(command);
        answer(Status::Started(true));
        channel.set_receive_timeout(Some(Duration::from_millis(5))).unwrap();
        while child.try_wait().unwrap().is_none() {
            let signal = channel.receive::<bulkhead_proto::v1::Signal>();
            if !matches!(signal, Err(bulkhead_proto::ChannelError::TimedOut)) {
                child.kill().unwrap();
                break;
            }
        }
        let status = child.wait().unwrap();
        answer(
            status.code().map_or_else(|| Status::Killed(status.signal().unwrap()), Status::Exited),
        );
    }
}
