//! Finds payment card numbers. A number counts if it stands alone, is in one piece or in the groups
//! that cards print, has a known issuer's prefix and length, and has a valid check digit.

use std::ops::RangeInclusive;

/// `+` is here because a URL-encoded form writes a space that way.
const SEPARATORS: &[u8] = b" -+";
/// The lengths of the groups of digits in which a number may be written.
const LAYOUTS: [&[usize]; 7] =
    [&[16], &[15], &[14], &[4, 4, 4, 4], &[4, 6, 5], &[4, 6, 4], &[4, 4, 4, 4, 3]];

/// For each issuer, the range of its first four digits and the lengths of its numbers. Numbers of
/// 13 or 19 digits in one piece are left out: they are rare on cards, and common as times and ids.
const ISSUERS: [(RangeInclusive<u32>, &[usize]); 12] = [
    (2221..=2720, &[16]),     // Mastercard
    (3000..=3059, &[14]),     // Diners Club
    (3400..=3499, &[15]),     // American Express
    (3528..=3589, &[16, 19]), // JCB
    (3600..=3699, &[14]),     // Diners Club
    (3700..=3799, &[15]),     // American Express
    (3800..=3999, &[14]),     // Diners Club
    (4000..=4999, &[16, 19]), // Visa
    (5100..=5599, &[16]),     // Mastercard
    (6011..=6011, &[16, 19]), // Discover
    (6200..=6299, &[16, 19]), // UnionPay
    (6440..=6599, &[16, 19]), // Discover
];

pub fn is_in(text: &[u8]) -> bool {
    let mut at = 0;
    while let Some(offset) =
        text.get(at..).and_then(|rest| rest.iter().position(u8::is_ascii_digit))
    {
        let (before, rest) = text.split_at(at + offset);
        let length = digits(rest.iter());
        let layouts = LAYOUTS.iter().filter(|layout| layout.first() == Some(&length));
        if layouts.into_iter().any(|layout| is_card(before, rest, layout)) {
            return true;
        }
        at += offset + length;
    }
    false
}

fn is_card(before: &[u8], mut rest: &[u8], layout: &[usize]) -> bool {
    let mut number = Vec::with_capacity(19);
    let mut separator = None;
    for (index, length) in layout.iter().enumerate() {
        if index > 0 {
            let Some(&next) = rest.split_off_first() else { return false };
            if !SEPARATORS.contains(&next) || *separator.get_or_insert(next) != next {
                return false;
            }
        }
        if digits(rest.iter()) != *length {
            return false;
        }
        let Some(group) = rest.split_off(..*length) else { return false };
        number.extend(group.iter().map(|digit| u32::from(digit - b'0')));
    }
    let stands_alone =
        has_boundary(before.iter().rev(), separator) && has_boundary(rest.iter(), separator);
    stands_alone && has_issuer(&number) && has_check_digit(&number)
}

/// Whether the number has a boundary on one side. `beyond` yields the bytes on that side, nearest
/// first. It is then no part of a word, a fraction, a UUID or a row of numbers.
fn has_boundary<'a>(mut beyond: impl Iterator<Item = &'a u8>, separator: Option<u8>) -> bool {
    match beyond.next().copied() {
        Some(byte) if byte.is_ascii_alphanumeric() || byte == b'_' => false,
        Some(b'.') => digits(beyond) == 0,
        Some(b'-') if separator == Some(b'-') => {
            beyond.take_while(|byte| byte.is_ascii_hexdigit()).take(4).count() < 4
        }
        // An expiry date or a security code may follow.
        byte => byte.is_none() || byte != separator || digits(beyond.take(4)) < 4,
    }
}

fn digits<'a>(bytes: impl Iterator<Item = &'a u8>) -> usize {
    bytes.take_while(|byte| byte.is_ascii_digit()).count()
}

fn has_issuer(number: &[u32]) -> bool {
    let beginning = number.iter().take(4).fold(0, |sum, digit| sum * 10 + digit);
    ISSUERS
        .iter()
        .any(|(range, lengths)| range.contains(&beginning) && lengths.contains(&number.len()))
}

/// Luhn's formula.
fn has_check_digit(number: &[u32]) -> bool {
    let weighed = |(place, digit): (usize, &u32)| {
        if place % 2 == 0 { *digit } else { digit * 2 % 10 + digit / 5 }
    };
    number.iter().rev().enumerate().map(weighed).sum::<u32>() % 10 == 0
}
