//! The system's trust stores as a workload sees them, for clients that heed no variable.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

use crate::authority::Authority;

/// In the stage.
const BUNDLE: &str = "bundle.pem";
const JAVA_STORE: &str = "cacerts";

/// Debian's and Arch's, Fedora's, then SUSE's.
const BUNDLES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];
const JAVA_STORES: [&str; 3] = [
    "/etc/ssl/certs/java/cacerts",
    "/etc/pki/java/cacerts",
    "/var/lib/ca-certificates/java-cacerts",
];

/// Each store of this host, canonical, with the file in the stage that replaces it.
pub(crate) fn stores() -> Vec<(PathBuf, &'static str)> {
    let all = BUNDLES
        .map(|path| (path, BUNDLE))
        .into_iter()
        .chain(JAVA_STORES.map(|path| (path, JAVA_STORE)));
    let found = all.filter_map(|(path, ours)| Some((Path::new(path).canonicalize().ok()?, ours)));
    found.filter(|(path, _)| path.is_file()).collect()
}

pub(crate) fn write_stores(stage: &Path, authority: &Authority) -> io::Result<()> {
    // TLS in a tunnel is the server's own, so the system's roots stay.
    let system = BUNDLES.iter().find_map(|path| fs::read(path).ok()).unwrap_or_default();
    fs::write(stage.join(BUNDLE), [authority.certificate_pem.as_bytes(), &system].concat())?;
    fs::write(stage.join(JAVA_STORE), java_store(&authority.certificate_der))
}

/// A JKS file, which every version of Java reads, with one trusted certificate.
fn java_store(certificate: &[u8]) -> Vec<u8> {
    const MAGIC: u32 = 0xfeed_feed;
    const VERSION: u32 = 2;
    const TRUSTED_CERTIFICATE: u32 = 2;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let (entries, created) = (1, 0u64);
    let body = [
        [MAGIC, VERSION, entries, TRUSTED_CERTIFICATE].map(u32::to_be_bytes).as_flattened(),
        &text("bulkhead"),
        &created.to_be_bytes(),
        &text("X.509"),
        &(certificate.len() as u32).to_be_bytes(),
        certificate,
    ]
    .concat();
    // The format's checksum covers the store's usual password and a fixed phrase.
    let password: Vec<u8> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    let sum =
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password[..], b"Mighty Aphrodite", &body].concat());
    [&body, sum.as_ref()].concat()
}
