//! Checks the table of actions against the schema, and the defaults of a plain action.

use std::collections::{BTreeMap, BTreeSet};

use bulkhead_proto::v1::ask::Input;
use cedar_policy_core::extensions::Extensions;
use cedar_policy_core::validator::ValidatorSchema;
use cedar_policy_core::validator::types::Type;

use super::*;

/// The input fields that the schema declares, by the action's name.
fn declared() -> BTreeMap<String, BTreeSet<String>> {
    let text = bulkhead_policy_schema::actions(&[], &[], &[]);
    let (schema, _) =
        ValidatorSchema::from_cedarschema_str(&text, Extensions::all_available()).unwrap();
    let mut declared = BTreeMap::new();
    for action in schema.action_ids() {
        let Type::Record { attrs, .. } = action.context() else { panic!("no context") };
        let input = &attrs.get_attr("input").unwrap().attr_type;
        let Type::Record { attrs, .. } = &**input else { panic!("no input") };
        let name: &str = action.name().eid().as_ref();
        declared.insert(name.into(), attrs.keys().map(ToString::to_string).collect());
    }
    declared
}

#[test]
fn the_table_has_the_actions_and_the_plain_fields_of_the_schema() {
    let declared = declared();
    let names: BTreeSet<_> = Action::ALL.map(Action::name).into();
    assert_eq!(names, declared.keys().map(String::as_str).collect());
    for action in Action::ALL.into_iter().filter(|action| action.plain().is_some()) {
        let mut fields: BTreeSet<_> = action.plain_fields().iter().map(|(name, _)| *name).collect();
        fields.insert("caller");
        fields.extend(Action::SCORED.contains(&action).then_some("scores"));
        assert_eq!(fields, declared[action.name()].iter().map(String::as_str).collect());
    }
}

#[test]
fn each_field_of_a_plain_action_is_read_back_under_its_own_name() {
    for action in Action::ALL {
        let Some(definition) = action.plain() else { continue };
        let names = || definition.fields().iter().map(|(name, _)| *name);
        let values = names().map(|name| (name, Some(format!("my {name}")))).collect();
        let message = definition.write(&PlainInput::new(action, definition, values));
        let read = PlainInput::of(&message).unwrap();
        assert_eq!(read.action, action);
        for name in names() {
            assert_eq!(read.get(name), Some(&*format!("my {name}")));
        }
    }
}

struct WithDefaults;

impl PlainAction for WithDefaults {
    fn fields(&self) -> &'static [(&'static str, FieldKind)] {
        &[("board", FieldKind::Name), ("text", FieldKind::Content)]
    }

    fn read(&self, _: &Input) -> Option<Values> {
        None
    }

    fn write(&self, _: &PlainInput) -> Input {
        unreachable!()
    }
}

#[test]
fn by_default_only_the_operator_is_shown_content_and_an_unlisted_field_is_dropped() {
    let values = [("text", "a secret"), ("board", "main"), ("other", "x")];
    let values = values.map(|(name, value)| (name, Some(value.into()))).into();
    let input = PlainInput::new(Action::FsOther, &WithDefaults, values);
    assert_eq!(WithDefaults.resource(&input), "main");
    assert_eq!(WithDefaults.wider_approval(&input, "main"), "any fs:other main");
    assert_eq!(WithDefaults.words(&input, "main"), "fs:other board=main text='a secret'");
    assert!(WithDefaults.needs_permit() && WithDefaults.text_for_model(&input).is_err());
}
