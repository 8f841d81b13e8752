//! `chmod`. bashkit's has no `-R`, and ignores the umask.

use std::io;

use rustix::fs::FileType;

use super::{for_each_operand, join_path};
use crate::escape;
use crate::files::{is_folder, kind};
use crate::job::Job;
use crate::options::Options;

pub fn chmod(job: &Job, args: &[String]) -> io::Result<i32> {
    // A mode such as `-x` looks like an option.
    let is_mode = |word: &String| apply_mode(word, 0, false, 0).is_some() && word != "--";
    let at = args.iter().position(is_mode).ok_or_else(|| io::Error::other("invalid mode"))?;
    let mut args = args.to_vec();
    let mode = args.remove(at);
    let parsed = Options::parse(&args, "", &["--recursive:R"])?.allow_only("R")?;
    if parsed.operands.is_empty() {
        return Err(io::Error::other("missing operand"));
    }
    change(job, &mode, &parsed.operands, parsed.has("R"))
}

fn change(job: &Job, mode: &str, words: &[String], is_recursive: bool) -> io::Result<i32> {
    let files = job.files();
    let mut status = 0;
    let failed = for_each_operand(job, "chmod: cannot change", words, |word| {
        let (path, found) = files.find(&job.path(word), true)?;
        let new = apply_mode(mode, found.mode & 0o7777, is_folder(&found), job.umask);
        files.set_mode(&path, new.unwrap_or(found.mode))?;
        if is_recursive && is_folder(&found) {
            let entries =
                files.list(&path)?.into_iter().filter(|it| kind(&it.1) != FileType::Symlink);
            let children: Vec<_> = entries.map(|it| join_path(word, &escape::word(it.0))).collect();
            status |= change(job, mode, &children, true)?;
        }
        Ok(())
    })?;
    Ok(status | failed)
}

/// Applies an octal or symbolic mode, such as `755` or `u+x,go-w`. Returns `None` if `text` is
/// neither.
pub fn apply_mode(text: &str, mut mode: u32, is_folder: bool, umask: u32) -> Option<u32> {
    if text.starts_with(|c: char| c.is_ascii_digit()) {
        return u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777);
    }
    for clause in text.split(',') {
        let (who, mut actions) = clause.split_at(clause.find(['+', '-', '='])?);
        let classes = [('u', 0o4700), ('g', 0o2070), ('o', 0o1007), ('a', 0o7777)];
        let class = |letter| classes.iter().find(|it| it.0 == letter).map(|it| it.1);
        let named = who.chars().try_fold(0, |all, letter| Some(all | class(letter)?))?;
        while let Some((operator, rest)) = actions.split_at_checked(1) {
            let letters;
            (letters, actions) = rest.split_at(rest.find(['+', '-', '=']).unwrap_or(rest.len()));
            let bit = |letter| match letter {
                'r' => Some(0o444),
                'w' => Some(0o222),
                'x' => Some(0o111),
                'X' => Some(if is_folder || mode & 0o111 != 0 { 0o111 } else { 0 }),
                's' => Some(0o6000),
                't' => Some(0o1000),
                'u' => Some((mode >> 6 & 7) * 0o111),
                'g' => Some((mode >> 3 & 7) * 0o111),
                'o' => Some((mode & 7) * 0o111),
                _ => None,
            };
            let bits = letters.chars().try_fold(0, |all, letter| Some(all | bit(letter)?))?;
            let bits = bits & if named == 0 { !umask } else { named };
            mode = match operator {
                "+" => mode | bits,
                "-" => mode & !bits,
                _ if named == 0 => bits,
                _ => mode & !named | bits,
            };
        }
    }
    Some(mode)
}
