//! Signs a request for AWS, in place of whatever the client signed it with.

use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
    UriPathNormalizationMode, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use bulkhead_canonical::percent;
use bulkhead_checkpoint::proto::Secret;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HOST, HeaderName, HeaderValue};
use http::request::Parts;
use ring::digest::{SHA256, digest};

use super::placement::rewrite_query;
use crate::refusal::HardDeny;
use crate::scrub::Scrubber;
use crate::{BoxError, limits};

const CONTENT_HASH: &str = "x-amz-content-sha256";
const UNSIGNED: [&str; 2] = ["UNSIGNED-PAYLOAD", "STREAMING-UNSIGNED-PAYLOAD-TRAILER"];
/// The headers of the client's own signature, besides `Authorization`. A presigned URL has these in
/// its query.
#[rustfmt::skip]
const OLD_SIGNATURE_HEADERS: [&str; 8] = [
    "x-amz-algorithm", CONTENT_HASH, "x-amz-credential", "x-amz-date", "x-amz-expires",
    "x-amz-security-token", "x-amz-signature", "x-amz-signedheaders",
];
/// For a client that has not signed: hosts whose service signs under another name.
const ALIASES: [(&str, &str); 6] = [
    ("bedrock-agent", "bedrock"),
    ("bedrock-agent-runtime", "bedrock"),
    ("bedrock-runtime", "bedrock"),
    ("email", "ses"),
    ("s3-accelerate", "s3"),
    ("s3-control", "s3"),
];
/// The library panics if a URL outgrows 64 KiB once it is escaped. AWS itself takes no more than this.
const MAX_URL_BYTES: usize = 16 << 10;
const GLOBAL_REGION: &str = "us-east-1";

pub struct Signer {
    secret: Secret,
    scope: SigningScope,
    /// What stands for the body in the signature.
    payload: String,
}

#[derive(Debug, PartialEq)]
pub struct SigningScope {
    pub service: String,
    pub region: String,
}

/// How much of the body to buffer for signing. A large body is not held if the client has said what
/// to sign for it. The server checks that.
pub fn bytes_to_hold(head: &Parts) -> usize {
    match stated_payload(head) {
        None => limits::SIGNED_BYTES,
        Some(word) if UNSIGNED.contains(&word) || !head.headers.contains_key(CONTENT_LENGTH) => 0,
        Some(_) => limits::QUICK_MEASURE_BYTES,
    }
}

fn stated_payload(head: &Parts) -> Option<&str> {
    let word = head.headers.get(CONTENT_HASH)?.to_str().ok()?;
    let is_hash = word.len() == 64 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    (is_hash || UNSIGNED.contains(&word)).then_some(word)
}

impl Signer {
    pub fn new(secret: Secret, host: &str, head: &Parts) -> Result<Self, HardDeny> {
        if head
            .headers
            .get(CONTENT_HASH)
            .is_some_and(|word| word.as_bytes().starts_with(b"STREAMING-AWS4"))
        {
            return Err(HardDeny::Unusable(
                "the client signs each chunk; turn its chunked encoding off",
            ));
        }
        if head.uri.path_and_query().is_some_and(|target| target.as_str().len() > MAX_URL_BYTES) {
            return Err(HardDeny::Unusable("the URL is over 16 KiB, so it cannot be signed"));
        }
        let authorization = head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let scope = SigningScope::new(host, authorization.unwrap_or_default())
            .ok_or(HardDeny::Unusable("neither the host nor a signature names an AWS service"))?;
        Ok(Self { secret, scope, payload: String::new() })
    }

    /// Chooses what to sign for the body. `body` is absent if it was not held.
    pub fn take_body(&mut self, head: &Parts, body: Option<&[u8]>) -> Result<(), HardDeny> {
        self.payload = match (stated_payload(head), body) {
            (Some(word), _) if UNSIGNED.contains(&word) => word.into(),
            (_, Some(body)) => bulkhead_checkpoint::text::hex(digest(&SHA256, body)),
            (Some(hash), None) => hash.into(),
            (None, None) if self.scope.is_s3() => UNSIGNED[0].into(),
            (None, None) => {
                return Err(HardDeny::Unusable(
                    "the body is too large or too slow to hold, so it cannot be signed",
                ));
            }
        };
        Ok(())
    }

    /// S3 checks the signature against its own encoding of the key, which escapes more than a URL
    /// must. This comes before the decision, so that a rule sees the path that is sent.
    pub fn encode_s3_path(&self, head: &mut Parts) -> Result<(), BoxError> {
        if !self.scope.is_s3() {
            return Ok(());
        }
        if head.uri.path().contains('+') {
            return Err(
                "S3 reads a `+` in a key as a space, and other stores do not; write %2B or %20"
                    .into(),
            );
        }
        let path = percent::encode(head.uri.path(), "%/");
        head.uri = match head.uri.query() {
            Some(query) => format!("{path}?{query}").try_into()?,
            None => path.try_into()?,
        };
        Ok(())
    }

    pub fn sign(&self, head: &mut Parts, now: SystemTime) -> Result<(), BoxError> {
        let stated_hash = head.headers.contains_key(CONTENT_HASH);
        for name in OLD_SIGNATURE_HEADERS.into_iter().chain([AUTHORIZATION.as_str()]) {
            head.headers.remove(name);
        }
        rewrite_query(
            head,
            |key| OLD_SIGNATURE_HEADERS.contains(&&*key.to_ascii_lowercase()),
            None,
        )?;

        let mut settings = SigningSettings::default();
        if self.scope.is_s3() {
            settings.percent_encoding_mode = PercentEncodingMode::Single;
            settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        }
        if self.scope.is_s3() || stated_hash {
            settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        }
        let Secret { text, aws_key_id, aws_session_token, .. } = &self.secret;
        let identity =
            Credentials::new(aws_key_id, text, aws_session_token.clone(), None, "profile").into();
        let params = SigningParams::builder().identity(&identity).time(now).settings(settings);
        let params = params.region(&self.scope.region).name(&self.scope.service).build()?;

        let is_signed = |name: &HeaderName| {
            matches!(*name, HOST | CONTENT_TYPE)
                || name == "content-md5"
                || name.as_str().starts_with("x-amz")
        };
        let headers = head.headers.iter().filter(|(name, _)| is_signed(name));
        let headers =
            headers.map(|(name, value)| Ok((name.as_str(), str::from_utf8(value.as_bytes())?)));
        let headers = headers.collect::<Result<Vec<_>, BoxError>>()?;
        let host = head.headers.get(HOST).ok_or("the request has lost its host")?.to_str()?;
        let url = format!("https://{host}{}", head.uri);
        let body = SignableBody::Precomputed(self.payload.clone());
        let request = SignableRequest::new(head.method.as_str(), url, headers.into_iter(), body)?;
        let (instructions, _) = sign(request, &params.into())?.into_parts();
        for (name, value) in instructions.headers() {
            let mut value = HeaderValue::from_str(value)?;
            value.set_sensitive(true);
            head.headers.insert(HeaderName::try_from(name)?, value);
        }
        Ok(())
    }

    /// AWS quotes the session token when it refuses a signature. An object's length must stay as stated.
    pub fn scrubber(&self) -> Scrubber {
        let secrets = self.secret.aws_session_token.iter().chain([&self.secret.text]);
        Scrubber::new(secrets.map(String::as_str)).keeping_length()
    }
}

impl SigningScope {
    /// The client's signing name is kept, since many a service signs under a name that its host does not show. The
    /// region is the host's, if that has one.
    pub fn new(host: &str, authorization: &str) -> Option<Self> {
        let signed = Self::of_signature(authorization);
        let suffixes = [".amazonaws.com", ".amazonaws.com.cn", ".api.aws"];
        let Some(name) = suffixes.iter().find_map(|suffix| host.strip_suffix(suffix)) else {
            return signed;
        };
        let mut labels: Vec<&str> =
            name.split('.').filter(|label| !matches!(*label, "dualstack" | "vpce")).collect();
        // An older form joins the two, as in `s3-eu-west-1`.
        if let Some(region) =
            labels.last().and_then(|last| last.strip_prefix("s3-")).filter(|rest| is_region(rest))
        {
            labels.pop();
            labels.extend(["s3", region]);
        }
        let region =
            labels.iter().rposition(|label| is_region(label)).filter(|at| at + 2 >= labels.len());
        let region = region.map(|at| labels.remove(at));
        let label = labels.last()?.trim_end_matches("-fips");
        let alias = ALIASES.iter().find(|(host, _)| *host == label).map(|(_, service)| *service);
        let stated = signed.as_ref().map(|scope| &*scope.service);
        Some(Self {
            service: stated.or(alias).unwrap_or(label).into(),
            region: region
                .or(signed.as_ref().map(|scope| &*scope.region))
                .unwrap_or(GLOBAL_REGION)
                .into(),
        })
    }

    fn of_signature(authorization: &str) -> Option<Self> {
        let scope = authorization.split_once("Credential=")?.1.split([',', ' ']).next()?;
        let is_word = |text: &str| {
            (1..=64).contains(&text.len())
                && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        };
        match scope.split('/').collect::<Vec<_>>()[..] {
            [_, _, region, service, "aws4_request"] if is_word(region) && is_word(service) => {
                Some(Self { service: service.into(), region: region.into() })
            }
            _ => None,
        }
    }

    fn is_s3(&self) -> bool {
        self.service.starts_with("s3") && !matches!(&*self.service, "s3tables" | "s3vectors")
    }
}

/// Whether a label looks like a region, such as `us-west-2`, `us-gov-east-1` or `eusc-de-east-1`.
fn is_region(label: &str) -> bool {
    let is_word =
        |word: &&str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_lowercase());
    match &label.split('-').collect::<Vec<_>>()[..] {
        [words @ .., number] => {
            words.len() >= 2 && words.iter().all(is_word) && number.parse::<u8>().is_ok()
        }
        [] => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_client_or_else_the_host_gives_the_service() {
        let signed = |scope: &str| {
            format!("AWS4-HMAC-SHA256 Credential=K/20260101/{scope}/aws4_request, Signature=0")
        };
        for (host, client, expected) in [
            (
                "bedrock-runtime.us-west-2.amazonaws.com",
                "eu-west-1/bedrock",
                Some("us-west-2/bedrock"),
            ),
            (
                "streams.dynamodb.us-east-1.amazonaws.com",
                "us-east-1/dynamodb",
                Some("us-east-1/dynamodb"),
            ),
            (
                "data-ats.iot.us-east-1.amazonaws.com",
                "us-east-1/iotdata",
                Some("us-east-1/iotdata"),
            ),
            ("bedrock-runtime-fips.us-gov-west-1.amazonaws.com", "", Some("us-gov-west-1/bedrock")),
            ("my.bucket.s3.dualstack.eu-west-1.amazonaws.com", "", Some("eu-west-1/s3")),
            ("logs-us-west-1.s3-eu-west-1.amazonaws.com", "", Some("eu-west-1/s3")),
            ("bucket.s3.amazonaws.com", "eu-west-1/s3", Some("eu-west-1/s3")),
            ("iam.amazonaws.com", "", Some("us-east-1/iam")),
            ("api.ecr.us-east-2.amazonaws.com", "", Some("us-east-2/ecr")),
            ("search-a.us-east-2.es.amazonaws.com", "", Some("us-east-2/es")),
            ("lambda.us-east-2.api.aws", "", Some("us-east-2/lambda")),
            ("runtime-v2-lex.us-east-1.amazonaws.com", "us-east-1/lex", Some("us-east-1/lex")),
            ("store.test", "auto/s3", Some("auto/s3")),
            ("store.test", "a b/s3", None),
            ("notamazonaws.com", "", None),
        ] {
            let found = SigningScope::new(host, &signed(client))
                .map(|it| format!("{}/{}", it.region, it.service));
            assert_eq!(found.as_deref(), expected, "{host}");
        }
    }
}
