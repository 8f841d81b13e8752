//! Takes a push from its first byte to its verdict. Nothing of it reaches the server before that.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};

use bulkhead_checkpoint::proto::ask::Input;
use bulkhead_checkpoint::proto::git_access_call::{Call, Commits};
use bulkhead_checkpoint::proto::{Ask, Floor, GitPushInput, git_passage};
use bulkhead_checkpoint::text::printable;

use crate::ancestry::Graph;
use crate::checkpoint::{Checkpoint, Requester};
use crate::commands::{Command, CommandError, Commands};
use crate::pack::{Pack, PackError};

/// How many unknown commits the launcher is asked about, for one ref.
const MAX_TIPS: usize = 1000;

/// A push that may go to the server.
pub struct Push {
    commands: Commands,
    pack: Option<Pack>,
    /// A permit has matched each ref.
    pub is_permitted: bool,
}

/// Each message completes the sentence "the push is refused, since ...".
#[derive(Debug, thiserror::Error)]
enum PushError {
    #[error(transparent)]
    Commands(#[from] CommandError),
    #[error(transparent)]
    Pack(#[from] PackError),
    #[error("a push option can make a server move other refs; push without -o")]
    Options,
}

impl Push {
    /// `first` is decided with the refs, and before them.
    pub fn receive(
        checkpoint: &Checkpoint,
        requester: &Requester<'_>,
        first: Vec<Ask>,
        mut source: impl Read,
    ) -> Result<Self, git_passage::Refusal> {
        let commands = Commands::read(&mut source);
        let commands = commands
            .map_err(|error| refuse(checkpoint, requester, &Commands::default(), &error.into()))?;
        let mut pack = None;
        if let Some(command) = commands.list.first().filter(|_| commands.needs_a_pack()) {
            let spooled = Pack::spool(source, &checkpoint.setup.spool_folder, command.new.kind());
            pack = Some(
                spooled.map_err(|error| refuse(checkpoint, requester, &commands, &error.into()))?,
            );
        }
        if commands.has_options && requester.has_login {
            return Err(refuse(checkpoint, requester, &commands, &PushError::Options));
        }
        let mut graph = None;
        let mut asks = first;
        for command in &commands.list {
            let operation = operation(command, || {
                let graph = graph.get_or_insert_with(|| {
                    let mut graph = Graph::default();
                    pack.iter().for_each(|pack| pack.add_commits_to(&mut graph));
                    graph
                });
                is_a_fast_forward(checkpoint, graph, command)
            });
            asks.push(ask(requester, &command.name, operation));
        }
        // Git sends an empty list if it has nothing to push, and to try its log-in.
        if asks.is_empty() {
            asks.push(Ask { intermediate: true, ..requester.fetch() });
        }
        match checkpoint.decide(requester, asks) {
            Ok(_) if !note_tips(checkpoint, &commands) => Err(reported(
                &commands,
                "the push is refused, since it could not be recorded".into(),
            )),
            Ok(is_permitted) => Ok(Self { commands, pack, is_permitted }),
            Err(refusal) => Err(reported(&commands, refusal.to_string())),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.commands.packets.len() as u64 + self.pack.as_ref().map_or(0, |pack| pack.bytes)
    }

    pub fn send(&self, mut server: impl Write) -> io::Result<()> {
        server.write_all(&self.commands.packets)?;
        self.pack.iter().try_for_each(|pack| io::copy(&mut pack.open()?, &mut server).map(drop))
    }
}

pub fn ask(requester: &Requester<'_>, name: &str, operation: &str) -> Ask {
    requester.ask(Input::GitPush(GitPushInput {
        host: requester.remote.host.clone(),
        repository: requester.remote.repository.clone(),
        r#ref: name.into(),
        operation: operation.into(),
    }))
}

/// A change that cannot be proved to keep the ref's commits is forced, and so is any move of a tag.
pub fn operation(command: &Command, is_a_fast_forward: impl FnOnce() -> bool) -> &'static str {
    if command.new.is_null() {
        "delete"
    } else if command.old.is_null() {
        "create"
    } else if !command.name.starts_with("refs/tags/") && is_a_fast_forward() {
        "update"
    } else {
        "force"
    }
}

/// The pack lacks the commits that the server has on other refs. The project may have them.
fn is_a_fast_forward(checkpoint: &Checkpoint, graph: &mut Graph, command: &Command) -> bool {
    let Err(unknown) = graph.prove(command.old, command.new) else { return true };
    let tips = unknown.iter().take(MAX_TIPS).map(ToString::to_string).collect();
    let call = Call::Commits(Commits { tips, known: command.old.to_string() });
    if let Ok((_, Some(batch), _)) = checkpoint.call_launcher(call)
        && let Err(error) = graph.add_batch(BufReader::new(File::from(batch)), command.new.kind())
    {
        tracing::debug!(%error, "some of the project's commits were not read");
    }
    graph.prove(command.old, command.new).is_ok()
}

/// Returns whether the launcher has noted that these commits are the box's.
fn note_tips(checkpoint: &Checkpoint, commands: &Commands) -> bool {
    let tips = commands.list.iter().filter(|it| !it.new.is_null()).map(|it| it.new.to_string());
    let noted = checkpoint
        .call_launcher(Call::Pushing(Commits { tips: tips.collect(), known: String::new() }));
    noted.is_ok_and(|(reply, ..)| reply.result.is_none())
}

/// Logs a refusal that no permit lifts.
fn refuse(
    checkpoint: &Checkpoint,
    requester: &Requester<'_>,
    commands: &Commands,
    error: &PushError,
) -> git_passage::Refusal {
    let reason = printable(&format!("is refused, since {error}"));
    let name = commands.list.first().map_or("refs/*", |command| &command.name);
    let floor = Floor { gate: "push".into(), reason: reason.clone(), before_policy: true };
    let logged = Ask { floor: Some(floor), no_outcome: true, ..ask(requester, name, "force") };
    drop(checkpoint.bus.decide(vec![logged]));
    reported(commands, format!("the push {reason}"))
}

fn reported(commands: &Commands, sentence: String) -> git_passage::Refusal {
    git_passage::Refusal { report: commands.report(&sentence).unwrap_or_default(), sentence }
}
