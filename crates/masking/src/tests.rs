use super::*;

const SECRET: &str = "hunter2xyzzy";

fn shown(name: &str, real: &str) -> String {
    let text = mask(Path::new(name), real.as_bytes()).text();
    String::from_utf8(text).unwrap().replace(MASK, "M")
}

#[test]
fn an_env_file_keeps_its_names_and_its_public_values() {
    for (real, expected) in [
        ("PORT=3000\nDEBUG=True\nNODE_ENV=production\nEMPTY=\n", None),
        (
            "\u{feff}VITE_TITLE=\"Café #1\"\r\n\r\nexport NEXT_PUBLIC_URL = https://a.test/#b\r\n",
            None,
        ),
        ("MAX_TOKENS=4096\nVITE_COLOUR=#fff", None),
        ("API_KEY=abc", Some("API_KEY=M\n")),
        ("DB_PASSWORD=1234\nPIN=0000\nID=123456\n", Some("DB_PASSWORD=M\nPIN=M\nID=M\n")),
        ("DATABASE_URL='postgres://a:b@c'\n", Some("DATABASE_URL='https://M.invalid'\n")),
        ("# old: abc\nPORT=80 # abc\nabc def\n", Some("\nPORT=80\n\n")),
        ("KEY=\"a\nPORT=1\n\" abc\nPORT=2\n", Some("KEY=\"M\"\nPORT=2\n")),
        ("A='a\\'\nPORT=1\n", Some("A='M'\n")),
        (
            "VITE_SECRET=a\nVITE_A=1 B=2\nVITE_B=\"a\nb\"\n",
            Some("VITE_SECRET=M\nVITE_A=M\nVITE_B=\"M\"\n"),
        ),
        ("VITE_DB=mysql://a:b@c\n", Some("VITE_DB=M\n")),
        ("KEY=-----BEGIN\nMIIEvQ\nAbc123=\nAQ==\n", Some("KEY=M\n\n\n\n")),
        ("VITE_A=1\rB=2\r", Some("# M\n")),
    ] {
        assert_eq!(shown("prod.env", real), expected.unwrap_or(real), "{real:?}");
    }
}

#[test]
fn settings_lose_only_their_credentials() {
    let git = "/p/.git/config";
    for (name, real, expected) in [
        (git, "[credential \"https://a\"]\n\turl = ssh://git@a:22/b\n\turl = git@a:b\n", None),
        (git, "[branch \"token\"]\n\tfetch = +refs/heads/token:refs/remotes/token\n", None),
        (
            git,
            "[a]\n\turl = https://me:a/b@c@d.test/e\n",
            Some("[a]\n\turl = https://M@d.test/e\n"),
        ),
        (git, "[url \"https://abc@a.test/\"]\n", Some("[url \"https://M@a.test/\"]\n")),
        (git, "[a]\nurl = https://me:a\\\nb@a.test\n", Some("[a]\nurl = https://M@a.test\n")),
        (git, "[http] extraHeader = \"A: b\"\n", Some("[http] extraHeader = \"M\"\n")),
        (
            git,
            "[a]\nhelper = \"!echo password=a; :\"\n",
            Some("[a]\nhelper = \"!echo password=M; :\"\n"),
        ),
        (".npmrc", "@a:registry=https://a:80/@b\n//a/:_authToken=${T}\nalways-auth=true\n", None),
        (".npmrc", "//a/:_authToken=b\n;_auth = b==\n", Some("//a/:_authToken=M\n;_auth = M\n")),
        (".yarnrc.yml", "  npmAuthToken: >\n    b\n  c: d\n", Some("  npmAuthToken: M\n  c: d\n")),
        (
            ".yarnrc.yml",
            "a: { npmAuthToken: b }\n# old token: c\n",
            Some("a: { npmAuthToken: M }\n# old token: M\n"),
        ),
        ("pip.conf", "proxy = a:b@c:80\n", Some("proxy = M@c:80\n")),
        (
            ".npmrc",
            "registry=https://npm.fury.io/0123456789abcdef/a/\n",
            Some("registry=https://npm.fury.io/M/a/\n"),
        ),
        ("/p/.git/.kube/config", "a: b\n", Some("# M\n")),
        ("bunfig.toml", "a = { token = \"b c\" }\n", Some("a = { token = \"M\" }\n")),
        ("/p/secrets/config", "a b\n", Some("# M\n")),
    ] {
        assert_eq!(shown(name, real), expected.unwrap_or(real), "{real:?}");
    }
}

#[test]
fn a_key_is_hidden_and_a_certificate_is_not() {
    let block = |kind: &str| format!("-----BEGIN {kind}-----\nAAAA\n-----END {kind}-----\n");
    let certificate = block("CERTIFICATE");
    assert_eq!(shown("a.pem", &certificate), certificate);
    assert_eq!(
        shown("a.pem", &(block("PRIVATE KEY") + &certificate)),
        format!("# M\n{certificate}")
    );
    assert_eq!(shown("master.key", "abc="), "# M\n");
    assert_eq!(shown("credentials.json", "{}"), "{\"M\": true}\n");
}

#[test]
fn an_edit_is_carried_over_unless_it_would_uncover_a_secret() {
    let merge = |name: &str, real: &str, edited: &str| {
        let edited = edited.replace('M', MASK);
        let merged = mask(Path::new(name), real.as_bytes()).merge(edited.as_bytes());
        merged.map(|it| (String::from_utf8(it.text).unwrap(), it.loses_secrets))
    };
    let real = "# note\nPORT=1\nKEY=abc";
    assert_eq!(
        merge(".env", real, "\nPORT=2\nKEY=M\nB=c\n"),
        Ok(("# note\nPORT=2\nKEY=abc\nB=c\n".into(), false))
    );
    assert_eq!(merge(".env", real, "\nPORT=1\n"), Ok(("# note\nPORT=1\n".into(), true)));
    assert_eq!(merge(".npmrc", "_auth=abc\n", "a=\\\n_auth=M\n"), Err(Uncovers));
}

#[test]
fn no_value_of_a_secret_is_shown_whatever_stands_around_it() {
    let mut random = fastrand::Rng::with_seed(19);
    let around =
        ["", "\n", "\r\n", "\"", "'", "\\", "#", " ", "A=", "PORT=1", "VITE_A=", "\u{feff}", "é"];
    let values =
        ["KEY=$", "KEY=\"a\n$\"", "KEY='$=\n'", "export KEY = $ # $", "# $", "KEY=a\\\n$", "$"];
    for _ in 0..3000 {
        let mut noise = || -> String {
            (0..random.usize(..5)).map(|_| random.choice(around).unwrap()).collect()
        };
        let (before, after) = (noise(), noise());
        let secret = random.choice(values).unwrap().replace('$', SECRET);
        let real = format!("{before}\n{secret}\n{after}");
        let masked = mask(Path::new(".env"), real.as_bytes());
        let text = masked.text();
        assert!(memmem::find(&text, SECRET.as_bytes()).is_none(), "{real:?}");
        assert_eq!(lines(&text).count(), masked.pieces.len(), "{real:?}");
        let merged = masked.merge(&text).unwrap();
        assert_eq!(
            (merged.text.as_slice(), merged.loses_secrets),
            (real.as_bytes(), false),
            "{real:?}"
        );
    }
}

#[test]
fn a_command_keeps_its_other_words_unless_the_secret_spans_several() {
    assert_eq!(mask_command("pay --card 4242424242424242 now"), "pay --card <card_number> now");
    assert_eq!(mask_command("pay 4242 4242 4242 4242"), "<card_number>");
}
