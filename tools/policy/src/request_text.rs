//! Reads a request that is written in words, such as `run git push` or `POST pay.example.com with fields.amount=500`.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use bulkhead_policy::action::{Action, FieldKind, PlainAction, PlainInput, TOOL_CALL};
use bulkhead_policy::request::{file_operation, is_caller};
use bulkhead_policy::vocabulary::Vocabulary;
use bulkhead_proto::programs::{SHELLS, UTILITIES};
use bulkhead_proto::subcommand;
use bulkhead_proto::text::as_text;
use bulkhead_proto::v1::ask::Input;
use bulkhead_proto::v1::{
    Ask, CommandInput, ConnectInput, Ending, FileInput, FileOperation, Findings, HttpInput,
    McpInput, Outcome, PythonInput, Score, http_input,
};
use bulkhead_scanner::{Kind, Scan};
use url::{Host, Url};

use super::recording::{action_of, success};
use super::words::FILE_VERBS;

const OTHER_VERBS: [&str; 5] = ["run", "python", "connect", "call", "mcp"];
const DETAILS: [&str; 16] = [
    "approved",
    "body_bytes",
    "cached_tokens",
    "caller",
    "cost_micros",
    "cwd",
    "failed",
    "findings",
    "input_tokens",
    "ip",
    "ip4",
    "ip6",
    "model",
    "output_tokens",
    "program_path",
    "status",
];
/// This address is reserved for documentation, and so is in no rule by accident.
const SOME_ADDRESS: &str = "203.0.113.1";

/// Where a request is imagined.
pub struct Scene<'a> {
    pub vocabulary: &'a Vocabulary,
    pub workspace: &'a Path,
    /// Programs and links are looked up on this machine. A scenario must mean the same on any.
    pub is_real: bool,
}

pub struct Operation {
    /// In the order in which a checkpoint would ask. Each inner list is decided in one turn.
    pub turns: Vec<Vec<Ask>>,
    /// How the last turn ends, if it passes.
    pub outcome: Outcome,
    pub is_approved: bool,
}

/// What follows `with`. Each is taken out as it is used.
struct Details(BTreeMap<String, String>);

impl Scene<'_> {
    pub fn read(&self, words: &[String]) -> Result<Operation, String> {
        let (words, mut details) = Details::split(words);
        let is_detail = |word: &str| DETAILS.contains(&word.split('=').next().unwrap_or_default());
        let is_stray =
            |pair: &&[String]| matches!(pair, [with, name] if with == "with" && is_detail(name));
        if let Some([_, name]) = words.windows(2).find(is_stray) {
            return Err(format!(
                "each word after `with` is NAME=VALUE, with no spaces; look at `{name}` and what follows it"
            ));
        }
        let (verb, rest) = words.split_first().ok_or("there is no request before `with`")?;
        let mut outcome = Outcome::default();
        let mut turns = match (verb.as_str(), rest) {
            ("move", [old, new]) => vec![self.rename(old, new)],
            ("move", _) => return Err("`move` takes the old path and the new".into()),
            ("run", [program, args @ ..]) => vec![vec![self.command(program, args, &mut details)]],
            ("python", args) => vec![vec![self.python(args)]],
            ("connect", [server]) => self.connection(&url(server)?, &mut details),
            ("call", [server, tool, arguments @ ..]) if arguments.len() <= 1 => {
                vec![vec![self.mcp(server, TOOL_CALL, Some(tool), arguments.first())?]]
            }
            ("mcp", [server, method, item @ ..]) if item.len() <= 1 => {
                vec![vec![self.mcp(server, method, item.first(), None)?]]
            }
            (method, [target]) if is_method(method) => {
                self.http(method, &url(target)?, &mut details)?
            }
            (verb, rest) => {
                let plain = Action::named(verb).and_then(|action| Some((action, action.plain()?)));
                match (plain, FILE_VERBS.iter().find(|(name, _)| *name == verb), rest) {
                    (Some((action, plain)), ..) => vec![vec![self.plain(action, plain, rest)?]],
                    (_, Some((_, operation)), [path]) => vec![vec![self.file(*operation, path)]],
                    _ => return Err(usage(verb)),
                }
            }
        };
        let last = turns.last().and_then(|turn| turn.last());
        match last.and_then(|ask| action_of(ask, self.vocabulary)) {
            Some(action) if action.is_process() => {
                outcome.status = details.number("status")?.or(Some(0))
            }
            Some(Action::HttpRequest) => {
                outcome.status = details.number("status")?.or(Some(200));
                outcome.input_tokens = details.number("input_tokens")?;
                outcome.output_tokens = details.number("output_tokens")?;
                outcome.cached_tokens = details.number("cached_tokens")?;
                outcome.cost_micros = details.number("cost_micros")?;
            }
            _ => {}
        }
        if outcome.status.is_none_or(|_| is_method(verb)) && details.flag("failed")? {
            outcome.set_ending(Ending::Failed);
        }
        let caller = details.0.remove("caller").unwrap_or_else(|| "shell".into());
        if !is_caller(&caller) {
            return Err("a caller is agent, shell, python, tool.<name> or mcp.<name>".into());
        }
        for (number, ask) in turns.iter_mut().flatten().enumerate() {
            ask.id = format!("imagined-{number}");
            ask.caller.clone_from(&caller);
        }
        if let Some(last) = turns.last_mut().and_then(|turn| turn.last_mut()) {
            self.add_signals(last, rest, &mut details)?;
        }
        let is_approved = details.flag("approved")?;
        match details.0.keys().next() {
            Some(name) if DETAILS.contains(&name.as_str()) => {
                Err(format!("`{name}` means nothing for `{verb}`"))
            }
            Some(name) => {
                Err(format!("`{name}` cannot follow `with`; {}", suggest(name, &DETAILS)))
            }
            None => Ok(Operation { turns, outcome, is_approved }),
        }
    }

    /// The findings are those in its words, unless they are given.
    fn add_signals(
        &self,
        ask: &mut Ask,
        words: &[String],
        details: &mut Details,
    ) -> Result<(), String> {
        if matches!(ask.input, Some(Input::Http(_) | Input::Mcp(_))) {
            let mut scan = Scan::new(&[]);
            words.iter().for_each(|word| scan.text(word.as_bytes()));
            let kinds = match details.0.remove("findings") {
                Some(given) => {
                    given.split(',').filter(|kind| !kind.is_empty()).map(String::from).collect()
                }
                None => scan.names(),
            };
            if let Some(kind) = kinds.iter().find(|kind| Kind::named(kind).is_none()) {
                return Err(format!(
                    "`{kind}` is no finding; {}",
                    suggest(kind, &Kind::ALL.map(Kind::name))
                ));
            }
            ask.findings = Some(Findings { kinds });
        }
        for name in details.names_in("scores") {
            let value = details.number(&format!("scores.{name}"))?;
            if self.vocabulary.scores().iter().all(|score| score.name != name) {
                return Err(format!("the config has no `[score.{name}]`"));
            } else if value > Some(100) {
                return Err(format!("`scores.{name}` is from 0 to 100"));
            }
            ask.scores.push(Score { name, value, failure: String::new() });
        }
        Ok(())
    }

    fn file(&self, operation: FileOperation, path: &str) -> Ask {
        // Only the last name is not followed, where the operation is on the name itself.
        let follows = matches!(file_operation(operation), Some((Action::FsRead, _)))
            && operation != FileOperation::ReadLink
            || operation == FileOperation::WriteContent;
        let absolute = self.absolute(path);
        let real = if self.is_real && follows {
            absolute.canonicalize().unwrap_or(absolute)
        } else {
            absolute
        };
        let folder = path.ends_with('/')
            || operation == FileOperation::ChangeDir
            || self.is_real && real.is_dir();
        ask(Input::File(FileInput {
            diverts: true,
            path: as_text(real),
            operation: operation.into(),
            folder,
            ..FileInput::default()
        }))
    }

    fn rename(&self, old: &str, new: &str) -> Vec<Ask> {
        use FileOperation::{ReadContent, Rename, WriteContent};
        let steps = [
            (Rename, old),
            (Rename, new),
            (ReadContent, old),
            (WriteContent, old),
            (WriteContent, new),
        ];
        steps.map(|(operation, path)| self.file(operation, path)).into()
    }

    fn command(&self, program: &str, args: &[String], details: &mut Details) -> Ask {
        let name = ["/usr/bin/", "/bin/"]
            .iter()
            .find_map(|folder| program.strip_prefix(folder))
            .unwrap_or(program);
        let is_utility = UTILITIES.contains(&name) || SHELLS.contains(&name);
        let on_path = || {
            if !self.is_real {
                return None;
            }
            let folders = std::env::var_os("PATH")?;
            std::env::split_paths(&folders).find_map(|folder| folder.join(name).canonicalize().ok())
        };
        let file = match details.0.remove("program_path") {
            Some(path) => Some(self.absolute(&path)),
            None if is_utility => None,
            None if name.contains('/') => Some(self.absolute(name)),
            None => Some(on_path().unwrap_or_else(|| Path::new("/usr/bin").join(name))),
        };
        ask(Input::Command(CommandInput {
            subcommand: subcommand::find(name, name, args).map(String::from),
            program: name.into(),
            args: args.into(),
            cwd: as_text(self.absolute(&details.0.remove("cwd").unwrap_or_default())),
            program_path: file.map(as_text),
            ..CommandInput::default()
        }))
    }

    fn python(&self, args: &[String]) -> Ask {
        let none = PythonInput::default();
        ask(Input::Python(match args {
            [option, code, ..] if option == "-c" => {
                PythonInput { code: Some(code.clone()), ..none }
            }
            [option, module, ..] if option == "-m" => {
                PythonInput { module: Some(module.clone()), ..none }
            }
            [script, ..] if script != "-" => {
                PythonInput { script: Some(as_text(self.absolute(script))), ..none }
            }
            _ => none,
        }))
    }

    /// Any plain action can be written as its name, followed by `FIELD=VALUE` for each field.
    fn plain(
        &self,
        action: Action,
        definition: &'static dyn PlainAction,
        words: &[String],
    ) -> Result<Ask, String> {
        let mut values = Vec::new();
        for word in words {
            let (name, value) = word
                .split_once('=')
                .ok_or_else(|| format!("each word after `{}` is FIELD=VALUE", action.name()))?;
            let Some(&(name, kind)) = definition.fields().iter().find(|(own, _)| *own == name)
            else {
                let known: Vec<_> = definition.fields().iter().map(|(name, _)| *name).collect();
                return Err(format!("`{name}` is no field; {}", suggest(name, &known)));
            };
            let is_path = kind == FieldKind::Path;
            let value = if is_path { as_text(self.absolute(value)) } else { value.into() };
            values.push((name, Some(value)));
        }
        Ok(ask(definition.write(&PlainInput::new(action, definition, values))))
    }

    /// The asks for a connection: first for the host's name, and then for its address.
    fn connection(&self, url: &Url, details: &mut Details) -> Vec<Vec<Ask>> {
        let (host, port) = server(url);
        let own = host.parse::<std::net::IpAddr>().ok().map(|ip| ip.to_string());
        let given = ["ip", "ip4", "ip6"].into_iter().find_map(|name| details.0.remove(name));
        let ip = given.or(own).unwrap_or_else(|| SOME_ADDRESS.into());
        let connect = |ip| ask(Input::Connect(ConnectInput { host: host.clone(), port, ip }));
        vec![
            vec![Ask { intermediate: true, no_outcome: true, ..connect(None) }],
            vec![connect(Some(ip))],
        ]
    }

    fn http(
        &self,
        method: &str,
        url: &Url,
        details: &mut Details,
    ) -> Result<Vec<Vec<Ask>>, String> {
        let mut fields = Vec::new();
        for name in details.names_in("fields") {
            let value = details.number(&format!("fields.{name}"))?.unwrap_or_default();
            let field = http_input::Field { name, value };
            if self.vocabulary.fields_of(std::slice::from_ref(&field)).is_none() {
                return Err(format!("the config has no `[fields.{}]`", field.name));
            }
            fields.push(field);
        }
        let (host, port) = server(url);
        let body_bytes = details.number("body_bytes")?.unwrap_or_default();
        let method = method.into();
        let path = url.path().into();
        let intercepted = url.scheme() == "https";
        let mut turns = self.connection(url, details);
        turns.push(vec![ask(Input::Http(HttpInput {
            host,
            port,
            method,
            path,
            body_bytes,
            intercepted,
            fields,
            model: details.0.remove("model"),
        }))]);
        Ok(turns)
    }

    fn mcp(
        &self,
        server: &str,
        method: &str,
        item: Option<&String>,
        arguments: Option<&String>,
    ) -> Result<Ask, String> {
        if self.vocabulary.namespace(server).is_none() {
            return Err(format!("the config has no `[mcp.{server}]`"));
        }
        if arguments
            .is_some_and(|text| serde_json::from_str::<serde_json::Map<_, _>>(text).is_err())
        {
            return Err(
                "a tool's arguments are a JSON object in single quotes, as in '{\"amount\": 5}'"
                    .into(),
            );
        }
        let of = |kind: &str| if method.starts_with(kind) { item.cloned() } else { None };
        let server = server.into();
        let tool = of("tools/");
        let prompt = of("prompts/");
        let uri = of("resources/");
        Ok(ask(Input::Mcp(McpInput {
            server,
            method: method.into(),
            tool,
            prompt,
            uri,
            arguments: arguments.cloned(),
            request_id: None,
        })))
    }

    fn absolute(&self, path: &str) -> PathBuf {
        let mut absolute = PathBuf::new();
        for part in self
            .workspace
            .join(self.vocabulary.home.expand(path).unwrap_or(path.into()))
            .components()
        {
            match part {
                Component::ParentDir => _ = absolute.pop(),
                part => absolute.push(part),
            }
        }
        absolute
    }
}

impl Operation {
    /// For a step of the turn with this index.
    pub fn outcome_of(&self, turn: usize, ask: &Ask) -> Outcome {
        let mut outcome =
            if turn + 1 == self.turns.len() { self.outcome.clone() } else { Outcome::default() };
        if outcome.ending() == Ending::Unspecified {
            outcome.set_ending(success(ask));
        }
        Outcome { id: ask.id.clone(), ..outcome }
    }
}

impl Details {
    /// A `with` counts only if each word after it has a `=`.
    fn split(words: &[String]) -> (&[String], Self) {
        let pair =
            |word: &String| word.split_once('=').map(|(name, value)| (name.into(), value.into()));
        let split = words.iter().rposition(|word| word == "with").and_then(|at| {
            let (before, after) = words.split_at(at);
            let pairs: BTreeMap<_, _> = after.iter().skip(1).map(pair).collect::<Option<_>>()?;
            (!pairs.is_empty()).then_some((before, Self(pairs)))
        });
        split.unwrap_or((words, Self(BTreeMap::new())))
    }

    /// Of those that are written `group.name`.
    fn names_in(&self, group: &str) -> Vec<String> {
        self.0
            .keys()
            .filter_map(|key| key.strip_prefix(group)?.strip_prefix('.'))
            .map(String::from)
            .collect()
    }

    fn number<T: std::str::FromStr>(&mut self, name: &str) -> Result<Option<T>, String> {
        let parse = |text: String| {
            text.parse().map_err(|_| format!("`{name}` takes a whole number, and has {text:?}"))
        };
        self.0.remove(name).map(parse).transpose()
    }

    fn flag(&mut self, name: &str) -> Result<bool, String> {
        self.0.remove(name).map_or(Ok(false), |text| {
            text.parse().map_err(|_| format!("`{name}` is true or false"))
        })
    }
}

fn ask(input: Input) -> Ask {
    Ask { input: Some(input), ..Ask::default() }
}

fn is_method(word: &str) -> bool {
    !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_uppercase())
}

fn url(text: &str) -> Result<Url, String> {
    let whole = if text.contains("://") { text.into() } else { format!("https://{text}") };
    let url = Url::parse(&whole).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| format!("{text:?} is not a host or a URL, such as example.com:443/path"))
}

fn server(url: &Url) -> (String, u32) {
    let host = match url.host() {
        Some(Host::Ipv6(address)) => address.to_string(),
        _ => url.host_str().unwrap_or_default().trim_end_matches('.').into(),
    };
    (host, url.port_or_known_default().unwrap_or_default().into())
}

fn usage(verb: &str) -> String {
    let verbs: Vec<_> = FILE_VERBS
        .iter()
        .map(|(name, _)| *name)
        .chain(OTHER_VERBS)
        .chain(["GET", "POST"])
        .collect();
    match verb {
        "run" => "`run` takes a program and its arguments".into(),
        "connect" => "`connect` takes one host, with or without a port".into(),
        "call" => {
            "`call` takes a server, a tool and perhaps its arguments, as JSON in single quotes"
                .into()
        }
        "mcp" => "`mcp` takes a server, a method and perhaps a prompt's name or a URI".into(),
        _ if is_method(verb) => format!("`{verb}` takes one URL"),
        _ if verbs.contains(&verb) => {
            format!("`{verb}` takes one path; put quotes around one that has spaces")
        }
        _ => format!("`{verb}` begins no request; {}", suggest(verb, &verbs)),
    }
}

pub fn suggest(word: &str, known: &[&str]) -> String {
    let distance = |known: &&str| strsim::osa_distance(&word.to_lowercase(), &known.to_lowercase());
    match known
        .iter()
        .copied()
        .min_by_key(distance)
        .filter(|near| distance(near) <= 1 + word.len() / 5)
    {
        Some(near) => format!("did you mean `{near}`?"),
        None => format!("write one of {}", known.join(", ")),
    }
}
