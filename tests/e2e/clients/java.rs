//! Java's `HttpClient`, which reads neither the proxy variables nor those for certificates.

use super::servers::{Daemon, Fixture};
use super::{DENIED, NO_ADMIN_TEXT, connect, denial, test_box};

#[test]
fn the_default_client_works_and_meets_the_rules() {
    let test_box = test_box();
    let http1 = Fixture::web(&test_box);
    let http2 = Daemon::http2(&test_box);
    connect(
        &test_box,
        &[("api.test", http1.port), ("other.test", http2.port), (DENIED, http1.port)],
        "",
    );
    test_box.write("project/Fetch.java", include_str!("../../fixtures/clients/Fetch.java"));
    // Java needs the locale for the accent in its folder. Over plain HTTP it offers an upgrade to
    // h2c.
    let output = test_box.shell(&format!(
        "LC_ALL=C.UTF-8 java -XX:TieredStopAtLevel=1 Fetch.java {{https,http}}://api.test/echo \
         https://other.test/echo https://api.test/admin https://{DENIED}/echo"
    ));
    assert!(output.ok().starts_with(&("200 tide\n".repeat(3) + "403 ")), "{}", output.stdout);
    output.says(NO_ADMIN_TEXT).says(&denial(443));
    assert_eq!(http1.paths(), ["/echo"; 2]);
    assert_eq!(http2.paths(), ["/echo"]);
}
