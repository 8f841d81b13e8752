//! The system's trust stores as a workload sees them, for clients that heed no variable.

#[cfg(target_os = "linux")]
pub(crate) mod browser;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use bulkhead_config::Network;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rustls_pki_types::CertificateDer;
use rustls_pki_types::pem::PemObject;

/// Relative to the box's runtime directory.
const BUNDLE: &str = "bundle.pem";
const JAVA_STORE: &str = "cacerts";
pub(crate) const BROWSER_STORE: &str = "nssdb";

pub(crate) const MACOS_BUNDLE: &str = "/private/etc/ssl/cert.pem";
/// Debian's and Arch's, Fedora's, SUSE's, then Apple's.
const BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    MACOS_BUNDLE,
];
const JAVA_STORES: [&str; 3] = [
    "/etc/ssl/certs/java/cacerts",
    "/etc/pki/java/cacerts",
    "/var/lib/ca-certificates/java-cacerts",
];

/// Each store of this host, canonical, with the file in the runtime directory that replaces it.
pub(crate) fn stores() -> Vec<(PathBuf, &'static str)> {
    let all = BUNDLES
        .map(|path| (path, BUNDLE))
        .into_iter()
        .chain(JAVA_STORES.map(|path| (path, JAVA_STORE)));
    let found = all.filter_map(|(path, ours)| Some((Path::new(path).canonicalize().ok()?, ours)));
    found.filter(|(path, _)| path.is_file()).collect()
}

/// All that a client in the box should trust, as PEM. Only in a tunnel does it meet a server's own TLS.
pub(crate) fn roots(network: &Network, authority_pem: &str) -> String {
    if network.tunnels.is_empty() {
        return authority_pem.into();
    }
    let system = BUNDLES.iter().find_map(|path| fs::read_to_string(path).ok()).unwrap_or_default();
    [&[authority_pem.into(), system], &network.extra_roots_pem[..]].concat().join("\n")
}

pub(crate) fn write_stores(runtime_dir: &Path, roots_pem: &str) -> io::Result<()> {
    let certificates: Vec<_> =
        CertificateDer::pem_slice_iter(roots_pem.as_bytes()).flatten().collect();
    fs::write(runtime_dir.join(BUNDLE), roots_pem)?;
    fs::write(runtime_dir.join(JAVA_STORE), java_store(&certificates))
}

/// A JKS file, which every version of Java reads.
fn java_store(certificates: &[CertificateDer<'_>]) -> Vec<u8> {
    const MAGIC: u32 = 0xfeed_feed;
    const VERSION: u32 = 2;
    const TRUSTED_CERTIFICATE: u32 = 2;
    const CREATED: u64 = 0;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut body = [MAGIC, VERSION, certificates.len() as u32].map(u32::to_be_bytes).concat();
    for (number, certificate) in certificates.iter().enumerate() {
        body.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        body.extend(text(&format!("bulkhead-{number}")));
        body.extend(CREATED.to_be_bytes());
        body.extend(text("X.509"));
        body.extend((certificate.len() as u32).to_be_bytes());
        body.extend(&**certificate);
    }
    // The format's checksum covers the store's usual password and a fixed phrase.
    let password: Vec<u8> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    let sum =
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password[..], b"Mighty Aphrodite", &body].concat());
    [&body, sum.as_ref()].concat()
}
