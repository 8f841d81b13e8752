//! Exact decimal arithmetic: `0.29` times 100 is 29, which it is not in floating point.

use super::error::Cause;

/// Few enough that no step below overflows.
const MAX_DIGITS: usize = 19;

/// Takes only digits with an optional sign and point. A leading zero could be read as octal.
pub fn scaled(text: &str, scale: u64) -> Result<i64, Cause> {
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, "0"));
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    if !is_digits(whole) || !is_digits(fraction) || whole.len() > 1 && whole.starts_with('0') {
        return Err(Cause::NotDecimal);
    }
    let fraction = fraction.trim_end_matches('0');
    let digits = Some(format!("{whole}{fraction}")).filter(|digits| digits.len() <= MAX_DIGITS);
    let product =
        digits.and_then(|digits| digits.parse::<u128>().ok()).ok_or(Cause::TooManyDigits)?
            * u128::from(scale);
    let divisor = 10_u128.pow(fraction.len() as u32);
    if !product.is_multiple_of(divisor) {
        return Err(Cause::Fractional);
    }
    let value = i64::try_from(product / divisor).map_err(|_| Cause::TooLarge)?;
    Ok(if text.starts_with('-') { -value } else { value })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_amount_in_cents_comes_back_exactly() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let cents = random.i64(..) >> random.u32(1..63);
            let sign = if cents < 0 { "-" } else { "" };
            let size = cents.abs();
            assert_eq!(scaled(&format!("{sign}{}.{:02}0", size / 100, size % 100), 100), Ok(cents));
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in [
            "",
            "-",
            "1.",
            ".5",
            "+1",
            " 1",
            "1,000",
            "0x10",
            "1e2",
            "07",
            "1.005",
            "٣",
            "92233720368547759",
            &"9".repeat(99),
        ] {
            assert!(scaled(text, 100).is_err(), "{text}");
        }
    }
}
