//! Reads each format of settings as a tree, and writes a tree back. No comment survives.

use roxmltree::{Document, Node};
use serde_json::{Map, Value};

use super::sources::Format;
use crate::quoting;

pub(super) type Table = Map<String, Value>;

/// Returns `None` if the text is not valid.
pub(super) fn parse(format: Format, text: &str) -> Option<Table> {
    let tree = match format {
        Format::Gradle | Format::Variables => return None,
        Format::Ini | Format::Versions | Format::Yarn => return Some(parse_lines(text)),
        Format::Maven => parse_element(Document::parse(text).ok()?.root_element()),
        Format::Toml => toml::from_str(text).ok()?,
        Format::Yaml => serde_norway::from_str(text).ok()?,
    };
    Some(tree.as_object().cloned().unwrap_or_default())
}

pub(super) fn write(format: Format, table: &Table) -> Option<String> {
    let lines = |table: &Table, line: &dyn Fn(&str, &str) -> String| -> String {
        table.iter().filter_map(|(key, value)| Some(line(key, value.as_str()?) + "\n")).collect()
    };
    match format {
        Format::Gradle | Format::Variables => None,
        Format::Ini => {
            let settings = |table: &Table| lines(table, &|key, value| format!("{key}={value}"));
            let sections = table.iter().filter_map(|(name, section)| {
                Some(format!("[{name}]\n{}", settings(section.as_object()?)))
            });
            Some(settings(table) + &sections.collect::<String>())
        }
        Format::Maven => Some(write_element("settings", &table.clone().into()) + "\n"),
        Format::Toml => toml::to_string(table).ok(),
        Format::Versions => Some(lines(table, &|key, value| format!("{key} {value}"))),
        Format::Yaml => serde_norway::to_string(table).ok(),
        Format::Yarn => Some(lines(table, &|key, value| {
            let is_a_boolean = ["true", "false"].contains(&value);
            let value = if is_a_boolean { value.into() } else { quoting::git(value) };
            format!("{} {value}", quoting::git(key))
        })),
    }
}

/// Takes `key=value`, `key: value` and `key value`, under headings or none. An INI library would end the key of
/// `@scope:registry=…` at its colon.
fn parse_lines(text: &str) -> Table {
    let mut table = Table::new();
    let mut section = None;
    let mut last_key = String::new();
    for line in text.lines() {
        let words: Vec<_> =
            line.split_whitespace().take_while(|word| !word.starts_with(['#', ';'])).collect();
        let content = words.join(" ");
        if let Some(name) = content.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            section = Some(name.to_owned());
            continue;
        }
        let place = match &section {
            Some(name) => table.entry(name).or_insert(Table::new().into()).as_object_mut(),
            None => Some(&mut table),
        };
        let Some(place) = place.filter(|_| !content.is_empty()) else { continue };
        // pip takes more URLs from indented lines.
        let is_continued = line.starts_with([' ', '\t']) && content.starts_with("http");
        if is_continued && let Some(Value::String(value)) = place.get_mut(&last_key) {
            *value = format!("{value} {content}").trim().into();
            continue;
        }
        let (key, value) = content.split_once([' ', '=']).unwrap_or((&content, "true"));
        let value = value.trim_start_matches(['=', ':', ' ']).trim_matches(['"', '\'']);
        last_key = key.trim_end_matches(':').trim_matches(['"', '\'']).into();
        // Java writes a colon in a property with a backslash.
        place.insert(last_key.clone(), value.replace("\\:", ":").into());
    }
    table
}

/// An element is its text, or else a table that has a list for each name among its children.
fn parse_element(element: Node<'_, '_>) -> Value {
    let mut table = Table::new();
    for child in element.children().filter(Node::is_element) {
        let list = table.entry(child.tag_name().name()).or_insert(Value::Array(Vec::new()));
        list.as_array_mut().into_iter().for_each(|list| list.push(parse_element(child)));
    }
    if !table.is_empty() {
        return table.into();
    }
    let text: String =
        element.children().filter(Node::is_text).filter_map(|it| it.text()).collect();
    text.trim().into()
}

fn write_element(name: &str, value: &Value) -> String {
    let inside = match value {
        Value::Array(all) => return all.iter().map(|it| write_element(name, it)).collect(),
        Value::Object(table) => table.iter().map(|(name, it)| write_element(name, it)).collect(),
        text => text.as_str().unwrap_or_default().replace('&', "&amp;").replace('<', "&lt;"),
    };
    format!("<{name}>{inside}</{name}>")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_written_reads_as_the_same_settings() {
        let mut random = fastrand::Rng::with_seed(5);
        let mut word = |pieces: &[&str]| -> String {
            (0..random.usize(1..5)).map(|_| pieces[random.usize(..pieces.len())]).collect()
        };
        for _ in 0..300 {
            let key = word(&["@", "a", "é", "-", ":b", "/", "_"]);
            let value = word(&["https://", "a", "é", "a=", "a b", "&", "<", ",", "a#"]);
            let table = Table::from_iter([(key, value.as_str().into())]);
            for format in [Format::Ini, Format::Toml, Format::Yaml, Format::Yarn] {
                let text = write(format, &table).unwrap().replace('\n', "\r\n");
                assert_eq!(parse(format, &text).unwrap(), table, "{text}");
            }
            let table = Table::from_iter([("url".into(), vec![value.clone(), value].into())]);
            let text = write(Format::Maven, &table).unwrap();
            assert_eq!(parse(Format::Maven, &text).unwrap(), table, "{text}");
        }
    }
}
