//! Issues the certificates that clients see, under the box's own authority.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rcgen::{
    CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use yasna::{ASN1Result, BERReader};

use crate::{BoxError, limits, lock};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// X.509's bound on a common name. Clients match the alternative name, which has the whole host.
const COMMON_NAME_BYTES: usize = 64;

pub struct CertificateAuthority {
    issuer: Issuer<'static, KeyPair>,
    /// The most recently used comes first.
    cache: Mutex<VecDeque<Leaf>>,
}

struct Leaf {
    host: String,
    issued: SystemTime,
    config: Arc<ServerConfig>,
}

impl CertificateAuthority {
    /// The certificate must be one that rcgen made, with its default key identifier.
    pub fn new(certificate_pem: &str, key_pem: &str) -> Result<Self, BoxError> {
        let certificate = CertificateDer::from_pem_slice(certificate_pem.as_bytes())?;
        let mut params = CertificateParams::default();
        params.distinguished_name = subject_of(&certificate).map_err(|error| error.to_string())?;
        // The parser's own error could quote the key.
        let key = KeyPair::from_pem(key_pem).map_err(|_| "its key is not PKCS #8 in PEM")?;
        Ok(Self { issuer: Issuer::new(params, key), cache: Mutex::default() })
    }

    /// The TLS settings with which to answer as `host`.
    pub fn server_config(
        &self,
        host: &str,
        now: SystemTime,
    ) -> Result<Arc<ServerConfig>, BoxError> {
        let mut cache = lock(&self.cache);
        let cached = cache.iter().position(|leaf| leaf.host == host);
        let is_fresh = |leaf: &Leaf| now.duration_since(leaf.issued).is_ok_and(|age| age < DAY);
        let leaf = match cached.and_then(|at| cache.remove(at)).filter(is_fresh) {
            Some(leaf) => leaf,
            None => Leaf { host: host.into(), issued: now, config: self.issue(host, now)? },
        };
        let config = Arc::clone(&leaf.config);
        cache.push_front(leaf);
        cache.truncate(limits::CACHED_CERTIFICATES);
        Ok(config)
    }

    fn issue(&self, host: &str, now: SystemTime) -> Result<Arc<ServerConfig>, BoxError> {
        let now = rcgen::date_time_ymd(1970, 1, 1) + now.duration_since(UNIX_EPOCH)?;
        let mut params = CertificateParams::new([host.into()])?;
        params.distinguished_name = DistinguishedName::new();
        let common_name = host.get(..COMMON_NAME_BYTES).unwrap_or(host);
        params.distinguished_name.push(DnType::CommonName, common_name);
        params.not_before = now - DAY;
        params.not_after = now + 7 * DAY;
        // OpenSSL's strict mode, which is Python's default, wants these and both key identifiers.
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // The serial number is derived from the key, so each certificate needs its own.
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(&key, &self.issuer)?;

        let mut config = ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certificate.into()], key.into())?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
        // Resuming a TLS session saves next to nothing on loopback, and each host would keep its
        // own store.
        config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config))
    }
}

/// The algorithms for both sides of the gateway.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, as docs/network.md says")]
pub fn crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Reads the sixth field of the signed part of a certificate (RFC 5280, section 4.1).
fn subject_of(certificate: &[u8]) -> ASN1Result<DistinguishedName> {
    let mut name = DistinguishedName::new();
    let mut read_attribute = |attribute: BERReader<'_, '_>| {
        attribute.read_sequence(|pair| {
            let kind = DnType::from_oid(pair.next().read_oid()?.components());
            name.push(kind, pair.next().read_utf8string()?);
            Ok(())
        })
    };
    yasna::parse_der(&field(&field(certificate, 0)?, 5)?, |subject| {
        subject.read_sequence_of(|part| part.read_set_of(&mut read_attribute))
    })?;
    Ok(name)
}

/// Returns an item of a DER sequence. The item is empty, and so fails to parse, if the sequence is
/// too short.
fn field(sequence: &[u8], index: usize) -> ASN1Result<Vec<u8>> {
    let fields = yasna::parse_der(sequence, |all| all.collect_sequence_of(|one| one.read_der()))?;
    Ok(fields.into_iter().nth(index).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::fixture::TestCa;

    #[test]
    fn a_certificate_is_reused_until_it_is_old_or_crowded_out() {
        let ca = TestCa::new();
        let authority = CertificateAuthority::new(&ca.certificate_pem, &ca.key_pem).unwrap();
        let now = SystemTime::now();
        let first = authority.server_config("a.test", now).unwrap();
        assert!(Arc::ptr_eq(&first, &authority.server_config("a.test", now + DAY / 2).unwrap()));
        assert!(!Arc::ptr_eq(&first, &authority.server_config("a.test", now + DAY).unwrap()));

        for number in 0..limits::CACHED_CERTIFICATES {
            authority.server_config(&format!("{number}.test"), now).unwrap();
        }
        let cache = authority.cache.lock().unwrap();
        assert_eq!(cache.len(), limits::CACHED_CERTIFICATES);
        assert!(cache.iter().all(|leaf| leaf.host != "a.test"));
    }
}
