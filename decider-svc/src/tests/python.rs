use bulkhead_bus::proto::ask::Input;
use bulkhead_bus::proto::{Ask, Cause, PythonInput, Role};

use super::fixture::*;

fn python(script: Option<&str>, module: Option<&str>, code: Option<&str>) -> Ask {
    let [script, module, code] = [script, module, code].map(|text| text.map(String::from));
    ask(Input::Python(PythonInput { script, module, code }))
}

fn forbid(id: &str, condition: &str) -> String {
    let condition = condition.replace("input", "context.input");
    rule("forbid", id, "python:run", &format!("when {{ {condition} }}"))
}

#[test]
fn python_needs_no_permit_a_forbid_stops_it_and_its_code_is_never_logged() {
    let fixture = Fixture::new(
        &[
            forbid("script", r#"input has script && input.script == "~/a.py""#),
            forbid("module", r#"input has module && input.module == "pip""#),
            forbid("code", r#"input has code && input.code like "*hunter2*""#),
        ]
        .concat(),
    );
    let cases = [
        (python(Some("/home/user/a.py"), None, None), "~/a.py", Cause::Forbidden),
        (python(Some("/b.py"), None, None), "/b.py", Cause::Exempt),
        (python(None, Some("pip"), None), "-m pip", Cause::Forbidden),
        (python(None, Some("pytest"), None), "-m pytest", Cause::Exempt),
        (python(None, None, Some("print('hunter2')")), "-c", Cause::Forbidden),
        (python(None, None, Some(&"#".repeat(128 << 10))), "-c", Cause::Exempt),
        (python(None, None, None), "-", Cause::Exempt),
        (python(None, None, Some(&"#".repeat((128 << 10) + 1))), "-c", Cause::InternalFault),
        (python(Some("/b/../a.py"), None, None), "/b/../a.py", Cause::InternalFault),
        (python(Some("/b.py"), Some("pip"), None), "/b.py", Cause::InternalFault),
    ];
    for (ask, resource, cause) in &cases {
        let verdict = fixture.ask(ask.clone());
        assert_eq!(verdict.cause(), *cause, "{resource}");
        assert!(verdict.permits() || verdict.denial.contains(&format!("on '{resource}'")));
    }
    assert!(!fixture.decide(Role::Shell, vec![python(None, None, None)])[0].permits());
    for (decision, (_, resource, _)) in fixture.logged().iter().zip(&cases) {
        assert_eq!((&*decision.action, &*decision.resource), ("python:run", *resource));
    }
    assert!(!format!("{:?}", fixture.log_lines()).contains("hunter2"));
}

#[test]
fn a_rule_sees_how_python_ended() {
    let passed = r#"unless temporal { formerly within 1h
        Box::Action::"python:run"::response{ input.module: "pytest", output.status: 0 } }"#;
    let policy = permit_all_but(&[rule("forbid", "tests", "shell:spawn", passed)]);
    let fixture = Fixture::new(&policy);
    fixture.perform(python(None, Some("pytest"), None), status(1));
    assert!(!fixture.permits(spawn(&["git", "push"])));
    fixture.perform(python(None, Some("pytest"), None), status(0));
    assert!(fixture.restart(&policy).permits(spawn(&["git", "push"])));
}

#[test]
fn a_script_is_checked_at_load_like_any_path() {
    let load = |path: &str| {
        let policy = forbid("a", &format!("input has script && input.script == {path:?}"));
        load(&policy).map(|(_, warnings)| warnings)
    };
    assert!(load("/home/user/a.py").unwrap_err().contains(r#"write "~/a.py""#));
    assert!(load("a.py").unwrap()[0].contains("a path is never relative"));
    assert_eq!(load("~/a.py"), Ok(Vec::new()));
}
