//! The builtins that make a rewritten script's redirections and end its substitutions.
//!
//! Each runs in a command substitution, so that it leaves the script's state alone. Its first
//! argument is `$?`, which it returns.

use std::io;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Weak};

use bashkit::{Builtin, BuiltinContext, Error, ExecResult, Result, async_trait};
use bulkhead_proto::v1::file_call::Purpose;
use rustix::fs::FileType;
use rustix::io::Errno;

use super::Shell;
use super::descriptors::Process;
use super::steps::process_of;
use super::stream::Stream;
use crate::files::{kind, read_whole};
use crate::job::Job;
use crate::view::descriptor;
use crate::{escape, notice};

/// Makes one redirection. It takes the site, the redirection's index, `1` if it is to last, and then
/// the descriptor, the operator and the target, unless the command has none.
pub const OPEN: &str = "bulkhead-open";
/// Prints what the substitution at a site has captured.
pub const EMIT: &str = "bulkhead-emit";
/// Prints the path of a process substitution. For `<(…)` it takes the site.
pub const PATH: &str = "bulkhead-path";
/// Prints the descriptor that `{name}>file` has got.
pub const NAMED_DESCRIPTOR: &str = "bulkhead-descriptor";
/// Prints a new number for a process. It also
/// takes bashkit's own pipe from a stage, whose commands would wait for its end.
pub const PROBE: &str = "bulkhead-probe";
/// Prints `1` if the last test of a `[[` has held.
pub const VERDICT: &str = "bulkhead-verdict";
/// Prints its second argument.
pub const SAY: &str = "bulkhead-say";
/// Copies standard input, for `$(<file)`.
pub const COPY: &str = "bulkhead-copy";

static NEXT_PROCESS: AtomicI64 = AtomicI64::new(1);

pub fn register(shell: &Arc<Shell>) {
    for name in [OPEN, EMIT, PATH, NAMED_DESCRIPTOR, PROBE, SAY, VERDICT, COPY] {
        shell.names.registry.insert(name, Arc::new(Helper(Arc::downgrade(shell), name)));
    }
}

struct Helper(Weak<Shell>, &'static str);

#[async_trait]
impl Builtin for Helper {
    fn streams_io(&self) -> bool {
        self.1 == PROBE
    }

    async fn execute(&self, context: BuiltinContext<'_>) -> Result<ExecResult> {
        let shell = self.0.upgrade().ok_or(Error::Cancelled)?;
        let id = process_of(&context);
        let mut status = context.args.first().and_then(|it| it.parse().ok()).unwrap_or(0);
        let site = context.args.get(1).and_then(|it| it.parse().ok());
        let printed = async {
            Ok(match (self.1, site) {
                (OPEN, Some(site)) => {
                    open(&shell, id, site, &context).await.map(|()| Vec::new())?
                }
                (EMIT | PATH, Some(site)) => {
                    let (captured, doom) = shell.with(id, |process| process.leave(site))?;
                    status = doom.unwrap_or(status);
                    let Some(captured) = captured else {
                        // The error of an earlier word has ended the substitution before its start.
                        shell.condemn(id, 1);
                        return Ok(Vec::new());
                    };
                    let bytes = captured.await.unwrap_or_default();
                    if self.1 == EMIT {
                        return Ok(bytes);
                    }
                    let stream = Stream::of(&bytes)?;
                    shell.with(id, |process| process.add_substitution(stream))??;
                    last_substitution(&shell, id)?
                }
                (PATH, None) => last_substitution(&shell, id)?,
                (NAMED_DESCRIPTOR, _) => shell.with(id, |it| it.named)?.to_string().into(),
                (VERDICT, _) => {
                    let verdict = shell.with(id, |process| process.verdict.take())?;
                    // The test was not reached, as its operand could not be expanded.
                    if verdict.is_none() {
                        shell.condemn(id, 1);
                    }
                    vec![b'0' + u8::from(verdict == Some(true))]
                }
                (SAY, _) => context.args.get(1).map(escape::decode).unwrap_or_default(),
                (COPY, _) => {
                    let job = Job { stdin: shell.stream(id, 0)?.reader()?, ..shell.job.clone() };
                    tokio::task::spawn_blocking(move || read_whole(job.input())).await??
                }
                _ => NEXT_PROCESS.fetch_add(1, Ordering::Relaxed).to_string().into(),
            })
        };
        let printed: io::Result<Vec<u8>> = shell.watched(id, printed).await;
        Ok(match printed {
            Ok(bytes) => ExecResult::with_code(escape::encode(&bytes), status),
            Err(error) => {
                shell.complain(id, &format!("bash: {}\n", notice::reason(&error))).await;
                ExecResult::with_code(String::new(), 1)
            }
        })
    }
}

fn last_substitution(shell: &Shell, id: i64) -> io::Result<Vec<u8>> {
    let number = shell.with(id, |process| process.state.substitutions.last().copied())?;
    Ok(format!("/dev/fd/{}", number.ok_or(Errno::BADF)?).into())
}

async fn open(
    shell: &Arc<Shell>,
    id: i64,
    site: u64,
    context: &BuiltinContext<'_>,
) -> io::Result<()> {
    let [_, _, index, lasts, rest @ ..] = context.args else { return Ok(()) };
    let may_go_on = shell.with(id, |process| {
        if index == "0" {
            process.enter(site, false);
        }
        process.adopt_substitutions();
        process.state.doom.is_none() && process.frames.last().is_some_and(|it| !it.has_failed)
    })?;
    let mut has_failed = !may_go_on;
    if let ([number, operator, words @ ..], true) = (rest, may_go_on) {
        let redirection = Redirection { shell, id, context, is_lasting: lasts == "1" };
        if let Err(error) = redirection.make(number, operator, words).await {
            let (target, reason) = (words.join(" "), notice::reason(&error));
            shell.complain(id, &format!("bash: {target}: {reason}\n")).await;
            has_failed = true;
        }
    }
    shell.with(id, |process| {
        if let Some(frame) = process.frames.last_mut() {
            frame.reached += 1;
            frame.has_failed = has_failed;
        }
    })
}

struct Redirection<'a> {
    shell: &'a Arc<Shell>,
    id: i64,
    context: &'a BuiltinContext<'a>,
    is_lasting: bool,
}

impl Redirection<'_> {
    /// `number` is a descriptor, `new` for one that is free, or `both` for the two outputs.
    async fn make(&self, number: &str, operator: &str, words: &[String]) -> io::Result<()> {
        let ambiguous = || io::Error::other("ambiguous redirect");
        let mut number = number;
        let stream = match (operator, words) {
            ("<<" | "<<<", _) => {
                let text = self.context.stdin.map_or(&[][..], |text| text.as_bytes());
                // A here-document comes as a here-string, which has gained a line break.
                let text = text.strip_suffix(b"\n").filter(|_| operator == "<<").unwrap_or(text);
                Some(Stream::of(&escape::decode(text))?)
            }
            ("<&" | ">&", [word]) if word == "-" => None,
            ("<&" | ">&", [word]) => match word.strip_suffix('-').unwrap_or(word).parse() {
                Ok(from) => {
                    let stream = self.shell.stream(self.id, from)?;
                    if word.ends_with('-') {
                        self.shell.with(self.id, |process| process.set(from, None))?;
                    }
                    Some(stream)
                }
                Err(_) if (number, operator) == ("1", ">&") && !word.is_empty() => {
                    number = "both";
                    Some(self.file(">", word).await?)
                }
                Err(_) => return Err(ambiguous()),
            },
            (_, [word]) => Some(self.file(operator, word).await?),
            _ => return Err(ambiguous()),
        };
        let numbers = match (number, &stream) {
            ("new", Some(it)) => return self.shell.with(self.id, |to| to.add_named(it.clone()))?,
            ("both", _) => vec![1, 2],
            _ => vec![Process::check_number(number.parse().map_err(|_| ambiguous())?)?],
        };
        self.shell.with(self.id, |process| {
            for number in numbers {
                if self.is_lasting {
                    process.set(number, stream.clone());
                } else {
                    process.redirect(number, stream.clone());
                }
            }
        })
    }

    async fn file(&self, operator: &str, word: &str) -> io::Result<Arc<Stream>> {
        let job = &self.shell.job;
        match descriptor(word).map(|number| (number, self.shell.stream(self.id, number))) {
            Some((number, Err(_))) if job.substitutions.contains_key(&number) => {}
            Some((_, stream)) => return stream.map_err(|_| Errno::NOENT.into()),
            None if word == "/dev/null" => return Stream::null(),
            None if word.is_empty() => return Err(Errno::NOENT.into()),
            None if word.starts_with("/dev/tcp/") || word.starts_with("/dev/udp/") => {
                self.shell.refuse("a redirection to /dev/tcp or /dev/udp", "Use curl.");
                return Err(Errno::NOENT.into());
            }
            None => {}
        }
        let path = escape::path(self.context.cwd.join(word));
        let purpose = match operator {
            "<" => Purpose::Read,
            ">>" => Purpose::Append,
            _ => Purpose::Replace,
        };
        if word.ends_with('/') {
            if purpose != Purpose::Read {
                return Err(Errno::ISDIR.into());
            }
            job.files().stat(&path, true)?;
        }
        let keeps_files = self.context.variables.get("SHOPT_C").is_some_and(|it| it == "1");
        if operator == ">"
            && keeps_files
            && job.files().stat(&path, true).is_ok_and(|it| kind(&it) == FileType::RegularFile)
        {
            return Err(io::Error::other("cannot overwrite existing file"));
        }
        let (shell, umask) = (self.shell.clone(), self.shell.umask(self.context));
        tokio::task::spawn_blocking(move || Stream::open(&shell.job, path, purpose, umask)).await?
    }
}
