//! `--budget '$5/day'`: a cap on what model calls cost, as a rule.

use std::str::FromStr;

/// Each period, with its window in a rule.
const PERIODS: [(&str, &str); 4] =
    [("hour", "1h"), ("day", "24h"), ("week", "7d"), ("month", "30d")];
const MAX_DOLLARS: f64 = 1e9;

#[derive(Debug, Clone)]
pub struct Budget {
    dollars: f64,
    period: &'static str,
    window: &'static str,
}

impl FromStr for Budget {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (amount, period) = text.trim_start_matches('$').split_once('/')?;
            let dollars =
                amount.trim().parse().ok().filter(|it| (1e-6..=MAX_DOLLARS).contains(it))?;
            let (period, window) = PERIODS.into_iter().find(|(name, _)| *name == period.trim())?;
            Some(Self { dollars, period, window })
        };
        parse().ok_or(
            "write dollars for an hour, a day, a week or a month, in single quotes, as in '$5/day'",
        )
    }
}

impl Budget {
    pub(crate) fn rule(&self) -> String {
        let Self { dollars, period, window } = self;
        let micros = (dollars * 1e6).round() as u64;
        format!(
            r#"@id("budget_per_{period}")
@description("The budget of ${dollars} for one {period} of model calls is spent. The user set it with --budget.")
forbid (principal, action == Box::Action::"http:request", resource)
when {{ context.input has model }}
when temporal {{ sum_within(cost, {window}, Box::Action::"http:request"::response{{ output.cost_micros: cost }}) >= {micros} }};
"#
        )
    }
}
