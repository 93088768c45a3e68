//! The value of `conform`, `exceed` and `violate`.

use serde_json::{Value as Json, json};
use sluis_core::packet::field::Field;
use toml::Value as Toml;

use super::{
    description::{Absent, Key, Keys},
    kinds::{Choice, Kind},
    matching::FieldValue,
    value::Value,
};
use crate::policy::limit::Action;

/// One of these words, or a table with one key.
pub struct ActionKind(Choice<Action>);

pub const ACTION: ActionKind =
    ActionKind(Choice(&[("pass", Action::Pass), ("drop", Action::Drop), ("ecn", Action::Ecn)]));

pub const ACTION_OR_SHAPE: ActionKind = ActionKind(Choice(&[
    ("pass", Action::Pass),
    ("drop", Action::Drop),
    ("ecn", Action::Ecn),
    ("shape", Action::Shape),
]));

const ACTION_KEYS: Keys<Action> = Keys(&[&DSCP, &MARK]);

const DSCP: Key<Action, u32> = Key {
    name: "dscp",
    help: "Pass the packet with this DSCP.",
    kind: &FieldValue(Field::Dscp),
    absent: Absent::Unset,
    get: |action| if let Action::Dscp(dscp) = *action { Some(dscp.into()) } else { None },
};

const MARK: Key<Action, u32> = Key {
    name: "mark",
    help: "Pass the packet with this firewall mark.",
    kind: &FieldValue(Field::Mark),
    absent: Absent::Unset,
    get: |action| if let Action::Mark(mark) = *action { Some(mark) } else { None },
};

impl Kind<Action> for ActionKind {
    fn read(&self, value: &Value) -> Option<Action> {
        const EXAMPLE: &str = r#"{ dscp = "af12" } or { mark = 7 }"#;
        if !value.toml.is_table() {
            return self.0.read(value);
        }
        let table = ACTION_KEYS.open(value, EXAMPLE)?;
        if table.entries.len() != 1 {
            return value.fail("an action does one thing", format!("write {EXAMPLE}"));
        }
        match DSCP.read(&table) {
            Some(dscp) => Some(Action::Dscp(dscp as u8)),
            None => MARK.read(&table).map(Action::Mark),
        }
    }

    fn schema(&self) -> Json {
        let mut table = ACTION_KEYS.schema();
        table["minProperties"] = json!(1);
        table["maxProperties"] = json!(1);
        json!({"anyOf": [self.0.schema(), table]})
    }

    fn show(&self, action: &Action) -> Toml {
        let keys = ACTION_KEYS.changes(None, Some(action));
        let table: toml::Table = keys.into_iter().filter_map(|key| Some((key.path, key.new?))).collect();
        if table.is_empty() { self.0.show(action) } else { Toml::Table(table) }
    }
}
