//! The machine's and the user's rules and settings, and the recipes.

use super::init::{append, init};
use super::test_box;
use crate::harness::{SECRET, Sink, TestBox, forbid_program};

const USER: &str = ".config/bulkhead";

/// A release reads the machine's layer from /etc alone, and these tests run on a debug build.
fn with_a_machine() -> TestBox {
    let mut test_box = test_box();
    let machine = test_box.at("machine").display().to_string();
    test_box.set("BULKHEAD_MACHINE_HOME", &machine);
    test_box
}

#[test]
fn every_layer_binds_and_is_named() {
    let test_box = with_a_machine();
    test_box.write(
        "machine/policy.dw",
        &format!("\u{feff}// All users\r\n{}\r\n", forbid_program("rm")),
    );
    test_box.write(&format!("{USER}/policy.dw"), &forbid_program("mv"));
    let check = |flags: &[&str]| {
        let output = test_box.here(
            &[&["shell"], flags, &["-c", "rm scratch.txt; mv README.md moved; touch made"]]
                .concat(),
        );
        output
            .says("[policy: no_rm]")
            .says("machine/policy.dw")
            .says(".config/bulkhead/policy.dw")
            .ok();
        assert!(
            test_box.has("project/scratch.txt")
                && test_box.has("project/README.md")
                && test_box.has("project/made")
        );
    };
    check(&[]);
    let [_, policy] = init(&test_box, &[]);
    append(&test_box, &policy, "@id(\"all\") permit (principal, action, resource);");
    check(&[]);
    check(&["--shadow"]);
    let explained = test_box.here(&["policy", "explain", "--find", "no_rm"]);
    assert!(explained.ok().contains("machine/policy.dw:2"), "{}", explained.stdout);
    test_box.write("project/a.scenarios", "scenario moves\n  run mv a b\n");
    let tested = test_box.here(&["policy", "test", "a.scenarios"]);
    assert!(tested.exits(1).stdout.contains(".config/bulkhead/policy.dw:"), "{}", tested.stdout);
    let output = test_box.here(&["policy", "check"]);
    assert!(
        output.ok().contains("machine/policy.dw") || output.stderr.contains("machine/policy.dw"),
        "{}",
        output.stdout
    );
}

#[test]
fn a_layer_that_does_not_load_stops_the_start_and_names_itself() {
    for (file, text) in [
        (
            "machine/policy.dw",
            "\nforbid (principal, action == Box::Action::\"nothing\", resource);",
        ),
        ("machine/box.toml", "\n[netwrok]"),
        (".config/bulkhead/policy.dw", "\nforbid (principal, action, resource) when { true "),
        (".config/bulkhead/box.toml", "\nlabels = 3"),
    ] {
        let test_box = with_a_machine();
        test_box.write(file, text).script("touch made").exits(1).says(&format!("{file}:2"));
        let checked = test_box.here(&["policy", "check"]);
        assert!(
            format!("{}{}", checked.exits(1).stdout, checked.stderr).contains(&format!("{file}:2"))
        );
        assert!(!test_box.has("project/made"));
    }
}

#[test]
fn a_box_whose_own_config_is_in_the_machines_folder_starts() {
    let test_box = with_a_machine();
    let config = "name = 'a'\nbox_dir = '~/state'\npolicy = 'policy.dw'\n[agent]\ncommand = ['sh']\nworkspace = '~/project'";
    test_box
        .write("machine/box.toml", config)
        .write("machine/policy.dw", "permit (principal, action, resource);");
    let output =
        test_box.here(&["shell", "--config", "../machine/box.toml", "-c", "cat README.md"]);
    assert_eq!(output.ok(), "Tides\n");
}

#[test]
fn the_users_labels_and_rules_hold_in_each_project_and_a_budget_counts_for_each() {
    let test_box = test_box();
    let budget = r#"@id("one_touch") forbid (principal, action == Box::Action::"shell:exec", resource)
        when { context.input.program == "touch" }
        when temporal { count_within(24h, Box::Action::"shell:exec"::allowed{ input.program: "touch" }) >= 1 };"#;
    test_box
        .write(&format!("{USER}/policy.dw"), budget)
        .write(&format!("{USER}/box.toml"), "[labels]\nsecrets = ['**/*.tides']");
    for folder in ["project", "second"] {
        test_box
            .write(&format!("{folder}/a.tides"), SECRET)
            .write(&format!("{folder}/.env"), &format!("KEY={SECRET}"));
        test_box
            .script_in(folder, "touch one; touch two; cat a.tides .env")
            .never_shows(SECRET)
            .says("[policy: one_touch]");
        assert!(test_box.has(&format!("{folder}/one")) && !test_box.has(&format!("{folder}/two")));
    }
}

#[test]
fn a_repository_that_appears_in_a_project_keeps_the_users_labels() {
    let test_box = test_box();
    let rule = r#"@id("private") forbid (principal, action == Box::Action::"fs:read", resource)
        when { context.input.labels.customers };"#;
    test_box
        .write(&format!("{USER}/policy.dw"), rule)
        .write(&format!("{USER}/box.toml"), "[labels]\ncustomers = ['data/*.csv']");
    test_box
        .write("project/data/a.csv", SECRET)
        .write("project/data/a.txt", "open")
        .script("true")
        .ok();
    test_box.outside("git init -q data").ok();
    let output = test_box.script_in("project/data", "cat a.txt a.csv");
    assert_eq!(output.says("[policy: private]").stdout, "open");
}

#[test]
fn init_copies_no_default_and_one_can_be_left_out() {
    let test_box = test_box();
    let [config, policy] = init(&test_box, &[]);
    assert!(test_box.read(&policy).lines().all(|line| line.is_empty() || line.starts_with("//")));
    assert!(test_box.here(&["policy", "defaults"]).ok().contains("@id(\"secrets\")"));
    test_box.script("cat .env").never_shows(SECRET);
    let text = test_box.read(&config);
    test_box
        .write(&config, &format!("skip_defaults = ['secrest']\n{text}"))
        .script("true")
        .exits(1)
        .says("secrest");
    test_box.write(&config, &format!("skip_defaults = ['secrets']\n{text}"));
    assert!(test_box.script("cat .env").ok().contains(SECRET));
}

#[test]
fn a_recipe_is_added_with_its_config_and_holds() {
    let listed = test_box().here(&["policy", "add"]).stdout;
    let names: Vec<_> = listed.lines().map(|line| line.split(' ').next().unwrap()).collect();
    let shipped =
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/recipes")).unwrap();
    // The defaults take the place of base.dw.
    assert_eq!(
        names.len() + 1,
        shipped.filter(|it| it.as_ref().unwrap().path().extension() == Some("dw".as_ref())).count()
    );
    for name in names {
        let test_box = test_box();
        test_box.here(&["policy", "add", name]).ok();
        assert_eq!(test_box.script("cat README.md").ok(), "Tides\n", "{name}");
        test_box.here(&["policy", "add", name]).exits(1).says("already");
    }

    let (test_box, sink) = (test_box(), Sink::start());
    test_box.here(&["policy", "add", "nothing"]).exits(1).says("lists them");
    test_box.here(&["policy", "add", "offline-after-sensitive"]).ok();
    test_box.write("project/customers/a.csv", "").here(&["allow", "a.test"]).ok();
    let mapped = format!("--map-host=a.test=127.0.0.1:{}", sink.port);
    test_box.here(&[
        "shell",
        &mapped,
        "-c",
        "curl -s a.test/before; cat customers/a.csv; curl -s a.test/after",
    ]);
    assert_eq!([sink.received("/before").len(), sink.received("").len()], [1, 1]);
}
