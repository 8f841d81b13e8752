//! Java's `HttpClient`, which reads neither the proxy variables nor those for certificates.

use super::servers::{Daemon, Fixture};
use super::{DENIED, NO_ADMIN_TEXT, connect, denial, site};

#[test]
fn the_default_client_works_and_meets_the_rules() {
    let site = site();
    let (http1, http2) = (Fixture::web(&site), Daemon::http2(&site));
    connect(
        &site,
        &[("api.test", http1.port), ("other.test", http2.port), (DENIED, http1.port)],
        "",
    );
    site.write("project/Fetch.java", include_str!("../../fixtures/clients/Fetch.java"));
    // It needs the locale for the accent in its folder. Over plain HTTP it offers an upgrade to h2c.
    let ran = site.shell(&format!(
        "LC_ALL=C.UTF-8 java -XX:TieredStopAtLevel=1 Fetch.java {{https,http}}://api.test/echo \
         https://other.test/echo https://api.test/admin https://{DENIED}/echo"
    ));
    assert!(ran.ok().starts_with(&("200 tide\n".repeat(3) + "403 ")), "{}", ran.stdout);
    ran.says(NO_ADMIN_TEXT).says(&denial(443));
    assert_eq!(http1.paths(), ["/echo"; 2]);
    assert_eq!(http2.paths(), ["/echo"]);
}
