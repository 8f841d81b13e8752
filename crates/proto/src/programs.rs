//! The programs that raise `shell:exec`. The shell checkpoint names them, and the decider checks rules
//! against them.

pub const SHELLS: &[&str] = &["bash", "dash", "sh", "zsh"];

/// The programs that raise `shell:exec` when they lie in a system folder. docs/commands.md lists them.
#[rustfmt::skip]
pub const UTILITIES: &[&str] = &[
    // coreutils
    "[", "arch", "b2sum", "base32", "base64", "basename", "basenc", "cat", "chcon", "chgrp", "chmod",
    "chown", "chroot", "cksum", "comm", "cp", "csplit", "cut", "date", "dd", "df", "dir", "dircolors",
    "dirname", "du", "echo", "env", "expand", "expr", "factor", "false", "fmt", "fold", "groups",
    "head", "hostid", "id", "install", "join", "link", "ln", "logname", "ls", "md5sum", "mkdir",
    "mkfifo", "mknod", "mktemp", "mv", "nice", "nl", "nohup", "nproc", "numfmt", "od", "paste",
    "pathchk", "pinky", "pr", "printenv", "printf", "ptx", "pwd", "readlink", "realpath", "rm",
    "rmdir", "runcon", "seq", "sha1sum", "sha224sum", "sha256sum", "sha384sum", "sha512sum", "shred",
    "shuf", "sleep", "sort", "split", "stat", "stdbuf", "stty", "sum", "sync", "tac", "tail", "tee",
    "test", "timeout", "touch", "tr", "true", "truncate", "tsort", "tty", "uname", "unexpand", "uniq",
    "unlink", "users", "vdir", "wc", "who", "whoami", "yes",
    // findutils, diffutils and the text tools
    "find", "xargs", "cmp", "diff", "diff3", "sdiff", "grep", "egrep", "fgrep", "sed", "awk", "gawk",
    "mawk", "nawk", "patch", "rg", "jq", "ugrep", "bfs",
    // archives and transfers
    "tar", "gzip", "gunzip", "zcat", "curl",
    // interpreters that Strands Box's shell has built in
    "lua", "python", "python3",
];

/// Whether `--debugger` takes this as a program's name. A person may paste it, so it must need no quoting.
pub fn is_plain_name(name: &str) -> bool {
    name.len() <= 64
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._+-".contains(c))
}
