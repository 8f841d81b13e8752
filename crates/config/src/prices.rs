//! `[prices]`: what each model costs, in dollars for a million tokens.

use bulkhead_proto::v1::Price;
use bulkhead_proto::v1::price::Long;

use crate::document::{self, Entry, Table};
use crate::error::Diagnostic;

const DEFAULTS: &str = include_str!("../defaults/prices.toml");
const MAX_DOLLARS: f64 = 1e6;

pub(crate) fn read(own: &Table<'_>) -> Result<Vec<Price>, Diagnostic> {
    own.entries.iter().map(price).collect()
}

impl crate::Config {
    /// The defaults, then the config's own. The last entry for a model holds.
    pub fn all_prices(&self) -> Vec<Price> {
        [defaults().unwrap_or_default(), self.prices.clone()].concat()
    }
}

fn defaults() -> Result<Vec<Price>, Diagnostic> {
    read(&Table::top(&document::parse(DEFAULTS)?))
}

fn price(entry: &Entry<'_>) -> Result<Price, Diagnostic> {
    let table = entry.table()?;
    table.allow_only(&["input", "output", "cache_read", "cache_write", "fast", "long"])?;
    let optional = |key| table.get(key).map(dollars).transpose();
    let input = dollars(table.require("input", "3")?)?;
    Ok(Price {
        model: entry.key.value.into(),
        input,
        output: dollars(table.require("output", "15")?)?,
        cache_read: optional("cache_read")?.unwrap_or(input),
        cache_write: optional("cache_write")?.unwrap_or(input),
        fast: optional("fast")?,
        long: table.get("long").map(long).transpose()?,
    })
}

fn long(entry: &Entry<'_>) -> Result<Long, Diagnostic> {
    let table = entry.table()?;
    table.allow_only(&["after", "input", "output"])?;
    Ok(Long {
        after: table.require("after", "200000")?.number(1..=u32::MAX.into())?,
        input: dollars(table.require("input", "6")?)?,
        output: dollars(table.require("output", "22.5")?)?,
    })
}

fn dollars(entry: &Entry<'_>) -> Result<f64, Diagnostic> {
    let number = entry.literal().and_then(|text| text.parse().ok());
    number.filter(|number| (0.0..=MAX_DOLLARS).contains(number)).ok_or_else(|| {
        let cause = format!("`{}` is not a number from 0 to a million", entry.key.value);
        Diagnostic::new(cause, "write the dollars for a million tokens, as in 2.5, with no `$`")
            .at(&entry.span())
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_default_loads_and_charges_less_for_a_cached_token() {
        let prices = super::defaults().ok().unwrap();
        assert!(prices.len() > 50);
        assert!(prices.iter().all(|it| it.cache_read <= it.input && it.input < it.output));
    }
}
