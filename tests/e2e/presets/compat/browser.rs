//! Playwright, with the system's Chromium.

use super::super::Web;
use super::{box_with_tools, install};

const OPEN: &str = "const { chromium } = require(process.argv[2]);
(async () => {
    const args = ['--disable-background-networking', '--disable-component-update', '--disable-quic'];
    const browser = await chromium.launch({ executablePath: '/usr/bin/chromium', args });
    const page = await browser.newPage();
    for (const url of process.argv.slice(3)) {
        console.log(await page.goto(url).then(() => page.click('button')).then(() => page.title(), () => 'refused'));
    }
    await browser.close();
})()";
const PAGE: &str = "<!DOCTYPE html><button onclick='document.title = 2 * 3'>Tide</button>";

#[test]
fn playwright_opens_a_page_over_https_from_a_host_that_is_allowed() {
    let mut test_box = box_with_tools();
    install(&mut test_box, "playwright", "playwright-core/cli.js");
    let web = Web::start(&test_box);
    test_box
        .write("project/open.js", OPEN)
        .write("project/a.html", PAGE)
        .write("servers/files/a.html", PAGE);
    let open = r#"node open.js "$(dirname "$(realpath "$(command -v playwright)")")" "file://$PWD/a.html""#;
    // The dead proxy keeps the host's browser from calling home.
    assert_eq!(test_box.outside(&format!("all_proxy=http://127.0.0.1:1 {open}")).ok(), "6\n");

    let script =
        format!("{open} https://other.test/files/a.html https://www.other.test/files/a.html");
    let output = web.run(&test_box, "shell", &["--allow-host=other.test", "-c", &script]);
    assert_eq!(output.ok(), "6\n6\nrefused\n");
    assert!(web.server.header("host").iter().all(|host| host == "other.test"));
}
