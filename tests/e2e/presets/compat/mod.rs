//! Real tools in the default box, with the host's behaviour as the expected value. `make test-compat` installs them, and
//! picks this module by its name.

mod browser;
mod cpython;
mod packages;
mod versions;

use super::test_box;
use crate::harness::{TestBox, agents_folder, node_folder};

/// Makes a home with Node, Go, Gradle, mise and uv on `PATH`.
fn box_with_tools() -> TestBox {
    let mut test_box = test_box();
    let folders = [
        node_folder().join("bin"),
        agents_folder().join("tools/bin"),
        agents_folder().join("python/bin"),
    ];
    let path = folders.map(|folder| folder.display().to_string()).join(":") + ":/usr/bin:/bin";
    test_box.set("PATH", &path).set("LANG", "C.UTF-8");
    test_box
}

/// Puts a program of `tests/agents/compat` on `PATH` under this name, as `npm install --global` does.
fn install(test_box: &mut TestBox, name: &str, file: &str) {
    let file = agents_folder().join("compat/node_modules").join(file);
    let link =
        format!("mkdir -p ~/bin; ln -s {file:?} ~/bin/{name}; printf %s \"$HOME/bin:$PATH\"");
    let path = test_box.outside(&link).ok().to_owned();
    test_box.set("PATH", &path);
}
