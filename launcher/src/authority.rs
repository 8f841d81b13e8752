//! The certificate authority of one run. In a box its key goes to the gateway, and never to a file.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, KeyPair, KeyUsagePurpose,
};

use crate::Result;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

pub struct Authority {
    pub certificate_pem: String,
    pub key_pem: String,
}

impl Authority {
    pub fn generate(run_id: &str) -> Result<Self> {
        let key = KeyPair::generate()?;
        Ok(Self {
            certificate_pem: Self::parameters(run_id)?.self_signed(&key)?.pem(),
            key_pem: key.serialize_pem(),
        })
    }

    pub fn parameters(run_id: &str) -> Result<CertificateParams> {
        let now =
            rcgen::date_time_ymd(1970, 1, 1) + SystemTime::now().duration_since(UNIX_EPOCH)?;
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, format!("Bulkhead run {run_id}"));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        params.not_before = now - DAY;
        params.not_after = now + 365 * DAY;
        Ok(params)
    }
}
