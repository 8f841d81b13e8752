//! Has the gateway trust a company's certificate authority, where the operator's settings name one.

use std::collections::BTreeSet;

use bulkhead_proto::text::as_text;
use rustls_pki_types::CertificateDer;
use rustls_pki_types::pem::PemObject;

use crate::host_files::{TrustedPaths, shown};
use crate::overlay::PresetOverlay;

/// The gateway trusts the bundles there anyway.
const SYSTEM_ROOTS: [&str; 3] =
    ["/etc/pki/ca-trust", "/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"];

pub(super) fn add_to_overlay(
    overlay: &mut PresetOverlay,
    trusted_paths: &TrustedPaths<'_>,
    files: &[String],
) {
    let paths: BTreeSet<_> = files.iter().map(|path| trusted_paths.path(path)).collect();
    for path in paths.iter().filter(|path| path.is_file()) {
        let real = trusted_paths.real_if_trusted(path);
        if real
            .as_ref()
            .is_some_and(|real| SYSTEM_ROOTS.iter().any(|system| real.starts_with(system)))
        {
            continue;
        }
        let Some(flaw) = flaw(trusted_paths.read(path).as_deref()) else {
            overlay.ca_files.extend(real.map(as_text));
            continue;
        };
        overlay.warnings.push(format!(
            "the box does not trust the authority in {}, since {flaw}; name a file outside the project with only certificates, as PEM",
            shown(path, trusted_paths.host_env)
        ));
    }
}

fn flaw(text: Option<&str>) -> Option<&'static str> {
    let Some(text) = text else { return Some("it is not text, or the box could change it") };
    // The box may get the whole file.
    if text.contains("PRIVATE KEY") {
        return Some("it holds a private key");
    }
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
    (!certificates.is_ok_and(|all| !all.is_empty())).then_some("it is damaged")
}
