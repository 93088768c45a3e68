//! The subscribers' counters, in SQLite.
//!
//! An account in the kernel counts from zero, from the moment at which it is opened. Each is saved
//! under its subscriber's id and that moment, and a subscriber's counters are the sum of its
//! accounts. So saving twice counts nothing twice, and a start never waits for the disk.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use rusqlite::{Connection, ErrorCode, OpenFlags, Row, params};

use super::{
    Store,
    state_dir::{create_folder, remove_if_present},
};
use crate::api::counters::{Balance, Tally, Usage};

/// When an account of format 1 was opened: nobody noted that.
pub const UNDATED: u64 = 0;

const FORMAT: u32 = 2;
/// A reader and a writer take turns, and a million rows take seconds.
const BUSY_TIMEOUT: Duration = Duration::from_secs(60);

const CREATE: &str = "CREATE TABLE accounts (
    id TEXT NOT NULL, opened_unix_ns INTEGER NOT NULL,
    down_packets INTEGER NOT NULL, down_bytes INTEGER NOT NULL,
    down_dropped_packets INTEGER NOT NULL, down_dropped_bytes INTEGER NOT NULL,
    up_packets INTEGER NOT NULL, up_bytes INTEGER NOT NULL,
    up_dropped_packets INTEGER NOT NULL, up_dropped_bytes INTEGER NOT NULL,
    PRIMARY KEY (id, opened_unix_ns)
) WITHOUT ROWID";

/// One account, or the sum of several with the time of the first.
#[derive(Clone, Debug, PartialEq)]
pub struct AccountRecord {
    pub id: String,
    pub opened_unix_ns: u64,
    pub balance: Balance,
}

/// Tells a database from another that has taken its place.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct DatabaseId {
    device: u64,
    inode: u64,
}

/// A transaction.
pub struct Writer {
    connection: Connection,
    pub identity: DatabaseId,
    pub is_new: bool,
}

#[derive(Debug)]
struct OtherFormat(u32);

impl std::fmt::Display for OtherFormat {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "it has format {}, and this sluis reads format {FORMAT}", self.0)
    }
}

impl Balance {
    /// In the order of the table's columns.
    pub fn counts(self) -> [u64; 8] {
        let tallies = [self.down.passed, self.down.dropped, self.up.passed, self.up.dropped];
        bytemuck::cast(tallies.map(|tally| [tally.packets, tally.bytes]))
    }

    fn of_counts(counts: [u64; 8]) -> Self {
        let usage = |first: usize| Usage {
            passed: Tally { packets: counts[first], bytes: counts[first + 1] },
            dropped: Tally { packets: counts[first + 2], bytes: counts[first + 3] },
        };
        Self { down: usage(0), up: usage(4) }
    }

    fn combined(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self::of_counts(std::array::from_fn(|index| combine(self.counts()[index], other.counts()[index])))
    }
}

impl AccountRecord {
    /// In RFC 3339's form, to the second. `None` if it is not known.
    pub fn since(&self) -> Option<String> {
        let opened = SystemTime::UNIX_EPOCH + Duration::from_nanos(self.opened_unix_ns);
        (self.opened_unix_ns != UNDATED).then(|| humantime::format_rfc3339_seconds(opened).to_string())
    }

    fn of_row(row: &Row) -> rusqlite::Result<Self> {
        let mut counts = [0i64; 8];
        for (column, count) in (2..).zip(&mut counts) {
            *count = row.get(column)?;
        }
        Ok(Self {
            id: row.get(0)?,
            opened_unix_ns: row.get::<_, i64>(1)? as u64,
            balance: Balance::of_counts(bytemuck::cast(counts)),
        })
    }
}

/// One for each id, in their order. Counters only grow, so of two readings of one account the higher is the later.
pub fn totals(mut entries: Vec<AccountRecord>) -> Vec<AccountRecord> {
    entries.sort_by(|one, other| (&one.id, one.opened_unix_ns).cmp(&(&other.id, other.opened_unix_ns)));
    let mut merge = |belong_together: fn(&AccountRecord, &AccountRecord) -> bool, combine| {
        entries.dedup_by(|next, kept| {
            let is_merged = belong_together(next, kept);
            if is_merged {
                kept.balance = kept.balance.combined(next.balance, combine);
            }
            is_merged
        });
    };
    merge(|one, other| one.id == other.id && one.opened_unix_ns == other.opened_unix_ns, u64::max);
    merge(|one, other| one.id == other.id, u64::wrapping_add);
    entries
}

impl Store {
    pub fn database(&self) -> PathBuf {
        self.state_dir.data_dir().join("counters.db")
    }

    /// The saved accounts of one subscriber, or of all.
    pub fn saved_accounts(&self, id: Option<&str>) -> Result<Vec<AccountRecord>> {
        // The old files first: they go only once the database has their entries.
        let mut entries: Vec<_> = self.format_1_counters().into_iter().flat_map(|(_, entries)| entries).collect();
        entries.retain(|entry| id.is_none_or(|id| id == entry.id));
        let read = || match self.database().try_exists()?.then(|| self.connect(OpenFlags::empty())).transpose()? {
            Some((connection, false)) => select(&connection, id),
            _ => Ok(Vec::new()),
        };
        entries.extend(read().with_context(|| format!("cannot read {}", self.database().display()))?);
        Ok(entries)
    }

    /// Runs `write` in one transaction, which also takes over the counters of format 1.
    pub fn write_accounts(&self, has_any: bool, mut write: impl FnMut(&Writer) -> Result<()>) -> Result<()> {
        let old_files = self.format_1_counters();
        if !has_any && old_files.is_empty() {
            return Ok(());
        }
        let mut attempt = || {
            let writer = self.begin()?;
            old_files.iter().flat_map(|(_, entries)| entries).try_for_each(|entry| writer.open(entry))?;
            write(&writer)?;
            Ok(writer.connection.execute_batch("COMMIT")?)
        };
        let outcome = match attempt() {
            Err(cause) if is_unreadable(&cause) => self.set_aside(&self.database(), &cause).and_then(|()| attempt()),
            outcome => outcome,
        };
        outcome.with_context(|| format!("cannot save the subscribers' counters in {}", self.database().display()))?;
        let retire = |path: &PathBuf| {
            fs::rename(path, path.with_extension("json.migrated"))
                .with_context(|| format!("cannot rename {}", path.display()))
        };
        old_files.iter().try_for_each(|(path, _)| retire(path))
    }

    /// Removes the database if it holds only zeros. Tells whether it stays.
    pub fn remove_unused_accounts(&self) -> Result<bool> {
        let is_unused = |entries: Vec<AccountRecord>| entries.iter().all(|entry| entry.balance == Balance::default());
        if self.saved_accounts(None).is_ok_and(is_unused) {
            remove_if_present(&self.database())?;
        }
        Ok(self.database().exists())
    }

    fn begin(&self) -> Result<Writer> {
        create_folder(self.state_dir.data_dir())?;
        let (connection, is_new) = self.connect(OpenFlags::SQLITE_OPEN_CREATE)?;
        // EXTRA also makes the end of a transaction last through a power cut.
        connection.execute_batch("PRAGMA synchronous = EXTRA; BEGIN IMMEDIATE")?;
        if is_new {
            connection.execute_batch(&format!("{CREATE}; PRAGMA user_version = {FORMAT}"))?;
        }
        let file = self.database().metadata()?;
        Ok(Writer { connection, identity: DatabaseId { device: file.dev(), inode: file.ino() }, is_new })
    }

    /// Also tells whether it is still blank. Even a reader may have to undo what a power cut left half done.
    fn connect(&self, flags: OpenFlags) -> Result<(Connection, bool)> {
        let connection = Connection::open_with_flags(self.database(), flags | OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        let format: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        ensure!(format == 0 || format == FORMAT, OtherFormat(format));
        Ok((connection, format == 0))
    }
}

impl Writer {
    /// Saves an account that may be new to the database. Its subscriber's closed accounts become one,
    /// so that the table does not grow with each reboot.
    pub fn open(&self, entry: &AccountRecord) -> Result<()> {
        let (mut same, mut closed) = (vec![entry.clone()], Vec::new());
        for saved in select(&self.connection, Some(&entry.id))? {
            if saved.opened_unix_ns == entry.opened_unix_ns {
                same.push(saved);
            } else if saved.opened_unix_ns != UNDATED && entry.opened_unix_ns != UNDATED {
                closed.push(saved);
            }
        }
        if closed.len() > 1 {
            let mut delete =
                self.connection.prepare_cached("DELETE FROM accounts WHERE id = ? AND opened_unix_ns = ?")?;
            for account in &closed {
                delete.execute(params![account.id, account.opened_unix_ns as i64])?;
            }
            self.update(&totals(closed)[0])?;
        }
        // After a restart most are saved already.
        if same.get(1) == Some(entry) { Ok(()) } else { self.update(&totals(same)[0]) }
    }

    pub fn update(&self, AccountRecord { id, opened_unix_ns, balance }: &AccountRecord) -> Result<()> {
        let [a, b, c, d, e, f, g, h] = balance.counts().map(|count| count as i64);
        let mut replace =
            self.connection.prepare_cached("REPLACE INTO accounts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?;
        replace.execute(params![id, *opened_unix_ns as i64, a, b, c, d, e, f, g, h])?;
        Ok(())
    }
}

fn select(connection: &Connection, id: Option<&str>) -> Result<Vec<AccountRecord>> {
    let query = if id.is_some() { "SELECT * FROM accounts WHERE id = ?" } else { "SELECT * FROM accounts" };
    let mut statement = connection.prepare_cached(query)?;
    Ok(statement.query_map(rusqlite::params_from_iter(id), AccountRecord::of_row)?.collect::<Result<_, _>>()?)
}

fn is_unreadable(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    error.is::<OtherFormat>() || matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::state_dir::StateDir;

    fn entry(opened_unix_ns: u64, count: u64) -> AccountRecord {
        AccountRecord { id: "o'hara\"; --".to_owned(), opened_unix_ns, balance: Balance::of_counts([count; 8]) }
    }

    #[test]
    fn each_account_counts_once_however_often_it_is_saved_and_old_ones_fold_into_one() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::new(&StateDir::new(folder.path(), None).unwrap());
        // The clock may step back between two boots.
        for (opened_unix_ns, count) in [(50, 1), (50, 3), (50, 3), (70, 10), (20, 100), (20, 200), (90, 1000)] {
            store.write_accounts(true, |writer| writer.open(&entry(opened_unix_ns, count))).unwrap();
        }
        let saved = store.saved_accounts(None).unwrap();
        assert_eq!(saved.len(), 2);
        assert_eq!(totals([saved, vec![entry(90, 2000)]].concat()), [entry(20, 2213)]);
    }
}
