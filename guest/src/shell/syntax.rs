//! A script's commands, as [`super::scan`] finds them. Its parts, joined, are its text.

pub enum Part {
    Text(String),
    Redirect(Redirect),
    Command(Command),
}

#[derive(Default)]
pub struct Command {
    pub kind: Kind,
    pub parts: Vec<Part>,
    /// Whether it reads from a pipe.
    pub is_piped: bool,
    /// `|` or `|&`, if it writes to a pipe.
    pub feeds: &'static str,
}

#[derive(Default, PartialEq)]
pub enum Kind {
    /// The name and the arguments as they were typed, without any assignments before them.
    Simple(Vec<String>),
    Group,
    Subshell,
    Loop,
    Definition,
    /// A test, a calculation, or a command whose end is missing.
    #[default]
    Other,
}

pub struct Redirect {
    /// The descriptor or `{name}` before the operator, if there is one.
    pub number: String,
    pub operator: &'static str,
    /// The blanks between the operator and the target.
    pub gap: String,
    pub target: String,
}

impl Redirect {
    pub fn text(&self) -> String {
        format!("{}{}{}{}", self.number, self.operator, self.gap, self.target)
    }

    pub fn reads(&self) -> bool {
        self.operator.starts_with('<')
    }

    pub fn is_here_document(&self) -> bool {
        matches!(self.operator, "<<" | "<<-")
    }

    /// Whether its target is a process substitution.
    pub fn is_process(&self) -> bool {
        self.target.starts_with(">(")
    }

    /// Whether it redirects both outputs: `&>`, `&>>`, or `>&` before a file's name.
    pub fn takes_both(&self) -> bool {
        let is_file = !self.target.starts_with(|c: char| c.is_ascii_digit() || "-$\"'".contains(c));
        self.operator.starts_with('&')
            || (self.operator == ">&" && self.number.is_empty() && is_file)
    }
}

impl Command {
    pub fn name(&self) -> Option<&str> {
        match &self.kind {
            Kind::Simple(words) => Some(words.first().map_or("", String::as_str)),
            _ => None,
        }
    }

    pub fn redirects(&self) -> impl Iterator<Item = &Redirect> {
        self.parts.iter().filter_map(|part| match part {
            Part::Redirect(redirect) => Some(redirect),
            _ => None,
        })
    }

    /// Whether `test` holds for this command or for one inside it.
    pub fn any(&self, test: &impl Fn(&Self) -> bool) -> bool {
        test(self) || self.parts.iter().any(|it| matches!(it, Part::Command(it) if it.any(test)))
    }

    /// Whether `test` holds for some of its own text, apart from redirections.
    pub fn has_text(&self, test: impl Fn(&str) -> bool) -> bool {
        self.parts.iter().any(|part| matches!(part, Part::Text(text) if test(text)))
    }
}
