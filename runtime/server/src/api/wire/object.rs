//! Writes a JSON object field by field, with no tree in between.

use serde::Serialize;
use serde_json::value::RawValue;

/// Marks the place of a list's items. JSON text cannot hold it.
pub(super) const GAP: char = '\0';

/// The one key of the object that stands for a call's arguments, where their text is no object.
pub(in crate::api) const SPOILT: &str = "invalid_json";

pub(in crate::api) fn as_json(text: &str) -> Option<&RawValue> {
    serde_json::from_str(text).ok()
}

/// An object's text so far, without its closing brace.
#[derive(Clone)]
pub(in crate::api) struct Object(Vec<u8>);

impl Object {
    pub fn new() -> Object {
        Object(vec![b'{'])
    }

    /// `key` is the program's own, and needs no escaping.
    fn key(&mut self, key: &'static str) {
        if self.0.len() > 1 {
            self.0.push(b',');
        }
        self.0.push(b'"');
        self.0.extend_from_slice(key.as_bytes());
        self.0.extend_from_slice(b"\":");
    }

    pub fn with(mut self, key: &'static str, value: impl Serialize) -> Object {
        self.key(key);
        serde_json::to_writer(&mut self.0, &value).expect("replies have only string keys");
        self
    }

    /// Leaves the field out if there is no value.
    pub fn with_some(self, key: &'static str, value: Option<impl Serialize>) -> Object {
        match value {
            Some(value) => self.with(key, value),
            None => self,
        }
    }

    /// A call's arguments as an object, in the model's own spelling but on one line, as an event
    /// must be. JSON has line breaks only between its tokens.
    pub fn with_arguments(self, key: &'static str, text: &str) -> Object {
        match as_json(text).map(|json| json.get().replace(['\n', '\r'], " ")) {
            Some(line) => self.with(key, as_json(&line)),
            None => self.with_object(key, Object::new().with(SPOILT, text)),
        }
    }

    pub fn with_object(mut self, key: &'static str, object: Object) -> Object {
        self.key(key);
        self.append(object);
        self
    }

    pub fn with_list(
        mut self,
        key: &'static str,
        items: impl IntoIterator<Item = Object>,
    ) -> Object {
        self.key(key);
        self.0.push(b'[');
        for (index, item) in items.into_iter().enumerate() {
            if index > 0 {
                self.0.push(b',');
            }
            self.append(item);
        }
        self.0.push(b']');
        self
    }

    /// A list whose items the caller will put in place of [`GAP`].
    pub fn with_gap(mut self, key: &'static str) -> Object {
        self.key(key);
        self.0.extend([b'[', GAP as u8, b']']);
        self
    }

    fn append(&mut self, object: Object) {
        self.0.extend(object.0);
        self.0.push(b'}');
    }

    /// The bytes written so far.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    pub fn end(mut self) -> String {
        self.0.push(b'}');
        String::from_utf8(self.0).expect("JSON is UTF-8")
    }
}
