//! Typed access to parsed TOML. Every value keeps its key and its place, for refusals.

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::error::{Problem, Span, line_around};

/// The most items in one array or keys in one table. Some checks compare every pair.
pub(crate) const MAX_ENTRIES: usize = 1024;

/// The least Jaro-Winkler similarity at which a known key is offered for an unknown one.
const SIMILAR: f64 = 0.8;

pub(crate) fn parse(text: &str) -> Result<Spanned<DeTable<'_>>, Problem> {
    DeTable::parse(text).map_err(|error| {
        let cause = format!("the config is not valid TOML: {}", error.message());
        let problem = Problem::new(cause, "correct the TOML at this place");
        let Some(span) = error.span() else { return problem };
        let (before, _) = line_around(text, span.start);
        let in_secret = ["secret", "upstream_proxy"].iter().any(|key| before.contains(key))
            || ["ref", "url"].iter().any(|key| before.trim_start().starts_with(key));
        if in_secret { problem.at(&span).unquoted() } else { problem.at(&span) }
    })
}

/// A string in the config.
#[derive(Debug, Clone)]
pub(crate) struct Text<'a> {
    pub value: &'a str,
    pub span: Span,
}

/// A key and its value.
pub(crate) struct Entry<'a> {
    pub key: Text<'a>,
    /// Dotted, from the top of the file.
    pub full_key: String,
    value: &'a Spanned<DeValue<'a>>,
}

pub(crate) struct Table<'a> {
    /// Dotted; empty for the top level.
    full_key: String,
    span: Option<Span>,
    /// In the order of the file.
    pub entries: Vec<Entry<'a>>,
}

impl<'a> Table<'a> {
    pub fn top(document: &'a Spanned<DeTable<'a>>) -> Self {
        Self::new(String::new(), None, document.get_ref())
    }

    fn new(full_key: String, span: Option<Span>, table: &'a DeTable<'a>) -> Self {
        let mut entries: Vec<_> = table
            .iter()
            .map(|(key, value)| Entry {
                full_key: join(&full_key, key.get_ref()),
                key: Text { value: key.get_ref(), span: key.span() },
                value,
            })
            .collect();
        entries.sort_by_key(|entry| entry.key.span.start);
        Self { full_key, span, entries }
    }

    /// Refuses every key that is not `known`.
    pub fn allow_only(&self, known: &[&str]) -> Result<(), Problem> {
        let Some(entry) = self.entries.iter().find(|entry| !known.contains(&entry.key.value))
        else {
            return Ok(());
        };
        let typed = entry.key.value.to_lowercase();
        let scored = known.iter().map(|key| (strsim::jaro_winkler(&typed, key), key));
        let fix = match scored.max_by(|one, other| one.0.total_cmp(&other.0)) {
            Some((score, key)) if score >= SIMILAR => format!("did you mean `{key}`?"),
            _ => format!("remove it or move it; the keys here are `{}`", known.join("`, `")),
        };
        Err(Problem::new(format!("unknown key `{}`", entry.full_key), fix).at(&entry.key.span))
    }

    pub fn get(&self, key: &str) -> Option<&Entry<'a>> {
        self.entries.iter().find(|entry| entry.key.value == key)
    }

    /// `example` is a value to suggest.
    pub fn require(&self, key: &str, example: &str) -> Result<&Entry<'a>, Problem> {
        self.get(key).ok_or_else(|| {
            let cause = format!("missing key `{}`", join(&self.full_key, key));
            let fix = format!("add `{key} = {example}`");
            match &self.span {
                Some(span) => Problem::new(cause, fix).at(span),
                None => Problem::new(cause, format!("{fix} above the first table")),
            }
        })
    }

    pub fn text(&self, key: &str) -> Result<Option<Text<'a>>, Problem> {
        self.get(key).map(Entry::text).transpose()
    }

    /// An absent array is an empty one.
    pub fn texts(&self, key: &str) -> Result<Vec<Text<'a>>, Problem> {
        self.get(key).map_or(Ok(Vec::new()), Entry::texts)
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>, Problem> {
        self.get(key).map(Entry::flag).transpose()
    }

    /// An absent table is an empty one.
    pub fn table(&self, key: &str) -> Result<Table<'a>, Problem> {
        self.get(key).map(Entry::table).unwrap_or_else(|| {
            let full_key = join(&self.full_key, key);
            Ok(Table { full_key, span: self.span.clone(), entries: Vec::new() })
        })
    }
}

impl<'a> Entry<'a> {
    pub fn span(&self) -> Span {
        self.value.span()
    }

    pub fn is_table(&self) -> bool {
        self.value.get_ref().is_table()
    }

    pub fn text(&self) -> Result<Text<'a>, Problem> {
        self.text_of(self.value, "a string", "write one value in double quotes")
    }

    pub fn texts(&self) -> Result<Vec<Text<'a>>, Problem> {
        let wanted = "an array of strings";
        let fix = format!("write `{} = [\"...\", \"...\"]`", self.key.value);
        self.items(wanted, &fix)?
            .iter()
            .map(|item| self.text_of(item.value, wanted, &fix))
            .collect()
    }

    /// The values of an array, each under this key.
    pub fn items(&self, wanted: &str, fix: &str) -> Result<Vec<Self>, Problem> {
        let items = self.value.get_ref().as_array();
        let items = items.ok_or_else(|| self.wrong_type(self.value, wanted, fix))?;
        self.check_size(items.len())?;
        let item = |value| Self { key: self.key.clone(), full_key: self.full_key.clone(), value };
        Ok(items.iter().map(item).collect())
    }

    pub fn number(&self, range: std::ops::RangeInclusive<u64>) -> Result<u64, Problem> {
        let number = self
            .value
            .get_ref()
            .as_integer()
            .and_then(|number| u64::from_str_radix(number.as_str(), number.radix()).ok());
        number.filter(|number| range.contains(number)).ok_or_else(|| {
            let cause = format!(
                "`{}` is not a whole number from {} to {}",
                self.full_key,
                range.start(),
                range.end()
            );
            Problem::new(cause, "write one, without quotes").at(&self.span())
        })
    }

    /// A string, or a number in decimal digits.
    pub fn literal(&self) -> Option<String> {
        match self.value.get_ref() {
            DeValue::String(text) => Some(text.to_string()),
            DeValue::Float(number) => Some(number.as_str().into()),
            _ => self.number(0..=u64::MAX).ok().map(|number| number.to_string()),
        }
    }

    pub fn flag(&self) -> Result<bool, Problem> {
        let fix = "write `true` or `false`, without quotes";
        self.value.get_ref().as_bool().ok_or_else(|| self.wrong_type(self.value, "a boolean", fix))
    }

    pub fn table(&self) -> Result<Table<'a>, Problem> {
        let Some(table) = self.value.get_ref().as_table() else {
            let fix = format!("write its keys under `[{}]`", self.full_key);
            return Err(self.wrong_type(self.value, "a table", &fix));
        };
        self.check_size(table.len())?;
        Ok(Table::new(self.full_key.clone(), Some(self.key.span.clone()), table))
    }

    fn text_of(
        &self,
        value: &'a Spanned<DeValue<'a>>,
        wanted: &str,
        fix: &str,
    ) -> Result<Text<'a>, Problem> {
        let text = value.get_ref().as_str().ok_or_else(|| self.wrong_type(value, wanted, fix))?;
        if text.contains('\0') {
            let cause = format!("`{}` holds a NUL character", self.full_key);
            return Err(Problem::new(cause, "remove it").at(&value.span()));
        }
        Ok(Text { value: text, span: value.span() })
    }

    fn wrong_type(&self, value: &Spanned<DeValue<'_>>, wanted: &str, fix: &str) -> Problem {
        let found = value.get_ref().type_str();
        let cause = format!("`{}` must be {wanted}, not this {found}", self.full_key);
        Problem::new(cause, fix).at(&value.span())
    }

    fn check_size(&self, entries: usize) -> Result<(), Problem> {
        if entries > MAX_ENTRIES {
            let cause = format!("`{}` has {entries} entries", self.full_key);
            let fix = format!("keep at most {MAX_ENTRIES}");
            return Err(Problem::new(cause, fix).at(&self.key.span));
        }
        Ok(())
    }
}

/// For a setting of the format that this version cannot honour. To ignore one would run a box that
/// is not the one that was asked for.
pub(crate) fn not_supported(setting: &str, fix: &str) -> Problem {
    Problem::new(format!("`{setting}` is not supported by this version of Bulkhead"), fix)
}

/// Checks the name of a box or the label of a table. `kind` is `box name`, say.
pub(crate) fn check_name(kind: &str, name: &Text<'_>, max_bytes: usize) -> Result<(), Problem> {
    let odd = name.value.chars().find(|c| !c.is_ascii_alphanumeric() && !"._-".contains(*c));
    let reason = match (name.value, odd) {
        (_, Some(odd)) if !odd.is_ascii() => format!("it holds {odd:?}, which is not ASCII"),
        (_, Some(odd)) => format!("it holds {odd:?}"),
        ("", _) => "it is empty".to_owned(),
        ("." | "..", _) => "it means a directory".to_owned(),
        (long, _) if long.len() > max_bytes => format!("it is longer than {max_bytes} bytes"),
        _ => return Ok(()),
    };
    let cause = format!(
        "{kind} \"{}\" is invalid: {reason}; use one component of letters, digits, '.', '_', or '-'",
        name.value
    );
    Err(Problem::plain(cause).at(&name.span))
}

fn join(table: &str, key: &str) -> String {
    if table.is_empty() { key.to_owned() } else { format!("{table}.{key}") }
}
