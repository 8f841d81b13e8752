//! The operator's account, as the box has it. Java, ssh and others take their home from there, and not from `HOME`.

use std::path::Path;

use bulkhead_proto::text::as_text;
use nix::unistd::{Gid, Group, Uid, User};

use crate::host_files::{read_text, variable};

pub struct Account {
    pub name: String,
    /// The texts of the box's `/etc/passwd` and `/etc/group`.
    pub passwd: String,
    pub group: String,
}

impl Account {
    /// The account may come from a directory service, which the box cannot ask. Its home is `home`.
    pub(crate) fn of_the_operator(home: &Path) -> Self {
        let (uid, gid) = (Uid::effective(), Gid::effective());
        let user = User::from_uid(uid).ok().flatten();
        let field = |text: String| text.replace([':', '\n'], "_");
        let name = field(
            user.as_ref()
                .map(|it| it.name.clone())
                .or_else(|| variable("USER"))
                .unwrap_or_else(|| "user".into()),
        );
        let (full_name, shell) = user.map_or((String::new(), "/bin/sh".into()), |it| {
            (it.gecos.to_string_lossy().into(), as_text(it.shell))
        });
        // `id` prints the number of a group that has no name.
        let group =
            Group::from_gid(gid).ok().flatten().map_or(gid.to_string(), |it| field(it.name));
        let [full_name, home, shell] = [full_name, as_text(home), shell].map(field);
        Self {
            passwd: with_entry(
                "/etc/passwd",
                uid.as_raw(),
                &format!("{name}:x:{uid}:{gid}:{full_name}:{home}:{shell}"),
            ),
            group: with_entry("/etc/group", gid.as_raw(), &format!("{group}:x:{gid}:")),
            name,
        }
    }
}

/// The host's file, with this entry in place of any that has the id.
fn with_entry(path: &str, id: u32, entry: &str) -> String {
    let text = read_text(path.as_ref()).unwrap_or_default();
    let others = text.lines().filter(|line| line.split(':').nth(2) != Some(&id.to_string()));
    [entry].into_iter().chain(others).flat_map(|line| [line, "\n"]).collect()
}
