//! The log goes to the journal under systemd, and else to standard error.

use log::{Log, Metadata, Record};
use systemd_journal_logger::{JournalLog, connected_to_journal};

struct Filtered {
    filter: env_logger::Logger,
    journal: JournalLog,
}

pub fn start() {
    let mut builder = env_logger::Builder::from_env(env_logger::Env::new().filter_or("SLUIS_LOG", "sluis=info"));
    let Some(journal) = connected_to_journal().then(JournalLog::new).and_then(Result::ok) else {
        return builder.format_target(false).init();
    };
    let filter = builder.build();
    log::set_max_level(filter.filter());
    log::set_boxed_logger(Box::new(Filtered { filter, journal })).expect("this is the first logger");
}

impl Log for Filtered {
    fn enabled(&self, metadata: &Metadata) -> bool {
        self.filter.enabled(metadata)
    }

    fn log(&self, record: &Record) {
        if self.filter.matches(record) {
            self.journal.log(record);
        }
    }

    fn flush(&self) {}
}
