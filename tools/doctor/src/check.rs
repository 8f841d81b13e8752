//! One line of the doctor's report.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Ok,
    /// A box can start, but lacks a feature.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    Warning,
    Failure,
    /// It cannot be tried until a failure is mended.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    Skipped,
}

#[derive(Debug)]
pub(super) struct Check {
    pub name: &'static str,
    pub status: Status,
    pub finding: String,
    pub fix: Option<Fix>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Fix {
    pub advice: String,
    /// To be pasted into a shell. One may have several lines.
    pub commands: Vec<String>,
}

impl Fix {
    pub fn new(advice: impl Into<String>, commands: &[&str]) -> Self {
        Self { advice: advice.into(), commands: commands.iter().map(|it| (*it).into()).collect() }
    }
}

impl Check {
    /// For the trial box. If another check has `explained` a failure, that one has the fix.
    pub fn of_the_box(outcome: &Result<(), String>, explained: bool) -> Self {
        let Err(output) = outcome else {
            let finding =
                "it ran a command, and was refused a file, the rest of the home and the network"
                    .into();
            return Self { name: "box", status: Status::Ok, finding, fix: None };
        };
        let (first, rest) = output.split_once('\n').unwrap_or((output, ""));
        let advice = rest.trim().trim_start_matches("fix: ");
        let fix = (!explained && !advice.is_empty()).then(|| Fix::new(advice, &[]));
        Self { name: "box", status: Status::Failure, finding: first.into(), fix }
    }
}
