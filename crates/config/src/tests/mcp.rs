//! `[mcp.<name>]`.

use super::*;

const HTTP: &str = "[mcp.docs]\ntype = 'http'\ndestinations = ['docs.test/mcp']\n";
const STDIO: &str = "type = 'stdio'\ncommand = ['agent', 'serve']\n";

#[test]
fn a_server_is_a_caller_or_a_host_with_its_secret() {
    let config = Fixture::new()
        .load(&format!("{HTTP}secret.ref = 'env://K'\nsecret.holders = ['mcp.a', 'python']\n[mcp.a]\n{STDIO}timeout = '1h'\n[mcp.b]\n{STDIO}"))
        .unwrap();
    assert_eq!(config.contained_callers(), ["agent", "shell", "python", "mcp.a", "mcp.b"]);
    assert_eq!(
        config.mcp.stdio.values().map(|it| it.timeout.as_secs()).collect::<Vec<_>>(),
        [3600, 300]
    );
    assert_eq!(
        (&*config.routes[0].name, &config.routes[0].destinations),
        ("mcp.docs", &config.mcp.http["docs"])
    );
}

#[test]
fn a_wrong_server_is_refused_with_its_cause() {
    let fixture = Fixture::new();
    for (tables, cause) in [
        ("[mcp.a]\ncommand = ['agent']".into(), "missing key `mcp.a.type`"),
        ("[mcp.a]\ntype = 'sse'".into(), "write \"stdio\" or \"http\""),
        (format!("[mcp.Box]\n{STDIO}"), "as it does the built-in actions"),
        (format!("[mcp.a-b]\n{STDIO}[mcp.a_b]\n{STDIO}"), "as it does `[mcp.a-b]`"),
        (format!("[mcp.a]\n{STDIO}timeout = 'soon'"), "it is not a time"),
        (format!("[mcp.a]\n{STDIO}secret.ref = 'env://K'"), "unknown key `mcp.a.secret`"),
        (format!("{HTTP}command = ['agent']"), "unknown key `mcp.docs.command`"),
        (
            format!("{HTTP}[mcp.b]\ntype = 'http'\ndestinations = ['*.test:8443']"),
            "is that of `[mcp.docs]`",
        ),
        (
            format!("{HTTP}[egress.b]\ndestinations = ['docs.test/v1']\nsecret.ref = 'env://K'"),
            "is that of `[mcp.docs]`",
        ),
        (format!("{HTTP}[network]\ntunnels = ['docs.test:8443']"), "is that of `[mcp.docs]`"),
    ] {
        fixture.assert_refused(fixture.load(&tables), cause);
    }
}
