//! Bounds on a policy's size and depth. The parser and the evaluator recurse, so the text is
//! measured before either sees it.

use super::finding::Finding;

const MAX_BYTES: usize = 1 << 20;
const MAX_NESTING: usize = 32;
/// Each operator or field access can add a level to a rule's expression.
const MAX_OPERATORS: usize = 2000;

/// A stack that holds the deepest rule within these limits. Only the part in use takes memory.
pub const STACK_BYTES: usize = 256 << 20;

pub fn check(text: &str) -> Result<(), Finding> {
    let refuse = |at, problem: String, fix: &str| {
        Err(Finding::new(format!("policy is too large: {problem}"), at, fix))
    };
    if text.len() > MAX_BYTES {
        let problem = format!("it has {} bytes, and the limit is {MAX_BYTES}", text.len());
        return refuse(None, problem, "use patterns or sets in place of many similar rules");
    }
    let (mut nesting, mut operators) = (0_usize, 0);
    let mut bytes = text.bytes().enumerate().peekable();
    while let Some((at, byte)) = bytes.next() {
        let begins = |word| text.get(at..).is_some_and(|rest: &str| rest.starts_with(word));
        match byte {
            b'"' => {
                while let Some((_, byte)) = bytes.next().filter(|(_, byte)| *byte != b'"') {
                    if byte == b'\\' {
                        bytes.next();
                    }
                }
            }
            b'/' if begins("//") => {
                while bytes.next_if(|(_, byte)| !matches!(byte, b'\n' | b'\r')).is_some() {}
            }
            b'(' | b'[' | b'{' => {
                nesting += 1;
                operators += 1;
            }
            b')' | b']' | b'}' => nesting = nesting.saturating_sub(1),
            b'&' | b'|' => operators += usize::from(bytes.next_if(|next| next.1 == byte).is_some()),
            b'!' | b'+' | b'-' | b'*' | b'.' => operators += 1,
            b'i' if begins("if") => operators += 1,
            b';' if nesting == 0 => operators = 0,
            _ => {}
        }
        if nesting > MAX_NESTING {
            let problem = format!("brackets nest more than {MAX_NESTING} deep");
            return refuse(Some(at), problem, "split the rule into several");
        }
        if operators > MAX_OPERATORS {
            let problem = format!("a rule has more than {MAX_OPERATORS} operators");
            return refuse(Some(at), problem, r#"split the rule, or write ["a", "b"].contains(x)"#);
        }
    }
    Ok(())
}
