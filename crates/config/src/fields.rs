//! `[fields.<name>]`: a number in a request's body, which a policy reads as `input.fields.<name>`.

use bulkhead_canonical::Destination;

use crate::document::{Entry, Table, policy_names, refusing};
use crate::error::Diagnostic;
use crate::model::Field;

const MAX_SCALE: u64 = 1_000_000_000;

pub(crate) fn read(fields: &Table<'_>) -> Result<Vec<Field>, Diagnostic> {
    policy_names(fields, "field")?
        .into_iter()
        .zip(&fields.entries)
        .map(|(name, entry)| field(name, entry))
        .collect()
}

fn field(name: String, entry: &Entry<'_>) -> Result<Field, Diagnostic> {
    let table = entry.table()?;
    table.allow_only(&["destinations", "json", "form", "scale"])?;
    let destinations = table.require("destinations", "[\"pay.example.com\"]")?.texts()?;
    for text in &destinations {
        let refuse = |error: String| {
            refusing(&format!("`[fields.{name}]` destination"), text, Diagnostic::plain(error))
        };
        text.value.parse::<Destination>().map_err(|error| refuse(error.to_string()))?;
    }
    let json = table.text("json")?;
    let form = table.text("form")?.filter(|key| !key.value.is_empty());
    if destinations.is_empty() || json.is_none() && form.is_none() {
        let cause = format!("`[fields.{name}]` does not say where its value is");
        let fix = "give it a destination, and `json = \"/amount\"`, `form = \"amount\"` or both";
        return Err(Diagnostic::new(cause, fix).at(&entry.key.span));
    }
    if let Some(pointer) = json.as_ref().filter(|pointer| !pointer.value.starts_with('/')) {
        let diagnostic = Diagnostic::new(
            "it is not a JSON pointer",
            "write the keys with a `/` before each, as in \"/order/amount\"",
        );
        return Err(refusing(&format!("`[fields.{name}]` json"), pointer, diagnostic));
    }
    Ok(Field {
        destinations: destinations.iter().map(|text| text.value.into()).collect(),
        json: json.map(|text| text.value.into()),
        form: form.map(|text| text.value.into()),
        scale: table.get("scale").map_or(Ok(1), |scale| scale.number(1..=MAX_SCALE))?,
        name,
    })
}
