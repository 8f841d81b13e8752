//! pip and `requests` through the gateway.

use super::{DENIED, NO_ADMIN_TEXT, NO_PROXY, denial, web_box};

#[test]
fn requests_works_with_and_without_the_proxy_variables() {
    let (test_box, web) = web_box("");
    test_box.write("project/client.py", include_str!("../../fixtures/clients/use_requests.py"));
    for start in ["", NO_PROXY] {
        for origin in ["https://api.test", "http://api.test"] {
            let output = test_box.shell(&format!("{start} python3 client.py {origin}"));
            assert_eq!(
                output.says(NO_ADMIN_TEXT).ok(),
                "high\n210000\nmoved\n403 refused\nstill open\n"
            );
        }
        test_box
            .shell(&format!("{start} python3 client.py https://{DENIED}"))
            .exits(1)
            .says(&denial(443));
    }
    assert_eq!(web.header("host"), ["api.test"; 20]);
    assert!(!web.paths().contains(&"/admin".into()));
}

#[test]
fn pip_installs_from_an_index() {
    let (test_box, web) = web_box("");
    test_box.publish_wheel("servers/files");
    let install = |host: &str| {
        test_box.shell(&format!(
            "export PIP_CONFIG_FILE=/dev/null PIP_DISABLE_PIP_VERSION_CHECK=1
             python3 -m pip install -q --retries 0 --target vendor --index-url https://{host}/files tides &&
             cd vendor && python3 -c 'import tides; print(tides.HIGH)'"
        ))
    };
    install(DENIED).exits(1).says(&denial(443));
    web.assert_untouched();
    assert_eq!(install("api.test").ok(), "6\n");
    assert_eq!(web.paths(), ["/files/tides/", "/files/tides/tides-1.0-py3-none-any.whl"]);
}
