//! Real Vite and Vitest in a project that has a `.env`.

use super::super::{MASK, test_box};
use crate::harness::{SECRET, agents_folder, node_folder};

const TEST: &str = "import { test, expect } from 'vitest';
test('title', () => expect(import.meta.env.VITE_TITLE).toBe('High water'));";
const CONFIG: &str = "import { loadEnv } from 'vite';
export default { define: { __KEY__: JSON.stringify(loadEnv('', '.', '').API_KEY) } };";

#[test]
fn vite_builds_and_tests_with_the_public_values() {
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
    let output = test_box.script(
        "node_modules/.bin/vite build && node_modules/.bin/vitest run && cat dist/assets/*",
    );
    let shown = output
        .never_shows(SECRET)
        .never_shows("refused")
        .says("bulkhead: masked ~/project/.env")
        .ok();
    assert!(["1 passed", "High water", MASK].iter().all(|text| shown.contains(text)), "{shown}");
}
