//! A server's certificate, from a root that is made for it.

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};

use super::TestBox;

/// Writes `root.pem`, `cert.pem` and `key.pem` in a folder of the site.
pub fn certify(site: &TestBox, folder: &str, names: &[&str]) {
    let mut root = CertificateParams::default();
    root.distinguished_name.push(DnType::CommonName, "Test root");
    root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let (root_key, key) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap());
    site.write(&format!("{folder}/root.pem"), &root.self_signed(&root_key).unwrap().pem());
    let names: Vec<_> = names.iter().map(ToString::to_string).collect();
    let leaf = CertificateParams::new(names).unwrap().signed_by(&key, &Issuer::new(root, root_key));
    site.write(&format!("{folder}/cert.pem"), &leaf.unwrap().pem());
    site.write(&format!("{folder}/key.pem"), &key.serialize_pem());
}
