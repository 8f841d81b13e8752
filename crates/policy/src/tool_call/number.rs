//! A JSON number as a policy's `Long`. It is read from its digits, since a float would lose the
//! last of `100.00000000000000001`.

/// More than any `Long` has.
const TOO_MANY_DIGITS: i64 = 20;

#[derive(Debug, PartialEq)]
pub struct Number {
    /// Rounded away from zero and saturated, so it passes no cap that the real value exceeds.
    pub long: i64,
    pub is_whole: bool,
}

impl Number {
    pub fn parse(text: &str) -> Option<Self> {
        let (sign, text) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, "0"));
        let size = exponent.strip_prefix(['+', '-']).unwrap_or(exponent);
        let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|b| b.is_ascii_digit());
        // Some servers would read a leading zero as octal.
        let is_padded = whole.len() > 1 && whole.starts_with('0');
        if is_padded || ![whole, fraction, size].into_iter().all(is_digits) {
            return None;
        }
        let size = i64::from(size.parse().unwrap_or(u32::MAX));
        let exponent = if exponent.starts_with('-') { -size } else { size };

        let digits = format!("{whole}{fraction}");
        let digits = digits.trim_start_matches('0');
        let before_point = digits.len() as i64 - fraction.len() as i64 + exponent;
        let digits = digits.trim_end_matches('0');
        let is_whole = digits.is_empty() || digits.len() as i64 <= before_point;
        let padded = digits.bytes().chain(std::iter::repeat(b'0'));
        let kept = padded.take(before_point.clamp(0, TOO_MANY_DIGITS) as usize);
        let truncated = kept.fold(0, |sum, digit| sum * 10 + i128::from(digit - b'0'));
        let rounded = sign * (truncated + i128::from(!is_whole));
        Some(Self { long: rounded.clamp(i64::MIN.into(), i64::MAX.into()) as i64, is_whole })
    }

    pub fn is_exact(&self) -> bool {
        self.is_whole && self.long != i64::MIN && self.long != i64::MAX
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_rounded_away_from_zero_and_saturated() {
        let cases = [
            ("100", 100, true),
            ("100.00", 100, true),
            ("1E+2", 100, true),
            ("100.01", 101, false),
            ("100.00000000000000000000001", 101, false),
            ("-0.5", -1, false),
            ("-0", 0, true),
            ("0e99999999999999", 0, true),
            ("1e-99999999999999", 1, false),
            ("9223372036854775806", i64::MAX - 1, true),
            ("1e999", i64::MAX, true),
            ("-123456789012345678901234.5", i64::MIN, false),
        ];
        for (text, long, is_whole) in cases {
            assert_eq!(Number::parse(text), Some(Number { long, is_whole }), "{text}");
        }
        for text in ["", "-", "+1", "010", "1.", ".5", "1e", "0x10", " 1", "1_000", "NaN", "١"] {
            assert_eq!(Number::parse(text), None, "{text}");
        }
    }

    #[test]
    fn every_spelling_of_a_number_gives_the_same_long() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let thousandths = random.i64(-5_000_000..5_000_000);
            let shift = random.usize(..30);
            let sign = if thousandths < 0 { "-" } else { "" };
            let size = thousandths.unsigned_abs();
            let long = thousandths.signum() * size.div_ceil(1000) as i64;
            let expected = Some(Number { long, is_whole: size.is_multiple_of(1000) });
            let zeros = "0".repeat(shift);
            for text in [
                format!("{sign}{}.{:03}{zeros}", size / 1000, size % 1000),
                format!("{thousandths}e-3"),
                format!("{sign}0.{zeros}{size:07}e{}", shift + 4),
            ] {
                assert_eq!(Number::parse(&text), expected, "{text}");
            }
        }
    }
}
