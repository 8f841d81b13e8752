//! `touch`. The host's own reads a given time, since it knows the time zone and the forms that its users write.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bulkhead_proto::v1::file_call::Purpose;

use super::{file_path, for_each_operand, host};
use crate::escape;
use crate::job::Job;
use crate::notice::{self, unsupported};
use crate::options::Options;

pub fn touch(job: &Job, args: &[String]) -> io::Result<i32> {
    let parsed = Options::parse(args, "drt", &["--date:d", "--no-create:c", "--reference:r"])?;
    let parsed = parsed.allow_only("cdfmrt")?;
    if parsed.operands.is_empty() {
        return Err(io::Error::other("missing file operand"));
    } else if parsed.operands.iter().any(|word| word == "-")
        || (parsed.has("r") && parsed.has("dt"))
    {
        return Err(unsupported("`-`, or -r with another time,"));
    }
    let files = job.files();
    let given = match parsed.last("drt") {
        None => None,
        Some(("r", word)) => {
            let found = files.stat(&job.path(word), true);
            let found = found
                .map_err(|error| io::Error::other(format!("{word}: {}", notice::reason(&error))))?;
            Some((found.modified_seconds, found.modified_nanoseconds))
        }
        Some((option, time)) => {
            let stamp = tempfile::NamedTempFile::new()?;
            let args = [format!("-{option}"), time.into(), escape::word(stamp.path())];
            match host::run(job, "touch", &args, Path::new("/"))? {
                0 => {}
                status => return Ok(status),
            }
            let found = stamp.as_file().metadata()?;
            Some((found.mtime(), found.mtime_nsec() as u32))
        }
    };
    for_each_operand(job, "touch: cannot touch", &parsed.operands, |word| {
        match files.quietly().stat(&job.path(word), true) {
            Ok(_) => {}
            Err(error) if parsed.has("c") && error.kind() == io::ErrorKind::NotFound => {
                return Ok(());
            }
            Err(error) => {
                files.open(&file_path(job, word)?, Purpose::Append, 0o666)?;
                if given.is_none() && error.kind() == io::ErrorKind::NotFound {
                    return Ok(());
                }
            }
        }
        let now = chrono::Utc::now();
        let (seconds, nanoseconds) =
            given.unwrap_or((now.timestamp(), now.timestamp_subsec_nanos()));
        files.set_time(&job.path(word), seconds, nanoseconds)
    })
}
