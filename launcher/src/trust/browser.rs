//! The store in which Chromium looks for a user's authorities. It heeds no variable and no bundle of the system's.
//!
//! The store is NSS's database of PKCS #11 objects: a row for each object, and a column for each attribute, named `a` and
//! the attribute's number in hexadecimal.

use std::fs;
use std::path::Path;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rusqlite::{Connection, params};
use rustls_pki_types::CertificateDer;
use rustls_pki_types::pem::PemObject;
use webpki::EndEntityCert;

use crate::Result;

/// Class, token, private, label, value, certificate type, issuer, serial number, subject, id, SHA-1 and trust for servers.
const TABLE: &str = "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
    CREATE TABLE nssPublic (id PRIMARY KEY UNIQUE ON CONFLICT ABORT, a0, a1, a2, a3, a11, a80, a81, a82, a101, a102, ace5363b4, ace536358)";
/// A certificate, and an object that trusts it to vouch for servers.
const ROWS: &str = "INSERT INTO nssPublic VALUES
    (1, x'00000001', x'01', x'00', ?1, ?2, x'00000000', ?3, ?4, ?3, ?5, NULL, NULL),
    (2, x'ce534353', x'01', x'00', NULL, NULL, NULL, ?3, ?4, NULL, NULL, ?5, x'ce534352')";

/// Makes the folder, with a store that trusts the run's authority.
pub(crate) fn write(folder: &Path, authority_pem: &str) -> Result<()> {
    const INTEGER: u8 = 0x02;
    const SEQUENCE: u8 = 0x30;
    let der =
        CertificateDer::from_pem_slice(authority_pem.as_bytes()).map_err(|it| it.to_string())?;
    let certificate = EndEntityCert::try_from(&der).map_err(|it| it.to_string())?;
    // INVARIANT: the authority's name and number are under 128 bytes, so one byte gives their length.
    let encoded = |tag: u8, content: &[u8]| [&[tag, content.len() as u8], content].concat();
    let name = encoded(SEQUENCE, certificate.subject());
    let serial = encoded(INTEGER, certificate.serial());
    let hash = digest(&SHA1_FOR_LEGACY_USE_ONLY, &der);

    fs::create_dir(folder)?;
    let database = Connection::open(folder.join("cert9.db"))?;
    database.execute_batch(TABLE)?;
    database.execute(ROWS, params![b"Bulkhead", &*der, name, serial, hash.as_ref()])?;
    Ok(())
}
