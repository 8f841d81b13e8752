//! Version managers choose in the box what they choose on the host.

use super::super::Web;
use super::super::projects::install_rustup;
use super::box_with_tools;

#[test]
fn a_mise_shim_runs_the_users_version_or_the_projects() {
    let mut test_box = box_with_tools();
    let path = test_box.outside("printf %s \"$HOME/.local/share/mise/shims:$PATH\"").stdout;
    for version in ["16.0.0", "18.0.0"] {
        let node = format!(".local/share/mise/installs/node/{version}/bin/node");
        test_box.write(&node, &format!("#!/bin/sh\necho v{version}"));
    }
    test_box
        .set("PATH", &path)
        .write(".config/mise/config.toml", "[tools]\nnode = '18.0.0'\n[settings]\noffline = true")
        .write("project/old/mise.toml", "[tools]\nnode = '16.0.0'\n[env]\nA = 'a'");
    test_box.outside("mise trust old && mise reshim").ok();
    let script = "node -v; cd old; node -v";
    assert_eq!(test_box.outside(script).ok(), "v18.0.0\nv16.0.0\n");
    assert_eq!(test_box.script(script).ok(), "v18.0.0\nv16.0.0\n");
}

#[test]
fn rustup_installs_a_pinned_toolchain_for_the_box_alone() {
    let mut test_box = box_with_tools();
    install_rustup(&mut test_box);
    let web = Web::start(&test_box);
    let host = test_box.outside("rustc --print host-tuple").ok().trim().to_owned();
    test_box
        .write("servers/rustc/rust-installer-version", "3")
        .write("servers/rustc/components", "rustc")
        .write("servers/rustc/rustc/manifest.in", "file:bin/rustc")
        .write("servers/rustc/rustc/bin/rustc", "#!/bin/sh\necho rustc 1.70.0")
        .write("project/old/rust-toolchain.toml", "[toolchain]\nchannel = '1.70.0'");
    let dist = "servers/hosts/static.rust-lang.org/dist";
    let pack = format!(
        "mkdir -p ~/{dist}; tar cz -C ~/servers rustc | tee ~/{dist}/rustc.tar.gz | sha256sum"
    );
    let hash = test_box.outside(&pack).ok()[..64].to_owned();
    let package = |name: &str| {
        format!(
            "[pkg.{name}]\nversion = '1.70.0'\n[pkg.{name}.target.{host}]\navailable = true
             url = 'https://static.rust-lang.org/dist/rustc.tar.gz'\nhash = '{hash}'\n"
        )
    };
    let channel = format!(
        "manifest-version = '2'\ndate = '2023-06-01'\n{}{}components = [{{ pkg = 'rustc', target = '{host}' }}]",
        package("rustc"),
        package("rust")
    );
    test_box.write(&format!("{dist}/channel-rust-1.70.0.toml"), &channel);
    test_box
        .outside(&format!("cd ~/{dist}; for it in *.toml; do sha256sum $it >$it.sha256; done"))
        .ok();

    let usual = test_box.outside("rustc -V").stdout;
    let output = web.script(&test_box, "rustc -V; cd old; rustc -V");
    assert_eq!(output.ok(), format!("{usual}rustc 1.70.0\n"));
    assert_eq!(test_box.outside("ls ~/.rustup/toolchains").ok(), "own\n");
}
