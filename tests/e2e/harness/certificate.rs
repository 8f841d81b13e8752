//! Makes a certificate for a test's server, signed by a new root.

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};

use super::TestBox;

/// Writes `root.pem`, `cert.pem` and `key.pem` in a folder of the test's home.
pub fn certify(test_box: &TestBox, folder: &str, names: &[&str]) {
    let mut root = CertificateParams::default();
    root.distinguished_name.push(DnType::CommonName, "Test root");
    root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let root_key = KeyPair::generate().unwrap();
    let key = KeyPair::generate().unwrap();
    test_box.write(&format!("{folder}/root.pem"), &root.self_signed(&root_key).unwrap().pem());
    let names: Vec<_> = names.iter().map(ToString::to_string).collect();
    let leaf = CertificateParams::new(names).unwrap().signed_by(&key, &Issuer::new(root, root_key));
    test_box.write(&format!("{folder}/cert.pem"), &leaf.unwrap().pem());
    test_box.write(&format!("{folder}/key.pem"), &key.serialize_pem());
}
