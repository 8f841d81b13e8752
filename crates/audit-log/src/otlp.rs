//! OTLP-JSON's attributes, as they are both written and read.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub struct Attributes<'a>(pub Vec<Attribute<'a>>);

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Attribute<'a> {
    pub key: Cow<'a, str>,
    pub value: Value<'a>,
}

/// One field is set, or none for a kind of value that the box does not write.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Value<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub string_value: Option<Cow<'a, str>>,
    /// The box writes a string, and OTLP allows a number too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub int_value: Option<serde_json::Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub array_value: Option<Array<'a>>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Array<'a> {
    pub values: Vec<Value<'a>>,
}

impl<'a> Attributes<'a> {
    pub fn text(&mut self, key: impl Into<Cow<'a, str>>, text: impl Into<Cow<'a, str>>) {
        self.0.push(Attribute { key: key.into(), value: Value::text(text) });
    }

    pub fn optional(&mut self, key: &'a str, text: Option<impl Into<Cow<'a, str>>>) {
        if let Some(text) = text {
            self.text(key, text);
        }
    }

    pub fn number(&mut self, key: impl Into<Cow<'a, str>>, number: impl Into<u64>) {
        let value = Value { int_value: Some(number.into().to_string().into()), ..Value::default() };
        self.0.push(Attribute { key: key.into(), value });
    }

    pub fn texts(&mut self, key: &'a str, texts: impl Iterator<Item = &'a String>) {
        let values = texts.map(Value::text).collect();
        let value = Value { array_value: Some(Array { values }), ..Value::default() };
        self.0.push(Attribute { key: key.into(), value });
    }
}

impl<'a> Value<'a> {
    fn text(text: impl Into<Cow<'a, str>>) -> Self {
        Self { string_value: Some(text.into()), ..Self::default() }
    }
}
