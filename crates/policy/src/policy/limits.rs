//! Bounds on a policy's size, its depth and the work of loading it. The parser and the evaluator
//! recurse, and a few shapes make them go over the same text again and again. So the text is measured
//! before either sees it. It need not be valid.

use std::collections::{HashMap, HashSet};

use super::diagnostic::Diagnostic;
use crate::action::NAMESPACE;
use bulkhead_policy_schema::blank_comments_and_strings;

const MAX_BYTES: usize = 1 << 20;
const MAX_NESTING: usize = 32;
/// Each operator or field access can add a level to a rule's expression.
const MAX_OPERATORS: usize = 2000;
/// The temporal parser may read this many bytes for each of the file's, and `SPARE_READING` more.
const READING_PER_BYTE: usize = 32;
const SPARE_READING: usize = 2 << 20;
/// The validator goes through every rule once for each tool that the policy names.
const MAX_TOOLS_TIMES_BYTES: usize = 32 << 20;

/// A stack that holds the deepest rule within these limits. Only the part in use takes memory.
pub const STACK_BYTES: usize = 256 << 20;

const SHORTER: &str = "use patterns or sets in place of many similar rules";

/// A word, a string or a sign; or a bracket, with what it encloses.
struct Token<'a> {
    at: usize,
    text: &'a str,
    inside: Vec<Token<'a>>,
}

/// The size of some text, once each part of it is written out as often as it is used.
#[derive(Clone, Copy, Default)]
struct Size {
    bytes: usize,
    operators: usize,
}

/// Upper bounds on the bytes that the temporal parser reads for some text. It does not remember what it
/// has read, and tries each call and each bracket first as a term and then as a condition.
#[derive(Clone, Copy, Default)]
struct Reading {
    as_condition: usize,
    as_term: usize,
}

struct Macro<'a> {
    parameters: Vec<&'a str>,
    body: &'a [Token<'a>],
}

/// What the names in some text stand for. A macro's body can call no macro.
#[derive(Default)]
struct Scope<'a> {
    macros: HashMap<&'a str, Macro<'a>>,
    arguments: HashMap<&'a str, Size>,
}

pub fn check(text: &str) -> Result<(), Diagnostic> {
    if text.len() > MAX_BYTES {
        let problem = format!("it has {} bytes, and the limit is {MAX_BYTES}", text.len());
        return Err(too_large(None, problem, SHORTER));
    }
    let masked = blank_comments_and_strings(text);
    let tokens = read_tokens(&masked, &mut 0, 0)?;
    let statements = || tokens.split(|token| token.text == ";");
    let scope = Scope { macros: statements().filter_map(definition).collect(), ..Scope::default() };
    let mut bytes = 0;
    let mut reading = 0_usize;
    for statement in statements() {
        let at = statement.first().map(|token| token.at);
        let size = match definition(statement) {
            Some((_, own)) => Scope::default().size(own.body)?,
            None => scope.size(statement)?,
        };
        bytes += size.bytes;
        Size { bytes, ..size }.check(at)?;
        reading = reading.saturating_add(temporal_reading(statement));
        if reading > SPARE_READING + READING_PER_BYTE * text.len() {
            let problem = "macro calls, counts and sums nest too deeply in its temporal clauses";
            let fix = "write `exists (n: Long). (A == n && B)` in place of `bind(n, A, B)`";
            return Err(too_large(at, problem.into(), fix));
        }
    }
    let mut tools = HashSet::new();
    find_tools(&tokens, text, &mut tools);
    if tools.len() * bytes > MAX_TOOLS_TIMES_BYTES {
        let problem = format!(
            "it names {} tools in {bytes} bytes of rules, and the limit of their product is {MAX_TOOLS_TIMES_BYTES}",
            tools.len()
        );
        let fix = "where no argument matters, compare `context.input.tool` in a rule on mcp:call";
        return Err(too_large(None, problem, fix));
    }
    Ok(())
}

/// Collects the namespace and the quoted name of each tool that the tokens name.
fn find_tools<'a>(tokens: &[Token<'a>], text: &'a str, tools: &mut HashSet<(&'a str, &'a str)>) {
    for window in tokens.windows(5) {
        if let [namespace, _, Token { text: "Action", .. }, Token { text: "::", .. }, name] = window
            && namespace.text != NAMESPACE
            && let Some(name) = text.get(name.at..name.at + name.text.len())
        {
            tools.insert((namespace.text, name));
        }
    }
    tokens.iter().for_each(|token| find_tools(&token.inside, text, tools));
}

fn too_large(at: Option<usize>, problem: String, fix: &str) -> Diagnostic {
    Diagnostic::new(format!("policy is too large: {problem}"), at, fix)
}

/// Reads from `next` to the bracket that closes this level.
fn read_tokens<'a>(
    masked: &'a str,
    next: &mut usize,
    nesting: usize,
) -> Result<Vec<Token<'a>>, Diagnostic> {
    let is_in_word = |character: char| character.is_alphanumeric() || "_?$".contains(character);
    let mut tokens = Vec::new();
    loop {
        let rest = masked.get(*next..).unwrap_or_default().trim_start();
        let Some(first) = rest.chars().next() else { return Ok(tokens) };
        let length = match first {
            '"' => rest.match_indices('"').nth(1).map_or(rest.len(), |(end, _)| end + 1),
            _ if is_in_word(first) => rest.find(|it| !is_in_word(it)).unwrap_or(rest.len()),
            _ if matches!(rest.get(..2), Some("&&" | "||" | "::" | "==" | "<=" | ">=")) => 2,
            _ => first.len_utf8(),
        };
        let at = masked.len() - rest.len();
        *next = at + length;
        let inside = match first {
            ')' | ']' | '}' if nesting > 0 => return Ok(tokens),
            '(' | '[' | '{' if nesting == MAX_NESTING => {
                let problem = format!("brackets nest more than {MAX_NESTING} deep");
                return Err(too_large(Some(at), problem, "split the rule into several"));
            }
            '(' | '[' | '{' => read_tokens(masked, next, nesting + 1)?,
            _ => Vec::new(),
        };
        tokens.push(Token { at, text: rest.get(..length).unwrap_or_default(), inside });
    }
}

/// Reads `def KIND NAME(PARAMETERS) { BODY }`.
fn definition<'a>(statement: &'a [Token<'a>]) -> Option<(&'a str, Macro<'a>)> {
    let [Token { text: "def", .. }, _, name, parameters, body] = statement else { return None };
    let parameters = parameters.inside.iter().map(|token| token.text).filter(|text| *text != ",");
    Some((name.text, Macro { parameters: parameters.collect(), body: &body.inside }))
}

/// The arguments of a call. The comma in `for (a: Long), (t: Timepoint)` does not separate
/// arguments.
fn arguments<'a>(tokens: &'a [Token<'a>]) -> impl Iterator<Item = &'a [Token<'a>]> {
    let is_binder = |token: &Token<'_>| {
        token.text == "(" && token.inside.get(1).is_some_and(|second| second.text == ":")
    };
    tokens.chunk_by(move |token, next| token.text != "," || is_binder(next))
}

impl Scope<'_> {
    fn size(&self, tokens: &[Token<'_>]) -> Result<Size, Diagnostic> {
        let mut total = Size::default();
        // What has been read since the last `&&`, comma or the like.
        let mut operand = Size::default();
        let mut is_after_has = false;
        let mut is_after_comparison = false;
        let mut previous = "";
        for token in tokens {
            let mut size = self.own_size(previous, token)?;
            match token.text {
                "&&" | "||" | "," | "if" | "then" | "else" | "when" | "unless"
                    if previous != "." =>
                {
                    (operand, is_after_has, is_after_comparison) = (Size::default(), false, false);
                }
                "has" => is_after_has = true,
                // Cedar repeats `x` for each further name in `x has a.b`, and in `x is T in y`.
                "." if is_after_has => total.add(operand),
                "is" => total.add(operand),
                // Only in a chain does a comparison add a level that no other operator accounts for.
                "==" | "=" | "<" | "<=" | ">" | ">=" | "in" => {
                    size.operators += usize::from(is_after_comparison);
                    is_after_comparison = true;
                }
                _ => {}
            }
            if !matches!(token.text, "&&" | "||" | "if") {
                operand.add(size);
            }
            total.add(size);
            total.check(Some(token.at))?;
            previous = token.text;
        }
        Ok(total)
    }

    fn own_size(&self, previous: &str, token: &Token<'_>) -> Result<Size, Diagnostic> {
        if let Some(argument) = self.arguments.get(token.text) {
            return Ok(*argument);
        }
        let is_operator = matches!(
            token.text,
            "(" | "[" | "{" | "&&" | "||" | "!" | "+" | "-" | "*" | "." | "if"
        );
        let mut size = Size { bytes: token.text.len(), operators: is_operator.into() };
        let called = if token.text == "(" { self.macros.get(previous) } else { None };
        let Some(called) = called else {
            size.add(self.size(&token.inside)?);
            return Ok(size);
        };
        let mut inner = Scope::default();
        let mut parameters = called.parameters.iter();
        for argument in arguments(&token.inside) {
            let own = self.size(argument)?;
            size.add(own);
            size.check(Some(token.at))?;
            inner.arguments.extend(parameters.next().map(|name| (*name, own)));
        }
        let expanded =
            inner.size(called.body).map_err(|found| Diagnostic { at: Some(token.at), ..found })?;
        // An argument that the body leaves out has been expanded all the same.
        Ok(Size {
            bytes: expanded.bytes.max(size.bytes + called.body.len()),
            operators: expanded.operators.max(size.operators),
        })
    }
}

impl Size {
    fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.operators += other.operators;
    }

    fn check(self, at: Option<usize>) -> Result<(), Diagnostic> {
        if self.operators > MAX_OPERATORS {
            let problem =
                format!("a rule has more than {MAX_OPERATORS} operators, with its macros expanded");
            return Err(too_large(
                at,
                problem,
                r#"split the rule, or write ["a", "b"].contains(x)"#,
            ));
        }
        if self.bytes > MAX_BYTES {
            let problem = format!("it has more than {MAX_BYTES} bytes, with its macros expanded");
            return Err(too_large(at, problem, SHORTER));
        }
        Ok(())
    }
}

/// How many bytes the temporal parser reads for the temporal clauses and the temporal macro among
/// these tokens.
fn temporal_reading(tokens: &[Token<'_>]) -> usize {
    let mut total = 0_usize;
    let mut is_temporal = false;
    for token in tokens {
        is_temporal |= token.text == "temporal";
        let own = if is_temporal && token.text == "{" {
            is_temporal = false;
            reading(&token.inside).as_condition
        } else {
            temporal_reading(&token.inside)
        };
        total = total.saturating_add(own);
    }
    total
}

fn reading(tokens: &[Token<'_>]) -> Reading {
    let mut total = Reading::default();
    // An attempt to read a term stops where a condition shows, unless that is the body of a count or a sum.
    let mut is_in_term = true;
    let mut is_in_body = false;
    let mut previous = "";
    for token in tokens {
        let is_call = previous.starts_with(|first: char| first.is_alphabetic() || first == '_')
            && !matches!(previous, "where" | "exists" | "for");
        let own = match token.text {
            "(" if is_call => {
                let each = arguments(&token.inside).map(reading);
                let once = each.fold(1_usize, |sum, it| {
                    sum.saturating_add(it.as_condition).saturating_add(it.as_term)
                });
                Reading { as_condition: once.saturating_mul(2), as_term: once }
            }
            "(" => {
                let Reading { as_condition, as_term } = reading(&token.inside);
                let as_condition = as_condition.saturating_add(as_term.saturating_mul(2));
                Reading { as_condition, as_term }
            }
            text => {
                let bytes = text.len().saturating_add(reading(&token.inside).as_condition);
                Reading { as_condition: bytes, as_term: bytes }
            }
        };
        match token.text {
            "where" if is_in_term => is_in_body = true,
            "&&" | "==" | "!" | "<" | "<=" | ">" | ">=" | "{" | "within" => is_in_term = false,
            "exists" if previous != "." => is_in_term = false,
            _ => {}
        }
        total.as_condition = total.as_condition.saturating_add(own.as_condition);
        if is_in_body {
            total.as_term = total.as_term.saturating_add(own.as_condition);
        } else if is_in_term {
            total.as_term = total.as_term.saturating_add(own.as_term);
        }
        previous = token.text;
    }
    total
}

/// A thread that can load and evaluate any policy within the limits.
pub fn large_stack_thread(name: String) -> std::thread::Builder {
    std::thread::Builder::new().name(name).stack_size(STACK_BYTES)
}
