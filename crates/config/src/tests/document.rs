//! The file as a whole: its text, its top level and the form of a refusal.

use super::*;
use crate::source::MAX_FILE_BYTES;
use crate::{load, locate_box_dir};

#[test]
fn a_name_is_enough_and_nothing_is_created() {
    let fixture = Fixture::new();
    let config = fixture.load("").unwrap();
    assert_eq!(config.workspace, fixture.path("project"));
    assert!(config.agent.is_none() && config.policy.is_none() && config.warnings.is_empty());
    assert_eq!(config.box_dir.parent().unwrap(), fixture.host_env.state_home);
    assert_eq!(fs::read_dir(fixture.path("home")).unwrap().count(), 0);
}

#[test]
fn a_refusal_gives_cause_place_line_and_fix() {
    let fixture = Fixture::new();
    let error = fixture.load_agent("# é\n\twrokspace = 'x'").unwrap_err();
    let expected = "unknown key `agent.wrokspace`\n  --> @/conf/box.toml:5:2\n   5 |  wrokspace = 'x'\n     \
                    |  ^^^^^^^^^\n  fix: did you mean `workspace`?";
    assert_eq!(error.to_string(), fixture.expand(expected));
}

#[test]
fn the_caret_allows_for_wide_and_escaped_characters() {
    let fixture = Fixture::new();
    let error = fixture.load_agent("env = { A = '日本\u{202e}', B = 1 }").unwrap_err().to_string();
    let expected =
        "   4 | env = { A = '日本\\u{202e}', B = 1 }\n     |                                 ^\n";
    assert!(error.contains(expected), "{error}");
}

#[test]
fn a_wrong_document_is_refused() {
    let fixture = Fixture::new();
    for (rest, expected) in [
        ("policy = ", "the config is not valid TOML"),
        ("name = 'again'", "box.toml:2:1"),
        ("zzz = 1", "the keys here are `name`, `box_dir`"),
        ("Policy = 'p'", "did you mean `policy`?"),
        ("policy = 1", "`policy` must be a string, not this integer"),
        ("policy = \"a\\u0000\"", "`policy` holds a NUL character"),
        ("policy = 'absent.dw'", "policy file @/conf/absent.dw will not load: No such file"),
        ("policy = '.'", "will not load: it is not a regular file"),
        ("[[agent]]", "`agent` must be a table, not this array"),
        ("[files]\nroots = '.'", "write `roots = [\"...\", \"...\"]`"),
        ("[files]\nroot = []", "did you mean `roots`?"),
        ("[shell]\nengine = 'fast'", "\"fast\" is not an engine"),
        ("[tool.'a b']", "tool label \"a b\" is invalid: it holds ' '"),
        (&format!("[files]\nroots = [{}]", "'.',".repeat(1025)), "has 1025 entries"),
    ] {
        fixture.assert_refused(fixture.load(rest), expected);
    }
    fixture.assert_refused(fixture.load_whole(""), "missing key `name`");
    fixture.load("[shell]\nengine = 'native'").unwrap();
}

#[test]
fn what_this_version_cannot_do_is_refused_by_name() {
    let fixture = Fixture::new();
    let route = "[egress.a]\ndestinations = ['a.test']\nsecret.ref";
    let loaded = fixture.load(&format!("{route} = 'credsd://prod'"));
    fixture.assert_refused(loaded, "`credsd://` is not supported by this version");
}

#[test]
fn a_name_is_one_short_component() {
    let fixture = Fixture::new();
    fixture.load_whole(&format!("name = 'A.b_c-{}'", "9".repeat(26))).unwrap();
    for name in ["", "..", "a/b", "café", &"a".repeat(33)] {
        let expected = format!("box name \"{name}\" is invalid: ");
        fixture.assert_refused(fixture.load_whole(&format!("name = '{name}'")), &expected);
    }
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let fixture = Fixture::new();
    fixture.file("conf/règles du jeu.dw", "\u{feff}// rules\r\n");
    let config =
        fixture.load_whole("\u{feff}name = 'test'\r\npolicy = 'règles du jeu.dw'\r\n").unwrap();
    assert_eq!(config.policy.unwrap().text, "// rules\r\n");
    let error = fixture.load_whole("\u{feff}nam = 1\r\n");
    fixture.assert_refused(error, "box.toml:1:1\n   1 | nam = 1\n");
}

#[test]
fn a_file_that_is_not_bounded_text_is_refused() {
    let fixture = Fixture::new();
    fixture.file("conf/policy.dw", &" ".repeat(MAX_FILE_BYTES));
    fixture.load("policy = 'policy.dw'").unwrap();
    fixture.file("conf/policy.dw", &" ".repeat(MAX_FILE_BYTES + 1));
    fixture.assert_refused(fixture.load("policy = 'policy.dw'"), "larger than 1 MiB");
    fixture.assert_refused(fixture.load(&"\n".repeat(MAX_FILE_BYTES)), "larger than 1 MiB");

    fs::write(fixture.path("latin.toml"), b"name = 'a'\n# caf\xe9\n").unwrap();
    fixture.assert_refused(
        load(&fixture.path("latin.toml"), &fixture.host_env),
        "line 2 is not UTF-8",
    );
    fixture.fifo("pipe.toml");
    fixture
        .assert_refused(load(&fixture.path("pipe.toml"), &fixture.host_env), "not a regular file");
}

#[test]
fn the_default_folder_follows_the_name_and_the_real_config() {
    let fixture = Fixture::new();
    let locate = |path: &str| locate_box_dir(path.as_ref(), &fixture.host_env).unwrap();
    let box_dir = fixture.load("").unwrap().box_dir;
    fixture.link("project/link.toml", "@/conf/box.toml");
    assert_eq!(locate("link.toml"), box_dir);
    fixture.file("project/other.toml", "name = 'test'");
    assert_ne!(locate("other.toml"), box_dir);

    fixture.load_agent("filesystem.read = ['gone']").unwrap_err();
    assert_eq!(locate("../conf/box.toml"), box_dir);
}

#[test]
fn no_damage_to_a_config_panics_or_reaches_the_terminal() {
    let fixture = Fixture::new();
    let sound = "name = 'a'\n[agent]\ncommand = ['agent', \"日本\"]\nenv = { A = 'b' }\n\
                 filesystem.deny = ['~/x']\n[network.hosts]\n'a.test' = '192.0.2.1'\n";
    let noise =
        ['"', '\'', '\n', '\r', '[', ']', '=', '.', '\\', '\x1b', 'é', '\u{202e}', ' ', '/'];
    let mut random = fastrand::Rng::with_seed(7);
    let mut refused = 0;
    for _ in 0..1000 {
        let mut text: Vec<char> = sound.chars().collect();
        for _ in 0..random.u8(1..4) {
            let place = random.usize(..text.len());
            match random.u8(..8) {
                0 => text.truncate(place + 1),
                1..4 => text[place] = random.choice(noise).unwrap(),
                _ => text.insert(place, random.choice(noise).unwrap()),
            }
        }
        if let Err(error) = fixture.load_whole(&String::from_iter(text)) {
            let message = error.to_string();
            assert!(message.contains("box.toml"), "{message}");
            assert!(!message.contains(['\x1b', '\r', '\u{202e}']), "{message:?}");
            refused += 1;
        }
    }
    assert!((500..1000).contains(&refused), "{refused}");
}
