//! Typed access to parsed TOML. A bad value is reported and yields `None`, and reading goes on, so
//! that one run shows every error.

use std::{cell::RefCell, ops::Range, path::Path, sync::Arc};

use toml::de::{DeTable, DeValue};

use super::files::NamedFiles;
use crate::{
    policy::diagnostics::{Diagnostics, Place, Source},
    problem::{Problem, closest},
};

/// A file being read, and where its errors go.
pub struct Context<'a> {
    pub source: Arc<Source>,
    pub errors: &'a RefCell<Diagnostics>,
    pub named_files: &'a NamedFiles<'a>,
    /// Lines with a syntax error. What the parser made of them is a guess, and draws no more errors.
    broken_lines: RefCell<Vec<Range<usize>>>,
}

impl<'a> Context<'a> {
    pub fn new(source: Arc<Source>, errors: &'a RefCell<Diagnostics>, named_files: &'a NamedFiles) -> Self {
        Self { source, errors, named_files, broken_lines: RefCell::default() }
    }

    /// A file that this one names.
    pub fn open(&self, path: &Path, max_bytes: u64) -> Result<Self, Problem> {
        Ok(Self::new(self.named_files.open(path, max_bytes)?, self.errors, self.named_files))
    }

    pub fn skip_errors_in(&self, line: Range<usize>) {
        self.broken_lines.borrow_mut().push(line);
    }

    pub fn place(&self, span: Range<usize>) -> Place {
        Place { source: self.source.clone(), span }
    }

    pub fn report(&self, span: Range<usize>, problem: Problem) {
        if !self.broken_lines.borrow().iter().any(|line| (line.start..=line.end).contains(&span.start)) {
            self.errors.borrow_mut().push(Some(self.place(span)), problem);
        }
    }
}

#[derive(Clone)]
pub struct Value<'a> {
    pub context: &'a Context<'a>,
    pub key: &'a str,
    pub key_span: Range<usize>,
    pub toml: &'a DeValue<'a>,
    pub span: Range<usize>,
}

impl<'a> Value<'a> {
    pub fn place(&self) -> Place {
        self.context.place(self.span.clone())
    }

    pub fn fail<T>(&self, cause: impl Into<String>, fix: impl Into<String>) -> Option<T> {
        self.context.report(self.span.clone(), Problem::new(cause, fix));
        None
    }

    /// Reports the key, whatever its value.
    pub fn reject_key(&self, cause: impl Into<String>, fix: impl Into<String>) {
        self.context.report(self.key_span.clone(), Problem::new(cause, fix));
    }

    pub fn fail_type<T>(&self, expected: &str) -> Option<T> {
        self.fail(format!("`{}` cannot be of type {}", self.key, self.toml.type_str()), format!("write {expected}"))
    }

    /// A string, or a number as its digits: `53` and `"53"` mean the same.
    pub fn text(&self) -> Option<String> {
        match self.toml {
            DeValue::String(text) => Some(text.trim().to_owned()),
            DeValue::Integer(integer) => match i128::from_str_radix(integer.as_str(), integer.radix()) {
                Ok(number) => Some(number.to_string()),
                Err(_) => self.fail("this number is too large", "write a smaller one"),
            },
            DeValue::Float(float) => Some(float.as_str().to_owned()),
            _ => self.fail_type("one value, with text in quotes"),
        }
    }

    pub fn parsed<T>(&self, parse: impl FnOnce(&str) -> Result<T, Problem>) -> Option<T> {
        parse(&self.text()?).map_or_else(|Problem { cause, fix }| self.fail(cause, fix), Some)
    }

    /// For a key that is itself a value, such as the name in `[plan.NAME]`.
    pub fn parsed_key<T>(&self, parse: impl FnOnce(&str) -> Result<T, Problem>) -> Option<T> {
        parse(self.key).map_err(|Problem { cause, fix }| self.reject_key(cause, fix)).ok()
    }

    /// The items of a list, or the value itself.
    pub fn items(&self) -> Vec<Self> {
        match self.toml {
            DeValue::Array(items) => {
                items.iter().map(|item| Self { toml: item.get_ref(), span: item.span(), ..self.clone() }).collect()
            }
            _ => vec![self.clone()],
        }
    }

    /// Reads one value or a list of at least one.
    pub fn each<T>(&self, read: impl FnMut(&Self) -> Option<T>) -> Option<Vec<T>> {
        let results: Vec<_> = self.items().iter().map(read).collect();
        if results.is_empty() {
            return self.fail(format!("`{}` is an empty list", self.key), "give it a value, or remove the key");
        }
        results.into_iter().collect()
    }

    /// Its keys are not checked.
    pub fn open_table(&self, example: &str) -> Option<Table<'a>> {
        let entries = self.toml.as_table().or_else(|| self.fail_type(example))?;
        Some(Table { context: self.context, entries, span: self.span.clone() })
    }
}

/// Decimal, or hexadecimal after `0x`.
pub fn parse_integer(text: &str) -> Option<i64> {
    let text = text.trim();
    text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| i64::from_str_radix(digits, 16)).ok()
}

pub struct Table<'a> {
    pub context: &'a Context<'a>,
    pub entries: &'a DeTable<'a>,
    pub span: Range<usize>,
}

impl<'a> Table<'a> {
    pub fn values(&self) -> impl Iterator<Item = Value<'a>> {
        self.entries.iter().map(|(key, value)| Value {
            context: self.context,
            key: key.get_ref(),
            key_span: key.span(),
            toml: value.get_ref(),
            span: value.span(),
        })
    }

    pub fn get(&self, key: &str) -> Option<Value<'a>> {
        self.values().find(|value| value.key == key)
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    pub fn require(&self, key: &str, example: &str) -> Option<Value<'a>> {
        let value = self.get(key);
        // A misspelt key has been reported already, with this one as the fix.
        if value.is_none() && !self.values().any(|value| closest(value.key, [key]).is_some()) {
            self.context
                .report(self.span.clone(), Problem::new(format!("`{key}` is missing"), format!("add {example}")));
        }
        value
    }

    /// `special_fix` knows the keys that people expect to exist.
    pub fn reject_unknown_keys(&self, known: &[&str], special_fix: impl Fn(&Value) -> Option<String>) {
        for value in self.values().filter(|value| !known.contains(&value.key)) {
            let fix = special_fix(&value)
                .or_else(|| closest(value.key, known.iter().copied()).map(|key| format!("did you mean `{key}`?")))
                .unwrap_or_else(|| format!("the keys here are {}", known.join(", ")));
            value.reject_key(format!("there is no key `{}` here", value.key), fix);
        }
    }

    /// Reports each of `keys` that is present.
    pub fn forbid(&self, keys: &[&str], reason: &str, fix: &str) {
        for value in keys.iter().filter_map(|key| self.get(key)) {
            value.reject_key(format!("`{}` {reason}", value.key), fix);
        }
    }
}
