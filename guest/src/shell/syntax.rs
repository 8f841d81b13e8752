//! A script's commands, as [`super::grammar`] finds them.

/// What the shell cannot do, and what to write in its place.
pub type Refusal = (&'static str, &'static str);

pub enum Part {
    Text(String),
    Redirect(Redirect),
    Command(Command),
}

impl Part {
    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn command(&self) -> Option<&Command> {
        if let Self::Command(command) = self { Some(command) } else { None }
    }
}

#[derive(Default)]
pub struct Command {
    pub kind: Kind,
    pub parts: Vec<Part>,
    /// How many stages of its pipeline come before it.
    pub stage: usize,
    /// Whether it writes to a pipe.
    pub feeds: bool,
    pub refusal: Option<Refusal>,
    /// The variables that stand unquoted in the replacement of a `${name/pattern/…}`.
    pub replacements: Vec<String>,
}

#[derive(Default, PartialEq)]
pub enum Kind {
    /// The name and the arguments, without any assignments before them.
    Simple(Vec<String>),
    Compound,
    Subshell,
    /// A list that ends in `&`.
    Job,
    /// A function's, with the number of its [original](super::listing::Originals).
    Definition(usize),
    /// A command whose end is missing.
    #[default]
    Unfinished,
}

pub struct Redirect {
    /// The descriptor or `{name}` before the operator, if there is one.
    pub number: String,
    pub operator: &'static str,
    /// For a here-document, a word that holds its text.
    pub target: String,
    /// Whether the target's expansion assigns to a variable.
    pub assigns: bool,
}

impl Redirect {
    pub fn variable(&self) -> Option<&str> {
        self.number.strip_prefix('{')?.strip_suffix('}')
    }

    /// Returns the descriptor, the operator and the target as words for [`super::redirect::OPEN`].
    pub fn arguments(&self) -> String {
        let Self { operator, target, .. } = self;
        let number = match (self.variable(), self.number.as_str()) {
            (Some(name), _) if target == "-" => format!("\"${name}\""),
            (Some(_), _) => "new".into(),
            _ if operator.starts_with('&') => "both".into(),
            (_, "") => u8::from(operator.starts_with('>')).to_string(),
            (_, number) => number.into(),
        };
        match *operator {
            "<<" | "<<-" => format!("{number} '<<' <<<{target}"),
            "<<<" => format!("{number} '<<<' <<< {target}"),
            _ => format!("{number} '{}' {target}", operator.trim_start_matches('&')),
        }
    }

    pub fn refusal(&self) -> Option<Refusal> {
        if self.operator == "<>" {
            Some(("the redirection <>", "Open the file with <, > or >>."))
        } else if self.assigns {
            Some(("an assignment inside a redirection", "Assign before it."))
        } else {
            None
        }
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

    /// Whether it is just `<file`.
    pub fn only_reads(&self) -> bool {
        let mut redirects = self.redirects();
        let is_input = |it: &Redirect| it.operator == "<" && matches!(&*it.number, "" | "0");
        self.name().is_some()
            && self.parts.iter().filter_map(Part::text).all(|text| text.trim().is_empty())
            && redirects.next().is_some_and(is_input)
            && redirects.next().is_none()
    }
}
