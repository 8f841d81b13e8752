//! Finds private keys, and the API tokens whose issuers give them a shape of their own.

use std::sync::LazyLock;

use memchr::memmem;
use regex::bytes::Regex;

use crate::escapes;

const TOKENS: [&str; 17] = [
    r"sk-ant-[a-z]+\d\d-[\w-]{80,}",              // Anthropic
    r"A[KS]IA[A-Z2-7]{16}",                       // AWS, the id of an access key
    r"ABSK[A-Za-z0-9+/]{100,}",                   // AWS Bedrock
    r"do[opr]_v1_[0-9a-f]{64}",                   // DigitalOcean
    r"gh[opsur]_[A-Za-z0-9]{36,}",                // GitHub
    r"github_pat_\w{82}",                         // GitHub, fine-grained
    r"glpat-[\w-]{20,}",                          // GitLab
    r"AIza[\w-]{35}",                             // Google
    r"hf_[A-Za-z]{34}",                           // Hugging Face
    r"npm_[A-Za-z0-9]{36}",                       // npm
    r"sk-(?:admin|proj|svcacct)-[\w-]{40,}",      // OpenAI
    r"sk-[A-Za-z0-9]{20}T3BlbkFJ[A-Za-z0-9]{20}", // OpenAI, older
    r"sk-or-v1-[0-9a-f]{64}",                     // OpenRouter
    r"pypi-AgE[\w-]{50,}",                        // PyPI
    r"SG\.[\w-]{22}\.[\w-]{43}",                  // SendGrid
    r"xox[abeprs]-\d+-[\w-]{20,}",                // Slack
    r"[rs]k_(?:live|test)_[A-Za-z0-9]{24,}",      // Stripe
];
/// The line before a key's own bytes, in PEM, OpenPGP and PuTTY's format, and the beginning of an age key.
const KEY_HEADS: &str = r"-----BEGIN[ +](?:[A-Z0-9]{1,12}[ +]){0,3}PRIVATE[ +]KEY(?:[ +]BLOCK)?-----|Private-Lines:[ +]\d|AGE-SECRET-KEY-1";
/// How far after its first line a key's bytes are looked for. This leaves room for the headers of
/// an encrypted key.
const KEY_SEARCH_BYTES: usize = 400;
const SCOPE_SEARCH_BYTES: usize = 32;
const MIN_KEY_RUN: usize = 40;
/// How many of a token's last 16 characters must be distinct. With fewer, it is a blank such as
/// `ghp_xxxx…`.
const MIN_DISTINCT_CHARACTERS: usize = 6;

// `(?-u)` makes a pattern match bytes, and its classes only ASCII.
static TOKEN: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(&format!("(?-u){}", TOKENS.join("|"))).ok());
static KEY_HEAD: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(&format!("(?-u){KEY_HEADS}")).ok());

/// Fails closed: if the pattern did not compile, every text counts as having a token.
pub fn has_token(text: &[u8], placeholders: &[String]) -> bool {
    let is_token = |found: regex::bytes::Match<'_>| {
        let token = found.as_bytes();
        let after = text.get(found.end()..).unwrap_or_default();
        let before = found.start().checked_sub(1).and_then(|at| text.get(at));
        let is_placeholder = |it: &String| {
            !it.is_empty()
                && (token.starts_with(it.as_bytes())
                    || memmem::find(it.as_bytes(), token).is_some())
        };
        !before.into_iter().chain(after.first()).any(u8::is_ascii_alphanumeric)
            && is_varied(token)
            && !token.ends_with(b"EXAMPLE")
            && !is_aws_signature_scope(after)
            && !placeholders.iter().any(is_placeholder)
    };
    TOKEN.as_ref().is_none_or(|pattern| pattern.find_iter(text).any(is_token))
}

/// A key needs its bytes, so source code that only quotes a key's first line does not count.
pub fn has_private_key(text: &[u8]) -> bool {
    let has_bytes = |head: regex::bytes::Match<'_>| {
        let near =
            text.get(head.end()..text.len().min(head.end() + KEY_SEARCH_BYTES)).unwrap_or_default();
        let inside = memmem::find(near, b"-----").and_then(|end| near.get(..end)).unwrap_or(near);
        let mut runs = inside.split(|byte| !byte.is_ascii_alphanumeric() && !b"+/".contains(byte));
        runs.any(|run| run.len() >= MIN_KEY_RUN && run.iter().any(u8::is_ascii_digit))
    };
    KEY_HEAD.as_ref().is_none_or(|pattern| pattern.find_iter(text).any(has_bytes))
}

fn is_varied(token: &[u8]) -> bool {
    let last: std::collections::BTreeSet<_> = token.iter().rev().take(16).collect();
    last.len() >= MIN_DISTINCT_CHARACTERS
}

/// Every signed request and presigned URL of AWS has a key's id before `/<date>/`, and no secret.
fn is_aws_signature_scope(after: &[u8]) -> bool {
    // The text is also read with its escapes, and a URL has `%2F`.
    let (after, _) = escapes::undo(after.get(..SCOPE_SEARCH_BYTES).unwrap_or(after));
    matches!(after.get(..10), Some([b'/', date @ .., b'/']) if date.iter().all(u8::is_ascii_digit))
}
