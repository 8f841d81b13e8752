//! Runs a script's command as a job, with the descriptors that its process has.

use std::fs::{File, Permissions};
use std::io::{self, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use tempfile::NamedTempFile;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::watch;

use super::Shell;
use super::bridge::{Drain, RunningCommand, output_pipe};
use super::stream::Stream;
use crate::files::{read_whole, substitution};
use crate::job::Job;
use crate::notice;

/// A pipe from a command, and where its content goes.
type Relay = Option<(Receiver, Arc<Stream>)>;

/// Runs the command for the process `id`, and returns its status.
pub async fn run(shell: &Shell, id: i64, mut command: RunningCommand) -> io::Result<i32> {
    shell.with(id, |process| process.spare_bytes = 0)?;
    let written = copy_descriptors(shell, id, &mut command).await?;
    let job = &mut command.job;
    job.stdin = match shell.stream(id, 0).and_then(|stream| stream.reader()) {
        Ok(file) => file,
        Err(error) if error.raw_os_error() == Some(rustix::io::Errno::BADF.raw_os_error()) => {
            File::options().write(true).open("/dev/null")?.into()
        }
        Err(error) => return Err(error),
    };
    let (out, err) = (shell.stream(id, 1).ok(), shell.stream(id, 2).ok());
    // One pipe keeps the order of two outputs that lead to one place.
    let is_joined = out.as_ref().zip(err.as_ref()).is_some_and(|(a, b)| Arc::ptr_eq(a, b));
    let (out_relay, mut err_relay);
    (job.stdout, out_relay) = output(out)?;
    (job.stderr, err_relay) = (job.stdout.clone(), None);
    if !is_joined {
        (job.stderr, err_relay) = output(err)?;
    }
    let (end, ended) = watch::channel(false);
    let status = async {
        let status = command.run().await;
        end.send_replace(true);
        status
    };
    let (status, out, err) = tokio::join!(
        biased;
        status,
        relay(&shell.job, out_relay, ended.clone()),
        relay(&shell.job, err_relay, ended),
    );
    for (copy, stream) in written {
        copy.as_file().rewind()?;
        stream.write(&shell.job, &read_whole(copy.as_file())?).await?;
    }
    match out.and(err) {
        // The command has met the same error, and its status already reflects that.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(io::Error::other(format!("write error: {}", notice::reason(&error))))
        }
        _ => status,
    }
}

/// Returns the file that a command writes to. For a closed descriptor it takes no writes.
fn output(stream: Option<Arc<Stream>>) -> io::Result<(Arc<File>, Relay)> {
    let Some(stream) = stream else { return Ok((File::open("/dev/null")?.into(), None)) };
    if let Stream::Shared(file) = &*stream {
        return Ok((file.clone(), None));
    }
    let (writer, reader) = output_pipe()?;
    Ok((writer, Some((reader, stream))))
}

async fn relay(job: &Job, relay: Relay, ended: watch::Receiver<bool>) -> io::Result<()> {
    let Some((pipe, stream)) = relay else { return Ok(()) };
    let mut drain = Drain::new(pipe, ended);
    loop {
        match drain.next().await? {
            [] => return Ok(()),
            chunk => stream.write(job, chunk).await?,
        }
    }
}

/// A command gets only three descriptors, so each other that an argument names as `/dev/fd/N` is
/// replaced by a temporary file. Returns those whose content must be passed on afterwards.
async fn copy_descriptors(
    shell: &Shell,
    id: i64,
    command: &mut RunningCommand,
) -> io::Result<Vec<(Arc<NamedTempFile>, Arc<Stream>)>> {
    let mut written = Vec::new();
    for named in command.args.iter().filter_map(|word| word.get(word.rfind("/dev/fd/")?..)) {
        let Some(number) = substitution(named.as_ref()) else { continue };
        let Ok(stream) = shell.stream(id, number) else { continue };
        let copy = Arc::new(NamedTempFile::new()?);
        let is_readable = |file: &Arc<File>| {
            let flags = rustix::fs::fcntl_getfl(&**file);
            flags.is_ok_and(|flags| !flags.contains(rustix::fs::OFlags::WRONLY))
        };
        match stream.reader().ok().filter(is_readable) {
            Some(stdin) => {
                let job = Job { stdin, ..shell.job.clone() };
                let bytes = tokio::task::spawn_blocking(move || read_whole(job.input())).await??;
                copy.reopen()?.write_all(&bytes)?;
            }
            None => {
                // A command that reads it must fail, and not take the file to be empty.
                copy.as_file().set_permissions(Permissions::from_mode(0o200))?;
                written.push((copy.clone(), stream));
            }
        }
        command.job.substitutions.insert(number, copy);
    }
    Ok(written)
}
