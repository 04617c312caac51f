//! A JSON object of which every key must be accounted for.

use serde_json::Value;

use crate::diagnostic::clipped;

/// The keys that were asked for are the ones that are understood. A null is the same as no key.
pub(super) struct Object<'a> {
    path: String,
    value: &'a Value,
    known: Vec<&'a str>,
    /// After a refusal of its whole method, its other keys are not worth listing.
    is_refused: bool,
    faults: Vec<String>,
}

impl<'a> Object<'a> {
    pub fn new(path: String, value: &'a Value) -> Object<'a> {
        let faults =
            Vec::from_iter((!value.is_object()).then(|| format!("`{path}` must be an object")));
        Object { path, value, known: Vec::new(), is_refused: !faults.is_empty(), faults }
    }

    fn path(&self, key: &str) -> String {
        let joint = if self.path.ends_with(':') { " " } else { "." };
        format!("{}{joint}{}", self.path, clipped(&key.escape_debug().to_string()))
    }

    pub fn get(&mut self, key: &'a str) -> Option<&'a Value> {
        self.known.push(key);
        self.value.get(key).filter(|value| !value.is_null())
    }

    pub fn text(&mut self, key: &'a str) -> Option<String> {
        self.get(key)
            .map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_lowercase))
    }

    /// Keys, separated by spaces, that change no arithmetic.
    pub fn skip(&mut self, keys: &'a str) {
        self.known.extend(keys.split_whitespace());
    }

    /// Notes that `key` is not what it `must_be`.
    pub fn refuse<T>(&mut self, key: &str, must_be: &str) -> Option<T> {
        let found = self.value.get(key).map_or("absent".into(), |it| clipped(&it.to_string()));
        self.faults.push(format!("`{}` is {found}, but must be {must_be}", self.path(key)));
        None
    }

    /// The same, of a key that decides what the others mean.
    pub fn refuse_all<T>(&mut self, key: &str, must_be: &str) -> Option<T> {
        let was_refused = std::mem::replace(&mut self.is_refused, true);
        if was_refused { None } else { self.refuse(key, must_be) }
    }

    /// Each of `keys` must be absent, or one of `allowed` in any case. `what` another would mean.
    pub fn only(&mut self, keys: &'a str, allowed: &[&str], what: &str) {
        for key in keys.split_whitespace() {
            if self.text(key).is_some_and(|found| !allowed.contains(&&*found)) {
                let wanted = allowed.first().unwrap_or(&"absent");
                self.refuse::<()>(key, &format!("{wanted} ({what})"));
            }
        }
    }

    /// The strings of a list, if it is there.
    pub fn names(&mut self, key: &'a str) -> Vec<String> {
        let list =
            self.get(key).map_or(Ok(Vec::new()), |list| serde_json::from_value(list.clone()));
        list.ok().or_else(|| self.refuse(key, "a list of names")).unwrap_or_default()
    }

    pub fn keys(&self) -> Vec<&'a str> {
        self.value.as_object().into_iter().flat_map(|it| it.keys()).map(|key| &**key).collect()
    }

    /// Reads the object at `key`, which must be there.
    pub fn within<T>(
        &mut self,
        key: &'a str,
        read: impl FnOnce(&mut Object<'a>) -> Option<T>,
    ) -> Option<T> {
        let Some(value) = self.get(key) else { return self.refuse(key, "an object") };
        let mut inner = Object::new(self.path(key), value);
        let found = read(&mut inner);
        self.faults.extend(inner.finish());
        found
    }

    /// Its faults, with one for each key that nothing asked for.
    pub fn finish(self) -> Vec<String> {
        let is_strange = |key: &&str| {
            !self.is_refused && !self.known.contains(key) && !self.value[key].is_null()
        };
        let strange = self.keys().into_iter().filter(is_strange);
        let lines: Vec<_> =
            strange.map(|key| format!("`{}` is not understood", self.path(key))).collect();
        [self.faults, lines].concat()
    }
}
