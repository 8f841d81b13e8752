//! A Node project, with Node where nvm keeps it.

use serde_json::json;

use super::super::projects::work_and_commit;
use super::super::{Web, test_box};
use crate::harness::node_folder;

#[test]
fn a_node_project_through_nvm() {
    let mut test_box = test_box();
    let web = Web::start(&test_box);
    test_box
        .outside(&format!(
            "mkdir -p ~/.nvm/versions/node; ln -s {:?} ~/.nvm/versions/node/v22",
            node_folder()
        ))
        .ok();
    let path = format!("{}:/usr/bin:/bin", test_box.at(".nvm/versions/node/v22/bin").display());
    test_box
        .set("PATH", &path)
        .publish_package("hosts/registry.npmjs.org", "https://registry.npmjs.org");
    let scripts = json!({ "build": "node -p 'require(\"@sea/tides\").high' >built.txt", "test": "node --test" });
    test_box.write("project/package.json", &json!({ "name": "harbour", "scripts": scripts }).to_string())
        .write("project/.gitignore", "node_modules\n")
        .write("project/a.test.js", "require('node:test')('high', () => require('assert').equal(require('@sea/tides').high, 6))");
    let output =
        work_and_commit(&test_box, &web, "npm install @sea/tides; npm ci; npm run build; npm test");
    assert!(output.contains("pass 1"), "{output}");
    assert_eq!(test_box.read("project/built.txt"), "6\n");
}
