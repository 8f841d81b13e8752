//! How the policy sees one tool's arguments: only those that rules read, each with one type.
//!
//! Where the schema admits several types, or says nothing, the rules' use of an argument chooses.

use std::collections::BTreeSet;

use bulkhead_policy_schema::{Field, Record, Shape};

use crate::policy::{Kind, Reads};

/// History's stored form has a limit of its own, far above this.
const MAX_DEPTH: usize = 32;
pub const CALLER: &str = "caller";

pub struct View {
    /// What a call's arguments must fit.
    pub checked: Record,
    /// `context.input`, without the box's own `caller`. It has no union, and `Any` stands for an
    /// argument of which only the presence matters.
    pub seen: Record,
    /// The tool has an argument that takes the place of the box's `caller`.
    pub declares_caller: bool,
}

impl View {
    /// The view of a tool that rules name.
    pub fn strict(declared: &Record, reads: &Reads) -> Self {
        let declares_caller = declared.fields.contains_key(CALLER);
        let mut seen = narrow_record(declared, reads, false, 0);
        seen.fields.retain(|name, _| declares_caller || name != CALLER);
        Self { checked: declared.clone(), seen, declares_caller }
    }

    /// The view of a tool that no rule names. Its call is not refused over an argument that no rule
    /// reads.
    pub fn lenient(mut declared: Record, reads: &Reads) -> Self {
        let mut seen = narrow_record(&declared, reads, false, 0);
        seen.fields.retain(|name, _| name != CALLER);
        declared.fields.retain(|name, _| seen.fields.contains_key(name));
        declared.fields.values_mut().for_each(|field| field.is_required = false);
        Self { checked: declared, seen, declares_caller: false }
    }
}

/// Arguments under which the rules should be valid, for a tool that has not been listed.
pub fn presumed(reads: &Reads) -> Record {
    fn require(record: &mut Record) {
        for field in record.fields.values_mut() {
            field.is_required = true;
            if let Shape::Record(inner) = &mut field.shape {
                require(inner);
            }
        }
    }
    let mut record = narrow_record(&Record::unknown(), reads, false, 0);
    require(&mut record);
    record
}

/// Gives the same result for two keys that a server might take for one. Going through uppercase
/// joins `ſ` and `s`.
pub fn fold_case(key: &str) -> String {
    key.to_uppercase().to_lowercase()
}

/// With `is_compared`, a rule reads the value of something that this is a part of.
fn narrow(declared: &Shape, reads: &Reads, is_compared: bool, depth: usize) -> Shape {
    let is_compared = is_compared || reads.is_value;
    if depth > MAX_DEPTH || (!is_compared && reads.fields.is_empty()) {
        return Shape::Any;
    }
    let wanted = if reads.fields.is_empty() { reads.kind } else { Some(Kind::Record) };
    let unknown = match wanted {
        Some(Kind::Bool) => Shape::Bool,
        Some(Kind::Long) => Shape::Number,
        Some(Kind::Set) => Shape::Set(Shape::Any.into()),
        Some(Kind::Record) => Shape::Record(Record::unknown()),
        Some(Kind::Text) | None => Shape::Text,
    };
    let chosen = match declared {
        Shape::Any => &unknown,
        Shape::Union(members) => {
            members.iter().find(|member| Some(kind(member)) == wanted).unwrap_or(&Shape::Text)
        }
        single => single,
    };
    match chosen {
        Shape::Set(element) => {
            let reads = Reads { kind: reads.element, ..Reads::default() };
            Shape::Set(narrow(element, &reads, true, depth + 1).into())
        }
        Shape::Record(record) => Shape::Record(narrow_record(record, reads, is_compared, depth)),
        scalar => scalar.clone(),
    }
}

fn narrow_record(declared: &Record, reads: &Reads, is_compared: bool, depth: usize) -> Record {
    let is_compared = is_compared || reads.is_value;
    let unread = Reads::default();
    let undeclared = Field::optional(Shape::Any);
    let folded: BTreeSet<_> = reads.fields.keys().map(|name| fold_case(name)).collect();
    // A declared `Path` is kept beside a `path` that is read, so as not to pass for an imitation.
    let kept = |name: &&String| is_compared || folded.contains(&fold_case(name));
    let fields = declared.fields.keys().filter(kept).chain(reads.fields.keys()).map(|name| {
        let Field { shape, is_required } = declared.fields.get(name).unwrap_or(&undeclared);
        let reads = reads.fields.get(name).unwrap_or(&unread);
        let shape = narrow(shape, reads, is_compared, depth + 1);
        (name.clone(), Field { shape, is_required: *is_required })
    });
    Record { fields: fields.collect(), is_open: false }
}

fn kind(shape: &Shape) -> Kind {
    match shape {
        Shape::Bool => Kind::Bool,
        Shape::Integer | Shape::Number => Kind::Long,
        Shape::Set(_) => Kind::Set,
        Shape::Record(_) => Kind::Record,
        Shape::Text | Shape::Any | Shape::Null | Shape::Union(_) => Kind::Text,
    }
}
