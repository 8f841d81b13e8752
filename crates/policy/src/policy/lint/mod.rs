//! Explains rules that probably do not do what their author meant.

pub mod never_matches;
pub mod syntax_hints;
