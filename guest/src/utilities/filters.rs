//! Finds the files on the command line of a host's utility, so that [`super::staging`] can feed them to it.
//!
//! The table lists GNU's options and BSD's together, and the program rejects those that it lacks. Any other option is
//! refused, since it might name a file or a program.

use std::io;
use std::path::Path;

use super::staging::Staging;
use super::streams::source;
use super::{diff, host};
use crate::escape;
use crate::files::read_whole;
use crate::job::Job;
use crate::notice::{self, unsupported};

/// What a word of the command line is to the program.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Text,
    Input,
    Output,
    Updated,
    /// A list of checksums, which names more files.
    Checklist,
}
use Role::{Checklist, Input, Output, Text, Updated};

/// A Mac's `base64` takes its files as options, and GNU's `-i` takes no value.
const BASE64: &str = if cfg!(target_os = "macos") { "Ddb:i<o>w:" } else { "diw:" };

/// Each row has the utilities' names, the roles of their operands, their letters and their long options. The last role
/// repeats. After an option, `:` stands for a value, `?` for one that can only be attached, `<` for a file that is read
/// and `>` for one that is written. `#` stands for the digits.
#[rustfmt::skip]
const TABLE: &[(&str, &[Role], &str, &str)] = &[
    ("b2sum cksum md5sum sha1sum sha224sum sha256sum sha384sum sha512sum shasum sum", &[Input], "0Ua:bcl:o:qrstwz",
        "algorithm: binary check ignore-missing length: quiet status strict sysv tag text untagged warn zero"),
    ("base32 basenc", &[Input], "diw:",
        "base16 base2lsbf base2msbf base32 base32hex base64 base64url decode ignore-garbage wrap: z85"),
    ("base64", &[Input], BASE64, "break: decode ignore-garbage input< output> wrap:"),
    ("cat", &[Input], "AETbelnstuv",
        "number number-nonblank show-all show-ends show-nonprinting show-tabs squeeze-blank"),
    ("cmp", &[Input, Input, Text], "bi:ln:sxz", "bytes: ignore-initial: print-bytes quiet silent verbose"),
    ("column", &[Input], "JLN:R:c:el:o:s:tx",
        "fillrows json output-separator: output-width: separator: table table-columns: table-right:"),
    ("comm", &[Input], "123iz", "check-order nocheck-order output-delimiter: total zero-terminated"),
    ("cut", &[Input], "b:c:d:f:nswz",
        "bytes: characters: complement delimiter: fields: only-delimited output-delimiter: zero-terminated"),
    ("dd", &[Text], "", ""),
    ("diff", &[Input], "#BC:D:EF:I:L:NTU:W:Zabcdeinpqrstuwx:y",
        "brief changed-group-format: color context exclude: expand-tabs ignore-all-space ignore-blank-lines \
         ignore-case ignore-matching-lines: ignore-space-change ignore-tab-expansion ignore-trailing-space label: \
         left-column line-format: minimal new-file new-group-format: new-line-format: normal old-group-format: \
         old-line-format: recursive report-identical-files show-c-function side-by-side strip-trailing-cr \
         suppress-common-lines text unchanged-group-format: unchanged-line-format: unified width:"),
    ("expand unexpand", &[Input], "#ait:", "all first-only initial tabs:"),
    ("fmt", &[Input], "#cg:mnp?st?uw:", "crown-margin goal: prefix: split-only uniform-spacing width:"),
    ("fold", &[Input], "#bsw:", "bytes spaces width:"),
    ("hexdump", &[Input], "Cbcde:f<n:os:vx", "canonical format: length: no-squeezing skip:"),
    ("join", &[Input], "1:2:a:e:ij:o:t:v:z", "check-order header ignore-case nocheck-order zero-terminated"),
    ("jq", &[Text, Input], "CMRSVacefhjnrs",
        "arg: argjson: args ascii-output color-output compact-output exit-status from-file indent: join-output \
         jsonargs monochrome-output null-input raw-input raw-output raw-output0 rawfile: seq slurp slurpfile: \
         sort-keys stream stream-errors tab unbuffered"),
    ("nl", &[Input], "b:d:f:h:i:l:n:ps:v:w:",
        "body-numbering: line-increment: number-format: number-separator: number-width: starting-line-number:"),
    ("od", &[Input], "A:BDFHILN:OS:Xabcdefhij:lost:vw?x",
        "address-radix: endian: format: output-duplicates read-bytes: skip-bytes: strings width"),
    ("paste", &[Input], "d:sz", "delimiters: serial zero-terminated"),
    ("rev tsort", &[Input], "", ""),
    ("shuf", &[Input], "ei:n:o>rz", "echo head-count: input-range: output> random-source< repeat zero-terminated"),
    ("sort", &[Input], "CMRS:T:Vbcdfghik:mno>rst:uz",
        "buffer-size: check debug dictionary-order field-separator: general-numeric-sort human-numeric-sort \
         ignore-case ignore-leading-blanks ignore-nonprinting key: merge month-sort numeric-sort output> parallel: \
         random-sort random-source< reverse sort: stable unique version-sort zero-terminated"),
    ("split", &[Input, Output, Text], "#C:a:b:del:n:p:t:ux",
        "additional-suffix: bytes: elide-empty-files hex-suffixes line-bytes: lines: number: numeric-suffixes \
         separator: suffix-length: verbose"),
    ("strings", &[Input], "#ae:fn:ot:w", "all bytes: encoding: print-file-name radix:"),
    ("tac", &[Input], "brs:", "before regex separator:"),
    ("tail", &[Input], "#b:c:n:qrvz", "bytes: lines: quiet silent verbose zero-terminated"),
    ("truncate", &[Updated], "cr<s:", "no-create reference< size:"),
    ("uniq", &[Input, Output, Text], "#Dcdf:is:uw:z",
        "all-repeated check-chars: count group ignore-case repeated skip-chars: skip-fields: unique zero-terminated"),
    ("wc", &[Input], "Lclmw", "bytes chars lines max-line-length total: words"),
    ("xxd", &[Input, Output, Text], "CEabc:deg:il:n:o:p?r?s:u", ""),
];

pub fn names() -> impl Iterator<Item = &'static str> {
    TABLE.iter().flat_map(|(names, ..)| names.split(' '))
}

/// A word of the command line. `start` is an option that is attached to `value`, such as `-o` or `if=`.
struct Word {
    start: String,
    value: String,
    role: Role,
}

#[derive(Default)]
struct CommandLine {
    words: Vec<Word>,
    /// Each option with its dashes, and its value.
    options: Vec<(String, String)>,
    /// Where the operands are among the words.
    operands: Vec<usize>,
}

impl CommandLine {
    fn parse(args: &[String], letters: &str, longs: &str) -> io::Result<Self> {
        let mut line = Self::default();
        let mut args = args.iter();
        let mut has_options = true;
        while let Some(word) = args.next() {
            if !has_options || word == "-" || !word.starts_with('-') {
                line.push_operand(word);
                continue;
            } else if word == "--" {
                has_options = false;
                line.push("", word, Text);
                continue;
            }
            let (option, mark, attached) = if word.starts_with("--") {
                long_option(word, longs)?
            } else {
                line.last_letter(word, letters)?
            };
            let role = match mark {
                Some('<') => Input,
                Some('>') => Output,
                _ => Text,
            };
            let mut value = attached.unwrap_or_default();
            line.push(
                word.strip_suffix(value).unwrap_or(word),
                value,
                if attached.is_some() { role } else { Text },
            );
            if attached.is_none() && matches!(mark, Some(':' | '<' | '>')) {
                value = args
                    .next()
                    .inspect(|next| line.push("", next, role))
                    .map_or("", String::as_str);
            }
            // These options of `jq` take a variable's name first.
            if matches!(&*option, "--arg" | "--argjson" | "--rawfile" | "--slurpfile")
                && let Some(second) = args.next()
            {
                line.push("", second, if option.ends_with("file") { Input } else { Text });
            }
            line.options.push((option, value.into()));
        }
        Ok(line)
    }

    /// Notes the flags in a group such as `-ruo`. Returns the last option, its mark and any attached value.
    fn last_letter<'w>(&mut self, word: &'w str, letters: &str) -> io::Result<Parsed<'w>> {
        let mut rest = word.chars();
        rest.next();
        loop {
            let letter = rest.next().unwrap_or('-');
            let option = format!("-{letter}");
            let listed =
                if letter.is_ascii_digit() && letters.contains('#') { '#' } else { letter };
            let after = letters.split_once(listed).filter(|_| letter.is_ascii_alphanumeric());
            let (_, after) = after.ok_or_else(|| refusal(&option))?;
            let mark = after.chars().next().filter(|mark| ":?<>".contains(*mark));
            if mark.is_some() || rest.as_str().is_empty() {
                return Ok((option, mark, Some(rest.as_str()).filter(|value| !value.is_empty())));
            }
            self.options.push((option, String::new()));
        }
    }

    fn push(&mut self, start: &str, value: &str, role: Role) {
        self.words.push(Word { start: start.into(), value: value.into(), role });
    }

    fn push_operand(&mut self, word: &str) {
        self.operands.push(self.words.len());
        self.push("", word, Text);
    }

    fn has(&self, any: &[&str]) -> bool {
        self.options.iter().any(|(option, _)| any.contains(&option.as_str()))
    }

    fn operand_values(&self) -> impl Iterator<Item = &str> {
        self.operands.iter().filter_map(|at| self.words.get(*at)).map(|word| word.value.as_str())
    }

    fn operands_mut(&mut self) -> impl Iterator<Item = &mut Word> {
        let words = self.words.iter_mut().enumerate();
        words.filter(|(at, _)| self.operands.binary_search(at).is_ok()).map(|(_, word)| word)
    }

    /// Gives each operand its role, which is the table's unless an option changes it.
    fn assign_roles(&mut self, name: &str, usual: &[Role]) -> io::Result<()> {
        let roles: &[Role] = match name {
            "jq" if self.has(&["-f", "--from-file"]) => &[Input],
            "shuf" if self.has(&["-e", "--echo"]) => &[Text],
            "xxd" if self.has(&["-r"]) => &[Input, Updated, Text],
            _ if name.ends_with("sum") && self.has(&["-c", "--check"]) => &[Checklist],
            _ => usual,
        };
        // These defaults are spelled out so that they are staged too.
        let defaults: &[&str] = match (name, roles) {
            ("split", _) => &["-", "x"],
            (_, [Checklist]) => &["-"],
            _ => &[],
        };
        defaults.iter().skip(self.operands.len()).for_each(|word| self.push_operand(word));
        for (index, word) in self.operands_mut().enumerate() {
            word.role = *roles.get(index).or(roles.last()).unwrap_or(&Text);
        }
        match name {
            "dd" => self.find_files_of_dd(),
            "jq" => self.leave_arguments_of_jq(),
            "xxd" => self.check_xxd()?,
            _ => {}
        }
        Ok(())
    }

    fn find_files_of_dd(&mut self) {
        let keeps_content = self.operand_values().any(|word| {
            let (key, value) = word.split_once('=').unwrap_or_default();
            let flags = ["append", "excl", "nocreat", "notrunc"];
            key.ends_with("seek")
                || (matches!(key, "conv" | "oflag")
                    && value.split(',').any(|it| flags.contains(&it)))
        });
        for word in self.operands_mut() {
            for (start, role) in
                [("if=", Input), ("of=", if keeps_content { Updated } else { Output })]
            {
                if let Some(file) = word.value.strip_prefix(start).filter(|_| word.role == Text) {
                    *word = Word { start: start.into(), value: file.into(), role };
                }
            }
        }
    }

    /// The operands that follow `--args` and the program are not files.
    fn leave_arguments_of_jq(&mut self) {
        let is_args = |word: &Word| matches!(&*word.start, "--args" | "--jsonargs");
        let Some(from) = self.words.iter().position(is_args) else { return };
        let before = self.operands.iter().filter(|at| **at < from).count();
        self.operands_mut().skip(before.max(1)).for_each(|word| word.role = Text);
    }

    /// `xxd` has long options with one dash, and with `-i` it makes a variable's name of its file's.
    fn check_xxd(&self) -> io::Result<()> {
        let is_spelled_out = |word: &&Word| {
            word.start.ends_with(['c', 'g', 'l', 'n', 'o', 's'])
                && word.value.starts_with(char::is_alphabetic)
        };
        if let Some(word) = self.words.iter().find(is_spelled_out) {
            return Err(refusal(&format!("{}{}", word.start, word.value)));
        }
        let is_prefixed = |word: &str| word.starts_with('/') || word.contains("..");
        if self.has(&["-i"]) && self.operand_values().next().is_some_and(is_prefixed) {
            return Err(unsupported("-i with an absolute path or `..`"));
        }
        Ok(())
    }

    fn args(&self) -> Vec<String> {
        self.words.iter().map(|word| format!("{}{}", word.start, word.value)).collect()
    }
}

/// An option with its dashes, its mark in the table, and its value if that is attached.
type Parsed<'w> = (String, Option<char>, Option<&'w str>);

fn long_option<'w>(word: &'w str, longs: &str) -> io::Result<Parsed<'w>> {
    let (option, attached) = word.split_once('=').unzip();
    let option = option.unwrap_or(word);
    let name = option.get(2..).unwrap_or_default();
    let marks = longs
        .split_whitespace()
        .chain(["help", "version"])
        .filter_map(|long| long.strip_prefix(name));
    let mark = marks.into_iter().find(|mark| matches!(*mark, "" | ":" | "<" | ">"));
    Ok((option.into(), mark.ok_or_else(|| refusal(option))?.chars().next(), attached))
}

fn refusal(option: &str) -> io::Error {
    unsupported(&format!("the option {option}"))
}

pub fn run(job: &Job, name: &str, args: &[String]) -> io::Result<i32> {
    let row = TABLE.iter().find(|(names, ..)| names.split(' ').any(|it| it == name));
    let &(_, roles, letters, longs) = row.ok_or_else(|| unsupported(name))?;
    let mut line = CommandLine::parse(args, letters, longs)?;
    line.assign_roles(name, roles)?;
    if line.has(&["--help", "--version"]) || line.words.iter().all(|word| word.role == Text) {
        return host::run(job, name, args, Path::new("/"));
    }
    let mut staging = Staging::new(job)?;
    let mut least_status = 0;
    if name == "diff" && line.operands.len() == 2 {
        let pair: Vec<String> = line.operand_values().map(str::to_owned).collect();
        let Some((staged, status)) = diff::stage(job, &mut staging, &pair, &line.options)? else {
            return Ok(diff::TROUBLE);
        };
        least_status = status;
        for (word, value) in line.operands_mut().zip(staged) {
            *word = Word { start: String::new(), value, role: Text };
        }
    }
    for word in &mut line.words {
        word.value = match word.role {
            Text => continue,
            Input => staging.input(&word.value)?,
            Output => staging.output(&word.value)?,
            Updated => staging.updated(&word.value)?,
            Checklist => stage_checklist(job, &mut staging, &word.value)?,
        };
    }
    Ok(staging.run(name, &line.args())?.max(least_status))
}

/// Copies each file that a list of checksums names, and gives the program a list that names the copies.
fn stage_checklist(job: &Job, staging: &mut Staging<'_>, word: &str) -> io::Result<String> {
    let list = source(job, word).and_then(read_whole);
    let list =
        list.map_err(|error| io::Error::other(format!("{word}: {}", notice::reason(&error))))?;
    let mut rewritten = String::new();
    for line in escape::encode(&list).split_inclusive('\n') {
        if line.trim_start().starts_with('\\') {
            return Err(unsupported("an escaped name in a list of checksums"));
        }
        match split_at_name(line) {
            Some([before, name, after]) => rewritten.extend([before, &staging.input(name)?, after]),
            None => rewritten += line,
        }
    }
    staging.substitute(word, &escape::decode(rewritten))
}

/// Cuts a line such as `0a1b  NAME` or `MD5 (NAME) = 0a1b` before and after its name.
fn split_at_name(line: &str) -> Option<[&str; 3]> {
    let (first, rest) = line.trim_start().split_once([' ', '\t'])?;
    let (name, length) = if first.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        let name = rest.strip_prefix([' ', '*']).unwrap_or(rest);
        (name, name.trim_end_matches(['\r', '\n']).len())
    } else {
        let name = rest.strip_prefix('(')?;
        (name, name.rfind(") = ")?)
    };
    let (middle, after) = name.split_at_checked(length)?;
    Some([line.strip_suffix(name)?, middle, after])
}
