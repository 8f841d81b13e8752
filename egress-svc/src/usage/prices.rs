//! Turns a call's tokens into millionths of a dollar.

use bulkhead_checkpoint::proto::Price;

use super::{Cache, Usage};

/// Anthropic charges this many times the input's price for a token that is cached for an hour.
const HOUR_LONG_WRITE: f64 = 2.0;
/// The cost of one call is capped, so that a budget can add up millions without overflow.
const MAX_MICROS: f64 = 1e12;

pub struct Prices(pub Vec<Price>);

/// The price of one call.
#[derive(Clone)]
pub struct Rate {
    price: Price,
    factor: f64,
}

impl Prices {
    /// An entry for the exact name comes before one for the model without its provider and its version.
    pub fn rate(&self, model: &str, is_fast: bool) -> Option<Rate> {
        let find = |name: &str| self.0.iter().rfind(|price| price.model == name);
        let without_provider = model.rsplit('/').next()?.rsplit("anthropic.").next()?;
        let price = [model, without_provider, without_version(without_provider)]
            .into_iter()
            .find_map(find)?;
        Some(Rate { factor: if is_fast { price.fast? } else { 1.0 }, price: price.clone() })
    }
}

/// Drops a date as Anthropic, OpenAI and Vertex write it, and Bedrock's `-v1:0`.
fn without_version(model: &str) -> &str {
    let model = model.trim_end_matches("-v1:0").trim_end_matches("-v1");
    let without_date = |form: &str| {
        let (name, end) = model.split_at_checked(model.len().checked_sub(form.len())?)?;
        let fits = |(found, wanted): (char, char)| {
            found == wanted || wanted == '#' && found.is_ascii_digit()
        };
        end.chars().zip(form.chars()).all(fits).then_some(name)
    };
    ["-20######", "@20######", "-20##-##-##"].into_iter().find_map(without_date).unwrap_or(model)
}

impl Rate {
    pub fn cost(&self, usage: &Usage) -> u64 {
        let Price { input, output, cache_read, cache_write, long, .. } = self.price;
        let long = long.filter(|long| usage.input_tokens > long.after);
        // The prices of the cache rise with that of the input.
        let rise = long.filter(|_| input > 0.0).map_or(1.0, |long| long.input / input);
        let (input, output) = long.map_or((input, output), |long| (long.input, long.output));
        let mut left = usage.input_tokens;
        let mut take = |tokens: u64| {
            let taken = tokens.min(left);
            left -= taken;
            taken as f64
        };
        let Cache { read, written, written_for_an_hour } = usage.cache;
        let micros = take(written_for_an_hour) * (input * HOUR_LONG_WRITE).max(cache_write * rise)
            + take(written.saturating_sub(written_for_an_hour)) * cache_write * rise
            + take(read) * cache_read * rise
            + take(u64::MAX) * input
            + usage.output_tokens as f64 * output;
        // The small term keeps a rounding error from costing a whole millionth.
        (micros * self.factor - 1e-6).ceil().min(MAX_MICROS) as u64
    }

    /// The most that these tokens can cost, which is when all of the input is cached for an hour.
    pub fn max_cost(&self, input_tokens: u64, output_tokens: u64) -> u64 {
        let cache = Cache { written_for_an_hour: input_tokens, ..Cache::default() };
        self.cost(&Usage { input_tokens, output_tokens, cache })
    }
}

#[cfg(test)]
mod tests {
    use bulkhead_checkpoint::proto::price::Long;

    use super::*;

    fn prices() -> Prices {
        let long = Some(Long { after: 200_000, input: 6.0, output: 22.5 });
        let model = "tide-4".into();
        Prices(vec![Price {
            model,
            input: 3.0,
            output: 15.0,
            cache_read: 0.3,
            cache_write: 3.75,
            fast: None,
            long,
        }])
    }

    #[test]
    fn a_provider_or_a_date_names_the_same_model_and_nothing_else_does() {
        for name in [
            "tide-4-20260101",
            "tide-4-2026-01-01",
            "tide-4@20260101",
            "a/tide-4",
            "us.anthropic.tide-4-20260101-v1:0",
        ] {
            assert!(prices().rate(name, false).is_some(), "{name}");
        }
        for name in ["tide-4-5", "tide-4-pro", "tide", "high-tide-4", "tide-4-12345678", ""] {
            assert!(prices().rate(name, false).is_none(), "{name}");
        }
        assert!(prices().rate("tide-4", true).is_none());
    }

    #[test]
    fn each_kind_of_token_has_its_price_and_none_is_over_the_bound() {
        let rate = prices().rate("tide-4", false).unwrap();
        let cache = Cache { read: 1000, written: 300, written_for_an_hour: 100 };
        assert_eq!(
            rate.cost(&Usage { input_tokens: 1310, output_tokens: 2, cache }),
            300 + 750 + 600 + 30 + 30
        );
        assert_eq!(
            rate.cost(&Usage { input_tokens: 201_300, output_tokens: 2, cache }),
            600 + 1500 + 1200 + 1_200_000 + 45
        );
        let mut random = fastrand::Rng::with_seed(21);
        for _ in 0..2000 {
            let [input_tokens, output_tokens, read, written, written_for_an_hour] =
                [(); 5].map(|()| random.u64(..300_000));
            let usage = Usage {
                input_tokens,
                output_tokens,
                cache: Cache { read, written, written_for_an_hour },
            };
            assert!(
                rate.cost(&usage) <= rate.max_cost(input_tokens + random.u64(..99), output_tokens),
                "{usage:?}"
            );
        }
    }
}
