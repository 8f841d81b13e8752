//! The user's package settings hold in the box, and their passwords stay outside. `compat` has more package managers.

use super::allow::follow;
use super::network::STATUS;
use super::{TOKEN, Web, test_box};
use crate::clients::servers::FOLDER;
use crate::harness::TestBox;

/// `me:` and [`TOKEN`], in Base64.
pub const BASIC: &str = "Basic bWU6c2VjcmV0LW9mLWEtZ2F0ZXdheS03MGMz";
/// Prints any secret in the box's variables or in its home.
pub const SEARCH: &str = "(env | grep -rsIh -e secret-of -e bWU6 - ~/; true) >&2";

#[track_caller]
fn pip_downloads_from_the_company(test_box: &TestBox) {
    let web = Web::start(test_box);
    test_box.publish_wheel("servers/hosts/other.test/simple");
    let output = web.script(test_box, &format!("python3 -m pip download -q tides; {SEARCH}"));
    output.never_shows(TOKEN).never_shows("bWU6").never_shows("bulkhead: refused").ok();
    assert!(test_box.has("project/tides-1.0-py3-none-any.whl"), "{}", output.stderr);
    assert!(web.server.header("host").iter().all(|host| host == "other.test"));
    assert!(web.server.header("authorization").iter().all(|login| login == BASIC));
}

#[test]
fn pip_has_its_index_and_a_password_from_its_url_or_from_netrc() {
    let settings = format!(
        "\u{feff}# {TOKEN}\r\n[global]\r\nproxy = http://me:{TOKEN}@proxy.test\r\nindex-url = https://me:{TOKEN}@other.test/first\r\nextra-index-url =\r\n  https://me:{TOKEN}@other.test/simple\r\n"
    );
    pip_downloads_from_the_company(test_box().write(".config/pip/pip.conf", &settings));

    let netrc = format!(
        "machine pypi.org login me password no\nmachine other.test\n login me\n password {TOKEN}\n"
    );
    pip_downloads_from_the_company(
        test_box().set("PIP_INDEX_URL", "https://other.test/simple").write(".netrc", &netrc),
    );
}

#[test]
fn a_token_goes_only_with_downloads_from_its_registry_and_leaves_with_its_file() {
    let test_box = test_box();
    let web = Web::start(&test_box);
    let settings = "@corp:registry=https://other.test/echo/\nignore-scripts=true\n";
    test_box.write(".npmrc", &format!("{settings}//other.test/echo/:_authToken={TOKEN}\n"));
    let script = format!(
        "{STATUS} cat ~/.npmrc; for request in echo/tides echo/-/whoami files/tides 'echo/tides?_method=PUT' 'echo/tides -d a'; do status https://other.test/$request; done"
    );
    assert_eq!(web.script(&test_box, &script).ok(), format!("{settings}200 200 404 200 403 "));
    // A grant lets the upload pass, but not as the user.
    let upload = ["--allow-host=other.test", "-c", "curl -sd a https://other.test/echo/tides"];
    assert_eq!(web.run(&test_box, "shell", &upload).ok(), "a");
    assert_eq!(web.server.header("authorization"), [&format!("Bearer {TOKEN}"), "", "", "", ""]);

    test_box.outside("rm ~/.npmrc").ok();
    let script =
        format!("{STATUS} test ! -e ~/.npmrc && status https://other.test/echo/tides; true");
    assert_eq!(web.script(&test_box, &script).ok(), "000 ");
}

#[test]
fn no_secret_in_a_tools_settings_enters_the_box() {
    let mut test_box = test_box();
    test_box.set("GOPROXY", &format!("https://me:{TOKEN}@other.test/go,direct"));
    test_box.set("UV_DEFAULT_INDEX", &format!("https://other.test/simple?key={TOKEN}"));
    for (file, text) in [
        (
            ".cargo/config.toml",
            "[registries.corp]\nindex = 'sparse+https://other.test/index/'\ntoken = 'TOKEN'\n[env]\nA = 'TOKEN'",
        ),
        (".config/mise/config.toml", "[env]\nKEY = 'TOKEN'\n[tools]\nnode = '18'"),
        (".gradle/gradle.properties", "signing.password=TOKEN\nnexusPassword=TOKEN"),
        (
            ".gradle/init.d/corp.gradle",
            "ext.key = 'TOKEN'\nrepositories { maven { url 'https://other.test/m' } }",
        ),
        (
            ".m2/settings.xml",
            "<settings><profiles><profile><id>a</id><properties><key>TOKEN</key></properties></profile></profiles></settings>",
        ),
        (".yarnrc.yml", "npmAuthToken: TOKEN\nnodeLinker: pnp"),
    ] {
        test_box.write(file, &text.replace("TOKEN", TOKEN));
    }
    let script = format!("echo $GOPROXY $UV_DEFAULT_INDEX; cat ~/.yarnrc.yml; {SEARCH}");
    assert_eq!(
        test_box.script(&script).never_shows(TOKEN).says("a registry's URL in your variables").ok(),
        "https://other.test/go,direct https://withheld-by-bulkhead.invalid/\nnodeLinker: pnp\n"
    );
}

#[test]
fn a_local_folder_of_packages_is_named_until_it_is_granted() {
    let test_box = test_box();
    test_box.publish_wheel("wheels");
    // pip splits the setting at spaces, and the test's home has one.
    let link = tempfile::tempdir().unwrap();
    let folder = link.path().join("wheels");
    std::os::unix::fs::symlink(test_box.at("wheels"), &folder).unwrap();
    test_box.write(".pip/pip.conf", &format!("[global]\nfind-links = {}\n", folder.display()));
    let before = test_box.script("ls ../wheels 2>/dev/null");
    assert_eq!(
        follow(&test_box, &before.says("take packages from ~/wheels").stderr),
        "--read ~/wheels"
    );
    assert_eq!(test_box.script("ls ../wheels").never_shows("take packages").ok(), "tides\n");
    assert_eq!(before.stdout, "");
}

#[test]
fn cargos_token_comes_from_the_file_beside_its_config() {
    let test_box = test_box();
    let web = Web::start(&test_box);
    test_box
        .write(
            ".cargo/config.toml",
            "[registries.corp]\nindex = 'sparse+https://other.test/index/'",
        )
        .write(".cargo/credentials.toml", &format!("[registries.corp]\ntoken = '{TOKEN}'"));
    let script = format!("curl -s https://other.test/index/{{config.json,me}}; {SEARCH}");
    web.script(&test_box, &script).never_shows(TOKEN).ok();
    assert_eq!(web.server.header("authorization"), [TOKEN, ""]);
}

#[test]
fn a_token_that_is_a_common_word_damages_no_download() {
    let test_box = test_box();
    let web = Web::start(&test_box);
    test_box
        .write(".npmrc", "//other.test/files/:_authToken=dummy\n")
        .write("servers/files/tides", "dummy run");
    assert_eq!(web.script(&test_box, "curl -s https://other.test/files/tides").ok(), "dummy run");
    assert_eq!(web.server.header("authorization"), ["Bearer dummy"]);
}

#[test]
fn a_token_of_yarns_goes_to_no_registry_that_the_user_has_not_named() {
    let mut test_box = test_box();
    let web = Web::start(&test_box);
    test_box.write(
        ".yarnrc.yml",
        &format!("npmAuthToken: {TOKEN}\nnpmScopes:\n  sea:\n    npmAuthToken: {TOKEN}\n"),
    );
    let script = "curl -s https://{registry.yarnpkg.com,other.test}/@sea%2Ftides; true";
    web.script(&test_box, script).ok();
    web.script(test_box.set("YARN_NPM_REGISTRY_SERVER", "https://other.test"), script).ok();
    assert_eq!(
        web.server.header("host"),
        ["registry.yarnpkg.com", "registry.yarnpkg.com", "other.test"]
    );
    assert_eq!(web.server.header("authorization"), ["", "", &format!("Bearer {TOKEN}")]);
}

#[test]
fn a_file_that_is_not_valid_or_that_the_box_can_write_is_named_and_opens_no_host() {
    let test_box = test_box();
    let web = Web::start(&test_box);
    test_box
        .write("project/npmrc", "registry=https://other.test\n")
        .write(".m2/settings.xml", "<settings>https://other.test");
    test_box.outside("ln -s project/npmrc ~/.npmrc").ok();
    web.script(&test_box, "cat ~/.m2/settings.xml; curl https://other.test/echo")
        .says("may be able to change ~/.npmrc")
        .says("~/.m2/settings.xml is not valid")
        .says("[default-deny]");
    web.server.assert_untouched();
    assert_eq!(test_box.script("cat ~/.npmrc").ok(), "registry=https://other.test\n");
}

#[test]
fn each_start_puts_the_settings_back_whatever_the_box_left_in_their_place() {
    let test_box = test_box();
    let settings = "[global]\nindex-url=https://other.test/simple\n";
    test_box.write(".pip/pip.conf", settings);
    for damage in [
        "echo >~/.pip/pip.conf",
        "rm ~/.pip/pip.conf; mkdir ~/.pip/pip.conf",
        "rm -r ~/.pip; mkdir elsewhere; ln -s \"$PWD/elsewhere\" ~/.pip",
        "ls elsewhere",
    ] {
        assert_eq!(test_box.script(&format!("cat ~/.pip/pip.conf; {damage}")).ok(), settings);
    }
}

#[test]
fn a_companys_authority_is_trusted_unless_the_box_can_write_its_file() {
    let mut test_box = test_box();
    let mut web = Web::start(&test_box);
    web.flags.retain(|flag| !flag.starts_with("--ca-file"));
    let script = format!("{STATUS} status https://pypi.org/echo");
    test_box.outside("cp ../servers/root.pem .").ok();
    let root = test_box.read(&format!("{FOLDER}/root.pem"));
    test_box.write("cut.pem", &format!("{root}{}", &root[..100]));
    for (file, status) in
        [("project/root.pem", "502 "), ("cut.pem", "502 "), ("servers/root.pem", "200 ")]
    {
        let path = test_box.at(file);
        test_box.set("NODE_EXTRA_CA_CERTS", path.to_str().unwrap());
        let output = web.script(&test_box, &script);
        assert_eq!(output.ok(), status);
        assert_eq!(output.stderr.contains("does not trust the authority"), status != "200 ");
    }
}
