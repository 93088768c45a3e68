//! Which account belongs to which subscriber, and saving their counters.
//!
//! An account holds its subscriber's id, so the pinned pages are their own record. It stays when
//! its subscriber leaves the policy, until it has been saved and its place is needed.

use std::{
    sync::{Arc, Mutex, OnceLock, PoisonError},
    time::SystemTime,
};

use anyhow::{Context, Result};
use sluis_core::{
    hash::mix,
    maps::subscriber::{ACCOUNT_PAGES, ACCOUNTS_PER_PAGE, Account, DirectionState, MAX_ID_BYTES},
    word::Word,
};

use crate::{
    api::{counters::Balance, status::FaultKind},
    policy::subscribers::Subscribers,
    store::{
        Store,
        accounts::{AccountRecord, DatabaseId, totals},
    },
    sys::{
        mapped::Mapped,
        state_maps::{StateMaps, pinned_account_pages},
    },
};

const CAPACITY: usize = (ACCOUNT_PAGES * ACCOUNTS_PER_PAGE) as usize;
/// The digest of an account that has not been saved yet.
const UNSAVED: u64 = 0;

type PaddedId = [u8; MAX_ID_BYTES];

/// Its clones share the accounts, so they can be saved whatever has become of the rest of the daemon.
#[derive(Clone)]
pub struct Accounts {
    /// The accounts in use come first.
    pages: Arc<[OnceLock<Mapped<Account>>]>,
    last_save: Arc<Mutex<LastSave>>,
    store: Store,
}

#[derive(Default)]
struct LastSave {
    database: Option<DatabaseId>,
    /// Of each account, as it was saved.
    digests: Vec<u64>,
}

/// Where the subscribers of a new policy go.
pub struct AccountAllocation {
    /// For each subscriber, the index of its account.
    pub indexes: Arc<[u32]>,
    /// The subscribers whose account has yet to be opened, in the order of their accounts.
    newcomers: Vec<u32>,
}

impl AccountAllocation {
    pub fn unchanged(indexes: &Arc<[u32]>) -> Self {
        Self { indexes: indexes.clone(), newcomers: Vec::new() }
    }
}

impl Accounts {
    pub fn empty(store: &Store) -> Self {
        let pages = (0..ACCOUNT_PAGES).map(|_| OnceLock::new()).collect();
        Self { pages, last_save: Arc::default(), store: store.clone() }
    }

    /// With the accounts that are pinned, if any.
    pub fn pinned(store: &Store) -> Result<Self> {
        let accounts = Self::empty(store);
        let pinned = pinned_account_pages(&store.state_dir.pins());
        accounts.add_pages(pinned.context("cannot read the subscribers' pinned counters")?);
        Ok(accounts)
    }

    pub fn account(&self, index: u32) -> &Account {
        let page = self.pages[(index / ACCOUNTS_PER_PAGE) as usize].get().expect("an account in use has a page");
        &page[(index % ACCOUNTS_PER_PAGE) as usize]
    }

    /// Also of those who have left the policy.
    fn open_accounts(&self) -> impl Iterator<Item = &Account> {
        let all = self.pages.iter().map_while(OnceLock::get).flat_map(|page| page.iter());
        all.take_while(|account| account.id[0].get() != 0)
    }

    /// Of every subscriber there has been, in the order of their ids.
    pub fn totals(&self) -> Result<Vec<AccountRecord>> {
        let mut entries = self.store.saved_accounts(None)?;
        entries.extend(self.open_accounts().map(record_of));
        Ok(totals(entries))
    }

    /// `index` is that of the subscriber's account, if it is known.
    pub fn total_of(&self, id: &str, index: Option<u32>) -> Result<Option<AccountRecord>> {
        let wanted = padded(id);
        let search = || self.open_accounts().find(|account| Some(stored_id(account)) == wanted);
        let mut entries = self.store.saved_accounts(Some(id))?;
        entries.extend(index.map(|index| self.account(index)).or_else(search).map(record_of));
        Ok(totals(entries).pop())
    }

    /// When all accounts are taken, newcomers get those of subscribers who left before this change.
    /// `in_use` are the accounts of the running policy.
    pub fn allocate(&self, subscribers: &Subscribers, in_use: &[u32]) -> Result<AccountAllocation> {
        const NONE: u32 = u32::MAX;
        let (mut accounts, mut is_vacated) = (vec![NONE; subscribers.list.len()], Vec::new());
        // Accounts were opened in the order of the ids, so the next one is usually the next subscriber's.
        let mut guess = 0;
        for (index, account) in (0..).zip(self.open_accounts()) {
            let id = stored_id(account);
            let is_guessed = subscribers.list.get(guess).is_some_and(|subscriber| *subscriber.id == *text_of(&id));
            let holder =
                if is_guessed { Some(guess) } else { subscribers.by_id(text_of(&id)).map(|number| number as usize) };
            if let Some(number) = holder {
                (accounts[number], guess) = (index, number + 1);
            }
            is_vacated.push(holder.is_none());
        }
        for &index in in_use {
            is_vacated.get_mut(index as usize).into_iter().for_each(|is_vacated| *is_vacated = false);
        }
        let newcomers: Vec<u32> =
            (0..).zip(&accounts).filter(|(_, index)| **index == NONE).map(|(number, _)| number).collect();
        let mut free = (is_vacated.len()..CAPACITY).chain((0..is_vacated.len()).filter(|&index| is_vacated[index]));
        for &number in &newcomers {
            let index =
                free.next().context("there is no room for so many new subscribers at once; apply them in two steps")?;
            accounts[number as usize] = index as u32;
        }
        Ok(AccountAllocation { indexes: accounts.into(), newcomers })
    }

    /// Touches no account of the running policy.
    pub fn open(&self, maps: &StateMaps, subscribers: &Subscribers, allocation: &AccountAllocation) -> Result<()> {
        let indexes = || allocation.newcomers.iter().map(|&number| allocation.indexes[number as usize]);
        let page_count = indexes().max().map_or(0, |last| last / ACCOUNTS_PER_PAGE + 1);
        let missing = self.pages.iter().map_while(OnceLock::get).count() as u32..page_count;
        if !missing.is_empty() {
            maps.add_account_pages(missing)?;
            self.add_pages(maps.account_pages()?);
        }
        // No save may meet an account that is half the former subscriber's.
        let mut last_save = indexes()
            .any(|index| self.account(index).id[0].get() != 0)
            .then(|| self.last_save.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some(last_save) = &mut last_save {
            self.save_changes(last_save)
                .context("new subscribers need the accounts of former ones, which are unsaved")?;
            last_save.digests.clear();
        }
        let now_unix_ns = SystemTime::UNIX_EPOCH.elapsed().map_or(1, |elapsed| elapsed.as_nanos() as u64);
        for (index, &number) in indexes().zip(&allocation.newcomers) {
            fill(self.account(index), &subscribers.list[number as usize].id, now_unix_ns);
        }
        Ok(())
    }

    /// Writes the accounts that have changed since the last save.
    pub fn save(&self) -> Result<()> {
        self.save_changes(&mut self.last_save.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Before the accounts go. It takes nothing on trust, since someone may have put an older database in place.
    pub fn save_all(&self) -> Result<()> {
        let _no_other_save = self.last_save.lock().unwrap_or_else(PoisonError::into_inner);
        self.save_changes(&mut LastSave::default())
    }

    fn save_changes(&self, last_save: &mut LastSave) -> Result<()> {
        let mut this_save = LastSave::default();
        let outcome = self.store.write_accounts(self.open_accounts().next().is_some(), |writer| {
            let is_same_database = !writer.is_new && last_save.database == Some(writer.identity);
            this_save = LastSave { database: Some(writer.identity), digests: Vec::new() };
            for (index, account) in self.open_accounts().enumerate() {
                // Taken first, so that whatever is counted meanwhile is saved next time at the latest.
                let digest =
                    Balance::from(account).counts().into_iter().fold(1, |digest, count| mix(digest ^ count)) | 1;
                match last_save.digests.get(index).filter(|_| is_same_database).copied().unwrap_or(UNSAVED) {
                    UNSAVED => writer.open(&record_of(account))?,
                    saved if saved != digest => writer.update(&record_of(account))?,
                    _ => {}
                }
                this_save.digests.push(digest);
            }
            Ok(())
        });
        self.store.faults.note(FaultKind::Storage, "counters", &outcome);
        outcome.map(|()| *last_save = this_save)
    }

    fn add_pages(&self, pages: Vec<Mapped<Account>>) {
        self.pages.iter().zip(pages).for_each(|(place, page)| drop(place.set(page)));
    }
}

fn record_of(account: &Account) -> AccountRecord {
    let id = text_of(&stored_id(account)).to_owned();
    AccountRecord { id, opened_unix_ns: account.opened_unix_ns().get(), balance: Balance::from(account) }
}

fn stored_id(account: &Account) -> PaddedId {
    bytemuck::cast(account.id.each_ref().map(Word::get))
}

fn text_of(id: &PaddedId) -> &str {
    str::from_utf8(&id[..id.iter().position(|&byte| byte == 0).unwrap_or(id.len())]).unwrap_or_default()
}

fn padded(id: &str) -> Option<PaddedId> {
    let mut bytes = [0; MAX_ID_BYTES];
    bytes.get_mut(..id.len())?.copy_from_slice(id.as_bytes());
    Some(bytes)
}

/// The id's first word goes last: it marks the account as open.
fn fill(account: &Account, id: &str, opened_unix_ns: u64) {
    let set = |word: &Word, value| (word.get() != value).then(|| word.set(value));
    for DirectionState { passed, dropped, clock_epoch, .. } in &account.directions {
        for word in [&passed.packets, &passed.bytes, &dropped.packets, &dropped.bytes, clock_epoch] {
            set(word, 0);
        }
    }
    set(account.opened_unix_ns(), opened_unix_ns);
    let words: [u64; MAX_ID_BYTES / 8] = bytemuck::cast(padded(id).unwrap_or([b'?'; MAX_ID_BYTES]));
    account.id.iter().zip(words).rev().for_each(|(word, value)| _ = set(word, value));
}
