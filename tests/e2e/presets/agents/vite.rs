//! Real Vite and Vitest in the default box.

use super::super::{MASK, test_box};
use crate::harness::{Running, SECRET, TestBox, agents_folder, node_folder};

const TEST: &str = "import { test, expect } from 'vitest';
test('title', () => expect(import.meta.env.VITE_TITLE).toBe('High water'));";
const CONFIG: &str = "import { loadEnv } from 'vite';
export default { define: { __KEY__: JSON.stringify(loadEnv('', '.', '').API_KEY) } };";

/// Starts the dev server, and stands in for a browser: it prints two files at the start and whenever it is told to reload.
const BROWSER: &str = "import { createServer } from 'vite';
const server = await (await createServer({ server: { host: '127.0.0.1', port: 0 } })).listen();
const address = `127.0.0.1:${server.httpServer.address().port}`;
const files = ['a.js', 'b.js'];
const get = async (file) => (await fetch(`http://${address}/${file}`)).text();
const load = async () => console.log(...(await Promise.all(files.map(get))), 'loaded');
while (!files.every((file) => server.watcher.getWatched()[process.cwd()]?.includes(file)))
  await new Promise((done) => setTimeout(done, 10));
new WebSocket(`ws://${address}`, 'vite-hmr').onmessage = load;";

fn project() -> TestBox {
    let mut test_box = test_box();
    test_box
        .set("PATH", &format!("{}:/usr/bin:/bin", node_folder().join("bin").display()))
        .write("project/.env", &format!("API_KEY={SECRET}\nVITE_TITLE=\"High water\"\n"))
        .write("project/package.json", r#"{"type": "module"}"#)
        .write("project/index.html", r#"<script type="module" src="/main.js"></script>"#)
        .write("project/main.js", "console.log(import.meta.env.VITE_TITLE, __KEY__)")
        .write("project/main.test.js", TEST)
        .write("project/vite.config.js", CONFIG);
    test_box.outside(&format!("cp -a {:?} .", agents_folder().join("vite/node_modules"))).ok();
    test_box
}

#[test]
fn vite_reloads_after_an_outside_edit() {
    let test_box = project();
    test_box
        .write("project/browser.js", BROWSER)
        .write("project/a.js", "")
        .write("project/b.js", "");
    let mut running =
        Running::start(&mut test_box.in_folder("project", &["run", "node", "browser.js"]));
    running.expect("loaded");
    // Vite's watcher drops a file's second change within 50 ms, so each edit has a file of its own.
    for (edit, text) in [
        ("echo 'console.log(\"in place\")' >>a.js", "in place"),
        ("echo 'console.log(\"by a rename\")' >new; mv new b.js", "by a rename"),
    ] {
        test_box.outside(edit).ok();
        running.expect(text);
    }
    // The file is masked, and Vite restarts for it.
    test_box.outside("echo VITE_LOW=1 >>.env").ok();
    running.expect(".env changed");
}

#[test]
fn vite_builds_and_tests_with_the_public_values() {
    let output = project().script(
        "node_modules/.bin/vite build && node_modules/.bin/vitest run && cat dist/assets/*",
    );
    let shown = output
        .never_shows(SECRET)
        .never_shows("refused")
        .says("bulkhead: masked ~/project/.env")
        .ok();
    assert!(["1 passed", "High water", MASK].iter().all(|text| shown.contains(text)), "{shown}");
}
