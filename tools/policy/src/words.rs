//! Describes a request in words, as a scenario would write it. The text is an agent's, and must
//! still be escaped for a terminal.

use bulkhead_policy::quoting::quote_path;
use bulkhead_policy::subject::{Subject, clip};
use bulkhead_proto::v1::ask::Input;
use bulkhead_proto::v1::{Ask, FileOperation};

pub const FILE_VERBS: [(&str, FileOperation); 13] = [
    ("read", FileOperation::ReadContent),
    ("stat", FileOperation::ReadMetadata),
    ("list", FileOperation::Enumerate),
    ("readlink", FileOperation::ReadLink),
    ("cd", FileOperation::ChangeDir),
    ("access", FileOperation::Exec),
    ("write", FileOperation::WriteContent),
    ("mkdir", FileOperation::CreateDir),
    ("chmod", FileOperation::SetPermissions),
    ("symlink", FileOperation::Symlink),
    ("delete", FileOperation::RemoveFile),
    ("rmdir", FileOperation::RemoveDir),
    ("move", FileOperation::Rename),
];

/// These are the decider's own words, except that each file operation has a verb of its own.
pub fn of(ask: &Ask, subject: &Subject) -> String {
    let Some(Input::File(file)) = &ask.input else {
        return bulkhead_policy::words::of(ask, subject);
    };
    let verb = FILE_VERBS.iter().find(|(_, operation)| *operation == file.operation());
    clip(&format!("{} {}", verb.map_or("use", |(verb, _)| verb), quote_path(&subject.resource)))
}
