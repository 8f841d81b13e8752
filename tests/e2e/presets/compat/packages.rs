//! Package managers, with the settings of a user whose company has a registry at `other.test`. Its package is `tides`.

use std::collections::BTreeSet;

use super::super::registries::{BASIC, SEARCH};
use super::super::{TOKEN, Web};
use super::{box_with_tools, install};
use crate::harness::TestBox;

const REGISTRY: &str = "servers/hosts/other.test";
const PNPMS: [&str; 2] = ["pnpm/pnpm", "pnpm-10/bin/pnpm.cjs"];
const HIGH: &str = "node -p 'require(\"@sea/tides\").high'";

/// Runs a script on the host, with the server as its proxy for every name.
#[track_caller]
fn on_the_host(test_box: &TestBox, web: &Web, script: &str) -> String {
    let port = web.server.port;
    let proxy = format!(
        r#"root=~/servers/root.pem store=~/servers/root.jks proxy=http://127.0.0.1:{port}
        [ -e "$store" ] || keytool -importcert -noprompt -file "$root" -keystore "$store" -storepass changeit
        export HTTPS_PROXY=$proxy http_proxy=$proxy https_proxy=$proxy YARN_HTTPS_PROXY=$proxy SSL_CERT_FILE=$root NODE_EXTRA_CA_CERTS=$root
        export JAVA_TOOL_OPTIONS="-Duser.home='$HOME' -Dhttps.proxyHost=127.0.0.1 -Dhttps.proxyPort={port} \
            -Djavax.net.ssl.trustStore='$store' -Djavax.net.ssl.trustStorePassword=changeit""#
    );
    test_box.outside(&format!("{proxy}\n{script}")).ok().into()
}

/// The host and the password of each request that names the private package.
fn private_requests(web: &Web) -> BTreeSet<(String, String)> {
    let all = web.server.header("host").into_iter().zip(web.server.header("authorization"));
    all.zip(web.server.paths())
        .filter(|(_, path)| path.contains("tides"))
        .map(|(it, _)| it)
        .collect()
}

/// Runs the script in two new homes, on the host and in the box. It must end with the package's `6` in both.
#[track_caller]
fn works_as_on_the_host(prepare: impl Fn(&mut TestBox), script: &str, login: &str) {
    let start = || {
        let mut test_box = box_with_tools();
        prepare(test_box.set("CORP", TOKEN));
        (Web::start(&test_box), test_box)
    };
    let (web, test_box) = start();
    let expected = on_the_host(&test_box, &web, script);
    assert_eq!(expected.lines().last(), Some("6"), "{script}");
    assert!(private_requests(&web).iter().all(|(host, _)| host == "other.test"), "{script}");

    let (web, test_box) = start();
    let output = web.script(&test_box, &format!("{script} && {SEARCH}"));
    output
        .never_shows(TOKEN)
        .never_shows("bWU6")
        .never_shows("bulkhead: refused")
        .never_shows("bulkhead: warning");
    assert_eq!(output.ok(), expected, "{script}");
    assert_eq!(private_requests(&web), [("other.test".into(), login.into())].into(), "{script}");
}

fn with_an_npm_registry(test_box: &mut TestBox) {
    test_box.publish_package("hosts/other.test/npm", "https://other.test/npm");
    test_box
        .write("project/package.json", r#"{ "name": "harbour", "version": "1.0.0", "license": "MIT" }"#)
        .write(".npmrc", "@sea:registry=https://other.test/npm/\n//other.test/npm/:_authToken=${CORP}\nupdate-notifier=false\n")
        .write(".yarnrc", "disable-self-update-check true\n");
}

#[test]
fn npm_pnpm_and_yarn() {
    let bearer = format!("Bearer {TOKEN}");
    works_as_on_the_host(
        with_an_npm_registry,
        &format!("npm install --no-audit @sea/tides >&2 && {HIGH}"),
        &bearer,
    );
    for (name, file) in [("pnpm", PNPMS[0]), ("pnpm", PNPMS[1]), ("yarn", "yarn/bin/yarn.js")] {
        let prepare = |test_box: &mut TestBox| {
            with_an_npm_registry(test_box);
            install(test_box, name, file);
        };
        works_as_on_the_host(prepare, &format!("{name} add @sea/tides >&2 && {HIGH}"), &bearer);
    }
}

#[test]
fn modern_yarn() {
    let prepare = |test_box: &mut TestBox| {
        with_an_npm_registry(test_box);
        install(test_box, "yarn", "yarn-berry/bin/yarn.js");
        test_box.write(
            ".yarnrc.yml",
            "enableTelemetry: false\nnpmScopes:\n  sea:\n    npmRegistryServer: https://other.test/npm\n    npmAuthToken: ${CORP}\n",
        );
    };
    works_as_on_the_host(
        prepare,
        &format!("yarn add @sea/tides >&2 && yarn {HIGH}"),
        &format!("Bearer {TOKEN}"),
    );
}

#[test]
fn bun() {
    let prepare = |test_box: &mut TestBox| {
        with_an_npm_registry(test_box);
        install(
            test_box,
            "bun",
            &format!(
                "@oven/bun-linux-{}/bin/bun",
                if cfg!(target_arch = "x86_64") { "x64" } else { "aarch64" }
            ),
        );
        let settings =
            "[install.scopes]\nsea = { url = 'https://other.test/npm/', token = '$CORP' }";
        test_box.write(".npmrc", "").write(".bunfig.toml", settings);
    };
    works_as_on_the_host(
        prepare,
        &format!("bun add @sea/tides >&2 && {HIGH}"),
        &format!("Bearer {TOKEN}"),
    );
}

#[test]
fn bundler_and_gem() {
    let prepare = |test_box: &mut TestBox| {
        let spec = "Gem::Specification.new('tides', '1.0') { |it| it.files = ['lib/tides.rb']; it.summary = it.author = 'Tides' }";
        test_box
            .write("servers/gem/tides.gemspec", spec)
            .write("servers/gem/lib/tides.rb", "puts 6")
            .write(
                ".bundle/config",
                "---\nBUNDLE_MIRROR__HTTPS://RUBYGEMS__ORG/: \"https://other.test/ruby/\"\n",
            )
            .write(".gemrc", "---\n:sources:\n- https://other.test/ruby/\n")
            .write("project/Gemfile", "source 'https://rubygems.org'\ngem 'tides'\n");
        let publish = format!(
            "cd ~/servers/gem; to=~/{REGISTRY}/ruby; mkdir -p \"$to/gems\"; gem build -o \"$to/gems/tides-1.0.gem\" && gem generate_index -d \"$to\""
        );
        test_box.outside(&publish).ok();
    };
    works_as_on_the_host(
        prepare,
        "export BUNDLE_PATH=vendor; bundle install >&2 && bundle exec ruby -e 'require %(tides)'",
        "",
    );
    works_as_on_the_host(
        prepare,
        "gem install --user-install -N tides >&2 && ruby -e 'require %(tides)'",
        "",
    );
}

#[test]
fn pnpm_goes_on_with_what_the_other_side_installed() {
    for pnpm in PNPMS {
        let mut test_box = box_with_tools();
        with_an_npm_registry(test_box.set("CORP", TOKEN));
        install(&mut test_box, "pnpm", pnpm);
        let web = Web::start(&test_box);
        let add = |name: &str| {
            format!("pnpm add {name}@npm:@sea/tides >&2 && node -p 'require(\"{name}\").high'")
        };
        assert_eq!(on_the_host(&test_box, &web, &add("a")), "6\n");
        assert_eq!(web.script(&test_box, &add("b")).ok(), "6\n");
        assert_eq!(on_the_host(&test_box, &web, &add("c")), "6\n");
        // The store at that path is the box's own.
        web.script(&test_box, "touch \"$(pnpm store path)/mark\"").ok();
        on_the_host(&test_box, &web, "test ! -e \"$(pnpm store path)/mark\"");
    }
}

#[test]
fn uv() {
    let prepare = |test_box: &mut TestBox| {
        test_box.publish_wheel(&format!("{REGISTRY}/simple"));
        test_box.set("UV_INDEX_CORP_USERNAME", "me").set("UV_INDEX_CORP_PASSWORD", TOKEN);
        test_box.write(
            ".config/uv/uv.toml",
            "[[index]]\nname = 'corp'\nurl = 'https://other.test/simple'\n",
        );
    };
    let script =
        "uv venv && uv pip install tides && .venv/bin/python -c 'import tides; print(tides.HIGH)'";
    works_as_on_the_host(prepare, script, BASIC);
}

fn with_a_netrc(test_box: &TestBox) -> &TestBox {
    test_box.write(".netrc", &format!("machine other.test login me password {TOKEN}\n"))
}

#[test]
fn go() {
    let prepare = |test_box: &mut TestBox| {
        let folder = format!("{REGISTRY}/go/corp.test/tides/@v");
        with_a_netrc(test_box)
            .write(".config/go/env", "GOPROXY=https://other.test/go\nGONOSUMDB=corp.test\n")
            .write(&format!("{folder}/list"), "v1.0.0\n")
            .write(&format!("{folder}/v1.0.0.info"), r#"{"Version": "v1.0.0"}"#)
            .write(&format!("{folder}/v1.0.0.mod"), "module corp.test/tides\n")
            .write("servers/corp.test/tides@v1.0.0/tides.go", "package tides\nconst High = 6\n")
            .write("project/go.mod", "module harbour\n")
            .write(
                "project/main.go",
                "package main\nimport \"corp.test/tides\"\nfunc main() { println(tides.High) }\n",
            );
        let pack = format!("cd ../servers; jar -cMf ../{folder}/v1.0.0.zip corp.test/*/*.go");
        test_box.outside(&pack).ok();
    };
    works_as_on_the_host(prepare, "go mod tidy && go run . 2>&1 && go clean -modcache", BASIC);
}

/// `packaging` is `pom` for a parent, which Maven fetches with no plugin.
fn publish_artifact(test_box: &TestBox, packaging: &str) {
    let start = format!("{REGISTRY}/maven/sea/tides/1/tides-1");
    let pom = format!(
        "<project><modelVersion>4.0.0</modelVersion><groupId>sea</groupId><artifactId>tides</artifactId><version>1</version>
         <packaging>{packaging}</packaging><properties><high>6</high></properties></project>"
    );
    test_box.write(&format!("{start}.pom"), &pom).write(&format!("{start}.jar"), "6");
}

#[test]
fn maven() {
    let prepare = |test_box: &mut TestBox| {
        publish_artifact(test_box, "pom");
        let settings = r#"<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0">
            <servers><server><id>corp</id><username>me</username><password>${env.CORP}</password></server></servers>
            <mirrors><mirror><id>corp</id><mirrorOf>*</mirrorOf><url>https://other.test/maven</url></mirror></mirrors></settings>"#;
        let pom = "<project><modelVersion>4.0.0</modelVersion><artifactId>harbour</artifactId><name>high=${high}</name>
            <parent><groupId>sea</groupId><artifactId>tides</artifactId><version>1</version></parent></project>";
        test_box.write(".m2/settings.xml", settings).write("project/pom.xml", pom);
    };
    works_as_on_the_host(
        prepare,
        "mvn -B validate | tee /dev/stderr | grep -Po 'Building high=\\K.'",
        BASIC,
    );
}

#[test]
fn gradle() {
    let prepare = |test_box: &mut TestBox| {
        publish_artifact(test_box, "jar");
        let init = format!(
            "allprojects {{ repositories {{ maven {{ url = 'https://me:{TOKEN}@other.test/maven' }} }} }}"
        );
        let build = "configurations { a }\ndependencies { a 'sea:tides:1' }\nprintln configurations.a.singleFile.text";
        test_box.write(".gradle/init.d/corp.gradle", &init).write("project/build.gradle", build);
    };
    works_as_on_the_host(prepare, "gradle -q --no-daemon help | head -1", BASIC);
}

#[test]
fn a_global_package_is_installed_for_the_box_alone() {
    let mut test_box = box_with_tools();
    install(&mut test_box, "pnpm", PNPMS[1]);
    test_box
        .write(
            "project/package.json",
            r#"{ "name": "tide", "version": "1.0.0", "bin": "tide.js" }"#,
        )
        .write("project/tide.js", "#!/usr/bin/env node\nconsole.log('high')");
    for (add, remove) in [
        ("npm install -g .", "npm remove -g tide"),
        ("pnpm add -g \"$PWD\"", "pnpm remove -g tide"),
    ] {
        test_box.script(&format!("{add} --offline")).ok();
        test_box.outside("tide").exits(127);
        assert_eq!(test_box.script(&format!("tide && {remove} >&2")).ok(), "high\n");
    }
}
