//! How a key of the policy is described. The reader, the JSON Schema, the difference between two
//! policies and the fix for an unknown key all follow from these descriptions.
//!
//! `Model` is the type that a table is read into, such as `Limit`.

use serde_json::{Map, Value as Json, json};
use toml::Value as Toml;

use super::{
    kinds::Kind,
    value::{Table, Value},
};

/// A key whose value can be read on its own, as a `T`.
pub struct Key<Model, T: 'static> {
    pub name: &'static str,
    pub help: &'static str,
    pub kind: &'static dyn Kind<T>,
    pub absent: Absent<T>,
    /// Its value once it has been read; `None` if it is not set.
    pub get: fn(&Model) -> Option<T>,
}

/// What it means that a key is left out.
pub enum Absent<T> {
    /// An error, whose fix is to add this example.
    Required(&'static str),
    Default(T),
    /// It stays unset, or its default follows from other keys.
    Unset,
}

/// A key that its table's reader reads itself, because that takes other keys or other files.
pub struct CustomKey<Model> {
    pub name: &'static str,
    pub help: &'static str,
    /// An example, if it is required.
    pub required: Option<&'static str>,
    pub schema: fn() -> Json,
    pub show: fn(&Model) -> Option<Toml>,
}

/// A key that holds a table, such as `match`.
pub struct TableKey<Model, Inner: 'static> {
    pub name: &'static str,
    pub help: &'static str,
    /// What to write in place of a value that is no table.
    pub example: &'static str,
    pub keys: Keys<Inner>,
    pub get: fn(&Model) -> Option<&Inner>,
}

/// The keys of a part of the model, which stand among those of the table itself. None of them is
/// required there, since the whole part may be left out.
pub struct Include<Model, Part: 'static> {
    pub keys: Keys<Part>,
    pub get: fn(&Model) -> Option<&Part>,
}

/// The keys of one table.
pub struct Keys<Model: 'static>(pub &'static [&'static dyn Description<Model>]);

/// What a table needs of each of its keys, whatever the type of the value.
pub trait Description<Model> {
    fn add_names(&self, names: &mut Vec<&'static str>);
    fn add_schemas(&self, schemas: &mut Vec<KeySchema>);
    /// A model is `None` on the side where its table does not exist.
    fn add_changes(&self, old: Option<&Model>, new: Option<&Model>, changes: &mut Vec<KeyChange>);
}

pub struct KeySchema {
    name: &'static str,
    is_required: bool,
    schema: Json,
}

/// A key with its old and its new value, each `None` if it is not set.
pub struct KeyChange {
    /// With dots, for a key of an inner table.
    pub path: String,
    pub old: Option<Toml>,
    pub new: Option<Toml>,
}

impl<Model, T: Clone> Key<Model, T> {
    /// Gives the default for a value that is missing or bad, so `None` only if there is no default.
    pub fn read(&self, table: &Table) -> Option<T> {
        self.read_checked(table, |_, _| Some(()))
    }

    /// `check` holds the value against other keys. It reports what is wrong, and then gives `None`.
    pub fn read_checked(&self, table: &Table, check: impl FnOnce(&Value, &T) -> Option<()>) -> Option<T> {
        let value = match self.absent {
            Absent::Required(example) => table.require(self.name, example),
            Absent::Default(_) | Absent::Unset => table.get(self.name),
        };
        if let Some(value) = value
            && let Some(given) = self.kind.read(&value)
            && check(&value, &given).is_some()
        {
            return Some(given);
        }
        self.default().cloned()
    }

    fn default(&self) -> Option<&T> {
        match &self.absent {
            Absent::Default(default) => Some(default),
            Absent::Required(_) | Absent::Unset => None,
        }
    }
}

impl<Model> CustomKey<Model> {
    pub fn value<'a>(&self, table: &Table<'a>) -> Option<Value<'a>> {
        match self.required {
            Some(example) => table.require(self.name, example),
            None => table.get(self.name),
        }
    }
}

impl<Model, Inner> TableKey<Model, Inner> {
    pub fn open<'a>(&self, table: &Table<'a>) -> Option<Table<'a>> {
        self.keys.open(&table.get(self.name)?, self.example)
    }
}

impl<Model> Keys<Model> {
    /// `value` as a table of these keys. Any other key in it is reported.
    pub fn open<'a>(&self, value: &Value<'a>, example: &str) -> Option<Table<'a>> {
        let table = value.open_table(example)?;
        table.reject_unknown_keys(&self.names(), |_| None);
        Some(table)
    }

    pub fn names(&self) -> Vec<&'static str> {
        let mut names = Vec::new();
        self.0.iter().for_each(|key| key.add_names(&mut names));
        names
    }

    pub fn schema(&self) -> Json {
        let mut properties = Map::new();
        let mut required = Vec::new();
        for key in self.schemas() {
            if key.is_required {
                required.push(key.name);
            }
            properties.insert(key.name.to_owned(), key.schema);
        }
        let mut schema = json!({"type": "object", "additionalProperties": false, "properties": properties});
        if !required.is_empty() {
            schema["required"] = json!(required);
        }
        schema
    }

    fn schemas(&self) -> Vec<KeySchema> {
        let mut schemas = Vec::new();
        self.0.iter().for_each(|key| key.add_schemas(&mut schemas));
        schemas
    }

    /// Against no table at all, these are the keys that are set to something other than their default.
    pub fn changes(&self, old: Option<&Model>, new: Option<&Model>) -> Vec<KeyChange> {
        let mut changes = Vec::new();
        self.0.iter().for_each(|key| key.add_changes(old, new, &mut changes));
        changes
    }
}

impl KeyChange {
    /// `None` if the two are the same.
    pub fn between(name: &str, old: Option<Toml>, new: Option<Toml>) -> Option<Self> {
        (old != new).then(|| Self { path: name.to_owned(), old, new })
    }

    pub fn within(self, table: &str) -> Self {
        Self { path: format!("{table}.{}", self.path), ..self }
    }
}

/// Puts `help` in front of what the schema already says of its values.
pub fn with_help(mut schema: Json, help: &str) -> Json {
    schema["description"] = match schema["description"].as_str() {
        Some(of_values) => json!(format!("{help} {of_values}")),
        None => json!(help),
    };
    schema
}

impl<Model, T: Clone + PartialEq> Description<Model> for Key<Model, T> {
    fn add_names(&self, names: &mut Vec<&'static str>) {
        names.push(self.name);
    }

    fn add_schemas(&self, schemas: &mut Vec<KeySchema>) {
        let mut schema = with_help(self.kind.schema(), self.help);
        if let Some(default) = self.default() {
            schema["default"] = json!(self.kind.show(default));
        }
        schemas.push(KeySchema { name: self.name, is_required: matches!(self.absent, Absent::Required(_)), schema });
    }

    fn add_changes(&self, old: Option<&Model>, new: Option<&Model>, changes: &mut Vec<KeyChange>) {
        let old = old.and_then(self.get);
        let new = new.and_then(self.get);
        // The values are compared and not their text, which hides a password.
        if old.as_ref().or(self.default()) != new.as_ref().or(self.default()) {
            let show = |value| self.kind.show(&value);
            changes.push(KeyChange { path: self.name.to_owned(), old: old.map(show), new: new.map(show) });
        }
    }
}

impl<Model> Description<Model> for CustomKey<Model> {
    fn add_names(&self, names: &mut Vec<&'static str>) {
        names.push(self.name);
    }

    fn add_schemas(&self, schemas: &mut Vec<KeySchema>) {
        let schema = with_help((self.schema)(), self.help);
        schemas.push(KeySchema { name: self.name, is_required: self.required.is_some(), schema });
    }

    fn add_changes(&self, old: Option<&Model>, new: Option<&Model>, changes: &mut Vec<KeyChange>) {
        changes.extend(KeyChange::between(self.name, old.and_then(self.show), new.and_then(self.show)));
    }
}

impl<Model, Inner> Description<Model> for TableKey<Model, Inner> {
    fn add_names(&self, names: &mut Vec<&'static str>) {
        names.push(self.name);
    }

    fn add_schemas(&self, schemas: &mut Vec<KeySchema>) {
        schemas.push(KeySchema {
            name: self.name,
            is_required: false,
            schema: with_help(self.keys.schema(), self.help),
        });
    }

    fn add_changes(&self, old: Option<&Model>, new: Option<&Model>, changes: &mut Vec<KeyChange>) {
        let inner = self.keys.changes(old.and_then(self.get), new.and_then(self.get));
        changes.extend(inner.into_iter().map(|change| change.within(self.name)));
    }
}

impl<Model, Part> Description<Model> for Include<Model, Part> {
    fn add_names(&self, names: &mut Vec<&'static str>) {
        self.keys.0.iter().for_each(|key| key.add_names(names));
    }

    fn add_schemas(&self, schemas: &mut Vec<KeySchema>) {
        schemas.extend(self.keys.schemas().into_iter().map(|key| KeySchema { is_required: false, ..key }));
    }

    fn add_changes(&self, old: Option<&Model>, new: Option<&Model>, changes: &mut Vec<KeyChange>) {
        changes.extend(self.keys.changes(old.and_then(self.get), new.and_then(self.get)));
    }
}
