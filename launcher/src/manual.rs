//! bulkhead(1): one page with every verb, made from the command line's own definition.

use std::io;

use clap::Command;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

const DESCRIPTION: &str = include_str!("manual/description.roff");
const CLOSING_SECTIONS: &str = include_str!("manual/closing.roff");

pub(crate) fn page(command_line: Command) -> io::Result<String> {
    let mut top = command_line.disable_help_subcommand(true);
    top.build();
    let version = top.get_version().unwrap_or_default();
    let man = Man::new(top.clone());

    // No date, so that one source always gives one page.
    let mut page = format!(".TH BULKHEAD 1 \"\" \"Bulkhead {version}\" \"User Commands\"\n");
    page += &Roff::new().render();
    // A flag or a path that is broken over two lines cannot be pasted.
    page += ".nh\n.ad l\n.SH NAME\n";
    page += &body(|out| man.render_name_section(out))?;
    page += ".SH SYNOPSIS\n";
    let verbs = verbs(&top);
    for verb in &verbs {
        page += &usage(verb);
    }
    page += DESCRIPTION;
    page += ".SH OPTIONS\n";
    page += &body(|out| man.render_options_section(out))?;
    page += ".SH COMMANDS\n";
    for verb in verbs {
        page += &Roff::new().control("SS", [name(verb)]).to_roff();
        // Every verb has `--help`, and it is listed above.
        let man = Man::new(
            verb.clone().mut_args(|arg| if arg.get_id() == "help" { arg.hide(true) } else { arg }),
        );
        page += &body(|out| man.render_description_section(out))?;
        page += &body(|out| man.render_options_section(out))?;
    }
    page += CLOSING_SECTIONS;
    Ok(page.chars().map(in_ascii).collect())
}

/// The verbs that can be run, as `policy reload` can and `policy` cannot.
fn verbs(command: &Command) -> Vec<&Command> {
    let shown = command.get_subcommands().filter(|verb| !verb.is_hide_set());
    shown.flat_map(|verb| if verb.has_subcommands() { verbs(verb) } else { vec![verb] }).collect()
}

fn name(verb: &Command) -> &str {
    verb.get_bin_name().unwrap_or(verb.get_name())
}

/// The lines of `--help`, since clap_mangen's synopsis leaves out each flag's value.
fn usage(verb: &Command) -> String {
    let mut roff = Roff::new();
    for form in verb.clone().render_usage().to_string().trim_start_matches("Usage:").lines() {
        let rest = form.trim().trim_start_matches(name(verb));
        roff.text([bold(name(verb)), roman(rest)]).control("br", []);
    }
    roff.to_roff()
}

/// A section of clap_mangen's, without the heading and the definitions that it puts before each.
fn body(render: impl FnOnce(&mut dyn io::Write) -> io::Result<()>) -> io::Result<String> {
    let mut section = Vec::new();
    render(&mut section)?;
    let section = String::from_utf8_lossy(&section);
    let is_heading = |line: &&str| line.starts_with(".SH");
    let lines = section.lines().skip_while(|line| !is_heading(line));
    Ok(lines.filter(|line| !is_heading(line)).flat_map(|line| [line, "\n"]).collect())
}

/// groff does not read UTF-8 unless it is told to.
fn in_ascii(character: char) -> String {
    if character.is_ascii() {
        character.into()
    } else {
        format!("\\[u{:04X}]", u32::from(character))
    }
}

#[cfg(test)]
mod tests {
    use clap::Arg;

    use super::*;

    #[test]
    fn a_new_verb_appears_with_its_flags_and_a_hidden_one_does_not() {
        let flag = Arg::new("port").long("publish").help("A café").help_heading("Network");
        let group = Command::new("group").subcommand(Command::new("new").arg(flag));
        let top = Command::new("bulkhead").subcommands([group, Command::new("secret").hide(true)]);
        let page = page(top).unwrap();
        for expected in [".SS \"bulkhead group new\"\n", "\\-\\-publish", "A caf\\[u00E9]"] {
            assert!(page.contains(expected), "no {expected} in {page}");
        }
        assert!(!page.contains("bulkhead secret") && !page.contains(".SH NETWORK"), "{page}");
    }
}
