//! Typed access to parsed TOML. Every value keeps its key and its position, for error messages.

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::error::{Diagnostic, Span, line_around};

/// The most items in one array or keys in one table. Some checks compare every pair.
pub(crate) const MAX_ENTRIES: usize = 1024;

/// The longest `<label>` in a table's header, such as `[tool.<label>]`.
pub(crate) const MAX_LABEL_BYTES: usize = 64;

/// The most labels, fields or scores that a config may define.
const MAX_NAMES: usize = 64;

/// The least Jaro-Winkler similarity at which a known key is offered for an unknown one.
const SIMILAR: f64 = 0.8;

pub(crate) fn parse(text: &str) -> Result<Spanned<DeTable<'_>>, Diagnostic> {
    DeTable::parse(text).map_err(|error| {
        let cause = format!("the config is not valid TOML: {}", error.message());
        let diagnostic = Diagnostic::new(cause, "correct the TOML at this place");
        let Some(span) = error.span() else { return diagnostic };
        let (before, _) = line_around(text, span.start);
        let in_secret = ["secret", "upstream_proxy"].iter().any(|key| before.contains(key))
            || ["ref", "url"].iter().any(|key| before.trim_start().starts_with(key));
        if in_secret { diagnostic.at(&span).unquoted() } else { diagnostic.at(&span) }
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
    /// The dotted path of the key from the top of the file, such as `agent.env.HOME`.
    pub full_key: String,
    value: &'a Spanned<DeValue<'a>>,
}

pub(crate) struct Table<'a> {
    /// The dotted path of the table. It is empty for the top level.
    full_key: String,
    span: Option<Span>,
    /// The entries, in the order in which the file has them.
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
    pub fn allow_only(&self, known: &[&str]) -> Result<(), Diagnostic> {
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
        Err(Diagnostic::new(format!("unknown key `{}`", entry.full_key), fix).at(&entry.key.span))
    }

    pub fn get(&self, key: &str) -> Option<&Entry<'a>> {
        self.entries.iter().find(|entry| entry.key.value == key)
    }

    /// Returns the entry for a required key. If it is missing, the error suggests the value
    /// `example`.
    pub fn require(&self, key: &str, example: &str) -> Result<&Entry<'a>, Diagnostic> {
        self.get(key).ok_or_else(|| {
            let cause = format!("missing key `{}`", join(&self.full_key, key));
            let fix = format!("add `{key} = {example}`");
            match &self.span {
                Some(span) => Diagnostic::new(cause, fix).at(span),
                None => Diagnostic::new(cause, format!("{fix} above the first table")),
            }
        })
    }

    pub fn text(&self, key: &str) -> Result<Option<Text<'a>>, Diagnostic> {
        self.get(key).map(Entry::text).transpose()
    }

    /// Returns an array of strings. A missing key counts as an empty array.
    pub fn texts(&self, key: &str) -> Result<Vec<Text<'a>>, Diagnostic> {
        self.get(key).map_or(Ok(Vec::new()), Entry::texts)
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>, Diagnostic> {
        self.get(key).map(Entry::flag).transpose()
    }

    /// Returns a string that must be one of `known`.
    pub fn choice(&self, key: &str, known: &[&str]) -> Result<Option<&'a str>, Diagnostic> {
        let Some(entry) = self.get(key) else { return Ok(None) };
        let Text { value, span } = entry.text()?;
        if !known.contains(&value) {
            let cause = format!("`{}` has an unknown value", entry.full_key);
            let fix = format!("write \"{}\"", known.join("\" or \""));
            return Err(Diagnostic::new(cause, fix).at(&span));
        }
        Ok(Some(value))
    }

    /// Returns a nested table. A missing key counts as an empty table.
    pub fn table(&self, key: &str) -> Result<Table<'a>, Diagnostic> {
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

    pub fn text(&self) -> Result<Text<'a>, Diagnostic> {
        self.text_of(self.value, "a string", "write one value in double quotes")
    }

    pub fn texts(&self) -> Result<Vec<Text<'a>>, Diagnostic> {
        let wanted = "an array of strings";
        let fix = format!("write `{} = [\"...\", \"...\"]`", self.key.value);
        self.items(wanted, &fix)?
            .iter()
            .map(|item| self.text_of(item.value, wanted, &fix))
            .collect()
    }

    /// Returns each item of an array as an entry with the array's key.
    pub fn items(&self, wanted: &str, fix: &str) -> Result<Vec<Self>, Diagnostic> {
        let items = self.value.get_ref().as_array();
        let items = items.ok_or_else(|| self.wrong_type(self.value, wanted, fix))?;
        self.check_size(items.len())?;
        let item = |value| Self { key: self.key.clone(), full_key: self.full_key.clone(), value };
        Ok(items.iter().map(item).collect())
    }

    pub fn number(&self, range: std::ops::RangeInclusive<u64>) -> Result<u64, Diagnostic> {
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
            Diagnostic::new(cause, "write one, without quotes").at(&self.span())
        })
    }

    /// Returns the value as text, if it is a string or a number. An integer is given in decimal.
    pub fn literal(&self) -> Option<String> {
        match self.value.get_ref() {
            DeValue::String(text) => Some(text.to_string()),
            DeValue::Float(number) => Some(number.as_str().into()),
            _ => self.number(0..=u64::MAX).ok().map(|number| number.to_string()),
        }
    }

    pub fn flag(&self) -> Result<bool, Diagnostic> {
        let fix = "write `true` or `false`, without quotes";
        self.value.get_ref().as_bool().ok_or_else(|| self.wrong_type(self.value, "a boolean", fix))
    }

    pub fn table(&self) -> Result<Table<'a>, Diagnostic> {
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
    ) -> Result<Text<'a>, Diagnostic> {
        let text = value.get_ref().as_str().ok_or_else(|| self.wrong_type(value, wanted, fix))?;
        if text.contains('\0') {
            let cause = format!("`{}` holds a NUL character", self.full_key);
            return Err(Diagnostic::new(cause, "remove it").at(&value.span()));
        }
        Ok(Text { value: text, span: value.span() })
    }

    fn wrong_type(&self, value: &Spanned<DeValue<'_>>, wanted: &str, fix: &str) -> Diagnostic {
        let found = value.get_ref().type_str();
        let cause = format!("`{}` must be {wanted}, not this {found}", self.full_key);
        Diagnostic::new(cause, fix).at(&value.span())
    }

    fn check_size(&self, entries: usize) -> Result<(), Diagnostic> {
        if entries > MAX_ENTRIES {
            let cause = format!("`{}` has {entries} entries", self.full_key);
            let fix = format!("keep at most {MAX_ENTRIES}");
            return Err(Diagnostic::new(cause, fix).at(&self.key.span));
        }
        Ok(())
    }
}

/// The error for a valid setting that this version does not implement. Ignoring the setting
/// would run a different box from the one that was asked for.
pub(crate) fn not_supported(setting: &str, fix: &str) -> Diagnostic {
    Diagnostic::new(format!("`{setting}` is not supported by this version of Bulkhead"), fix)
}

/// Checks the name of a box or the label of a table. `kind` names it in the error, as in `box
/// name`.
pub(crate) fn check_name(kind: &str, name: &Text<'_>, max_bytes: usize) -> Result<(), Diagnostic> {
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
    Err(Diagnostic::plain(cause).at(&name.span))
}

/// Returns the keys of a table, after checking that a policy can use each as a name. `what`
/// is the word for one entry in an error.
pub(crate) fn policy_names(table: &Table<'_>, what: &str) -> Result<Vec<String>, Diagnostic> {
    if let Some(surplus) = table.entries.get(MAX_NAMES) {
        let cause = format!("there are more than {MAX_NAMES} {what}s");
        return Err(Diagnostic::new(cause, "merge or remove some").at(&surplus.key.span));
    }
    let name = |entry: &Entry<'_>| {
        if bulkhead_policy_schema::is_name(entry.key.value) {
            return Ok(entry.key.value.to_owned());
        }
        let fix =
            "use letters, digits and `_`, start with a letter, and avoid keywords such as `in`";
        Err(refusing(what, &entry.key, Diagnostic::new("a policy could not name it", fix)))
    };
    table.entries.iter().map(name).collect()
}

/// Names the key and its value in front of the reason, and points at the value.
pub(crate) fn refusing(key: &str, text: &Text<'_>, diagnostic: Diagnostic) -> Diagnostic {
    diagnostic.refusing(&format!("{key} \"{}\"", text.value)).at(&text.span)
}

fn join(table: &str, key: &str) -> String {
    if table.is_empty() { key.to_owned() } else { format!("{table}.{key}") }
}
