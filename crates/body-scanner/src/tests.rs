use std::io::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bulkhead_scanner::mask;
use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};

use super::*;

/// The networks publish these for tests.
const CARDS: [&str; 9] = [
    "4242424242424242",
    "5555555555554444",
    "2223003122003222",
    "378282246310005",
    "6011111111111117",
    "36227206271667",
    "3566002020360505",
    "4242 4242 4242 4242",
    "3782-822463-10005",
];

fn random(length: usize) -> String {
    let mut random = fastrand::Rng::with_seed(length as u64);
    (0..length).map(|_| random.alphanumeric()).collect()
}

fn key(kind: &str) -> String {
    format!(
        "-----BEGIN {kind}PRIVATE KEY-----\n{}/{}\n-----END {kind}PRIVATE KEY-----",
        random(50),
        random(13)
    )
}

fn in_body(body: impl AsRef<[u8]>, codings: &str) -> String {
    let mut scan = Scan::new(&[]);
    scan_body(&mut scan, body.as_ref(), codings);
    scan.names().join(" ")
}

fn zstd(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    ruzstd::encoding::compress_to_vec(bytes.as_ref(), ruzstd::encoding::CompressionLevel::Fastest)
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_card_needs_its_issuer_its_check_digit_and_to_stand_alone() {
    for card in CARDS {
        for text in
            [card.into(), format!("pay {card}."), format!("n={card}&x"), format!("1 {card} 12/30")]
        {
            assert_eq!(in_body(&text, ""), "card_number", "{text}");
        }
        for at in card.match_indices(char::is_numeric).map(|(at, _)| at) {
            let mut wrong = card.as_bytes().to_vec();
            wrong[at] = b'0' + (wrong[at] - b'0' + 1) % 10;
            assert_eq!(in_body(wrong, ""), "", "{card} at {at}");
        }
        for text in [
            format!("0.{card}"),
            format!("{card}.5"),
            format!("a{card}"),
            format!("{card}_u64"),
            format!("{card}0"),
        ] {
            assert_eq!(in_body(&text, ""), "", "{text}");
        }
    }
    for other in [
        "1234567812345670",
        "0000000000000000",
        "4242 4242-4242 4242",
        "1000 4242 4242 4242 4242",
        "4242-4242-4242-4242-abcd",
    ] {
        assert_eq!(in_body(other, ""), "", "{other}");
    }
}

#[test]
fn a_token_is_found_but_no_blank_example_signature_or_placeholder() {
    let id = format!("AKIA{}", "QWERTYUI2345ZXCV");
    let shapes = [
        ("ghp_", 36),
        ("sk-ant-api03-", 95),
        ("sk-proj-", 80),
        ("sk_live_", 24),
        ("xoxb-123-", 24),
        ("AIza", 35),
        ("npm_", 36),
        ("glpat-", 20),
    ];
    for token in
        shapes.map(|(prefix, length)| format!("{prefix}{}", random(length))).iter().chain([&id])
    {
        assert_eq!(in_body(format!("KEY={token}\n"), ""), "api_token", "{token}");
        assert_eq!(
            in_body(format!("x{token}"), "") + in_body(&token[..token.len() / 2], "").as_str(),
            "",
            "{token}"
        );
        let placeholders = [token.clone()];
        let mut scan = Scan::new(&placeholders);
        scan.header(format!("Basic {}", BASE64_STANDARD.encode(format!("me:{token}"))).as_bytes());
        assert_eq!(scan.kinds().count(), 0);
        scan.header(
            format!("basic {}", BASE64_STANDARD.encode(format!("me:gho_{}", random(37))))
                .as_bytes(),
        );
        assert_eq!(scan.names(), ["api_token"]);
    }
    for other in [
        format!("ghp_{}", "x".repeat(36)),
        format!("AKIA{}EXAMPLE", "IOSFODNN7"),
        format!("Credential={id}%2F20260101%2Fs3"),
    ] {
        assert_eq!(in_body(&other, ""), "", "{other}");
    }
}

#[test]
fn a_private_key_needs_its_bytes() {
    let encrypted =
        key("RSA ").replacen('\n', "\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00\n\n", 1);
    for text in [key(""), key("OPENSSH "), key("EC ").replace(' ', "+"), encrypted] {
        assert_eq!(in_body(&text, ""), "private_key", "{text}");
    }
    for other in [key("").replace("PRIVATE", "PUBLIC"), key("").replace(&random(50), "...")] {
        assert_eq!(in_body(&other, ""), "", "{other}");
    }
}

#[test]
fn any_three_layers_of_encoding_hide_nothing_and_invent_nothing() {
    let mut random = fastrand::Rng::with_seed(1);
    let token = format!("ghp_{}", self::random(36));
    let values = [
        (CARDS[7].into(), "card_number"),
        (key("RSA "), "private_key"),
        (token, "api_token"),
        ("4242 4242 4242 4243".into(), ""),
    ];
    for _ in 0..600 {
        let (value, expected): &(String, &str) = random.choice(&values).unwrap();
        let mut text = format!("note:\n{value}\n");
        for _ in 0..random.usize(..=3) {
            let is_json = random.bool();
            let rate = random.choice([0, 40, 255]).unwrap();
            let escape = |byte: u8| match (is_json, byte) {
                (true, b'\n') => r"\n".into(),
                (true, b'\\' | b'/') => format!("\\{}", char::from(byte)),
                (true, _) if random.u8(..255) < rate => format!("\\u{byte:04x}"),
                (false, _) if random.u8(..255) < rate || !byte.is_ascii_alphanumeric() => {
                    format!("%{byte:02X}")
                }
                _ => char::from(byte).to_string(),
            };
            text = text.bytes().map(escape).collect();
        }
        let body = match random.u8(..3) {
            0 => gzip(&text),
            1 => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            _ => text.clone().into(),
        };
        assert_eq!(in_body(body, ""), *expected, "{text}");
    }
}

#[test]
fn what_is_packed_is_opened_or_is_unscannable() {
    let card = format!("{}{}", " ".repeat(99), CARDS[0]);
    let mut zlib = ZlibEncoder::new(Vec::new(), Compression::best());
    zlib.write_all(card.as_bytes()).unwrap();
    let form = |file: &[u8]| [b"--b\r\nContent-Type: a/b\r\n\r\n", file, b"\r\n--b--"].concat();
    let packed = gzip(&card);
    for (body, codings, expected) in [
        (packed.clone(), "GZIP, identity", "card_number"),
        (zlib.finish().unwrap(), "deflate", "card_number"),
        (form(&gzip(&packed)), "", "card_number"),
        ([gzip("first"), packed.clone()].concat(), "gzip", "card_number"),
        (packed[..packed.len() - 4].into(), "gzip", "card_number unscannable"),
        (gzip("nothing"), "gzip", ""),
        (gzip(gzip(gzip(gzip("deep")))), "", "unscannable"),
        ([zstd("first"), zstd(&card)].concat(), "zstd", "card_number"),
        (form(&zstd(&packed)), "", "card_number"),
        (zstd("nothing"), "zstd", ""),
        ([zstd("nothing"), b"\x50\x2a\x4d\x18".into()].concat(), "", "unscannable"),
        (b"anything".into(), "zstd", "unscannable"),
        (b"anything".into(), "br", "unscannable"),
        (form(b"PK\x03\x04"), "", "unscannable"),
        (b"00a0 refs/heads/main0000PACK\0\0\0\x02".into(), "", "unscannable"),
        (gzip("").repeat(3000), "gzip", "unscannable"),
        (vec![b' '; MAX_BODY_BYTES + 1], "", "unscannable"),
        (format!("%{}", "5Cu0025".repeat(9)).into(), "", "unscannable"),
    ] {
        assert_eq!(in_body(&body, codings), expected, "{codings} {:?}", &body[..8]);
    }
}

#[test]
fn a_masked_text_has_no_finding_whatever_stands_around_it() {
    assert_eq!(mask(&format!("/cards/{}/pay", CARDS[0])).unwrap(), "/cards/<card_number>/pay");
    assert_eq!(
        (mask(&format!("k={}", key(""))).unwrap().as_str(), mask("/cards/1")),
        ("<private_key>", None)
    );
    let mut random = fastrand::Rng::with_seed(2);
    let pieces = ["/", "\\", "%", "25", "u00", "2F", "é", " ", "-", "\0", CARDS[0], "4242"];
    for _ in 0..5000 {
        let text: String = (0..random.usize(..8)).map(|_| random.choice(pieces).unwrap()).collect();
        assert_eq!(mask(&text).and_then(|masked| mask(&masked)), None, "{text}");
    }
}

#[test]
fn a_value_is_found_after_what_only_looks_like_an_escape_and_among_colours() {
    let card = CARDS[0];
    let token = format!("npm_{}", random(36));
    for text in [
        format!("like '%{card}%'"),
        format!("\x1b[32m{card}\x1b[m"),
        CARDS[7].replace(' ', "\u{a0}"),
    ] {
        assert_eq!(in_body(&text, ""), "card_number", "{text}");
    }
    for text in [format!(r"C:\keys\{token}"), format!(r"\u001b[01;31m\u001b[K{token}")] {
        assert_eq!(in_body(&text, ""), "api_token", "{text}");
    }
}

#[test]
fn the_files_of_a_form_and_of_a_tar_are_looked_at_and_empty_streams_are_charged() {
    let utf16: Vec<_> =
        format!("\u{feff}{}", CARDS[0]).encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(in_body([b"--a\r\n\r\n".as_slice(), &utf16].concat(), ""), "card_number");
    let tar = |member: &[u8]| gzip([&[0; 257][..], b"ustar", &[0; 250], member].concat());
    assert_eq!(in_body(tar(&gzip(CARDS[0])), ""), "card_number");
    assert_eq!(in_body(tar(b"BZh11AY&SY"), ""), "unscannable");
    assert_eq!(in_body("plain", "gzip"), "unscannable");

    // Each header's extra field spans the later headers, so that all of them lead into one stream.
    let headers = |count: u16| {
        let header = |later: u16| {
            [b"\r\n\r\n\x1f\x8b\x08\x04\0\0\0\0\0\0".as_slice(), &(16 * later).to_le_bytes()]
                .concat()
        };
        let stream = [&b"\0\0\0\xff\xff".repeat(20_000)[..], b"\x01\0\0\xff\xff", &[0; 8]].concat();
        (0..count).rev().flat_map(header).chain(stream).collect::<Vec<_>>()
    };
    assert_eq!(
        (in_body(headers(2), "").as_str(), in_body(headers(600), "").as_str()),
        ("", "unscannable")
    );
}
