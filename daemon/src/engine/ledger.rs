//! Which account belongs to which subscriber, and their counters from one run to the next.
//!
//! An account holds its subscriber's id, so the pinned pages are their own record. It stays when
//! its subscriber leaves the policy, so that the last bill can still be read.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use sluis_core::{
    counters::Tally,
    subscriber::{ACCOUNT_PAGES, ACCOUNTS_PER_PAGE, Account, MAX_ID_BYTES, SharedTally, Side},
    word::Word,
};

use crate::{
    kernel::{datapath::DataPath, mapped::Mapped},
    policy::subscribers::Subscribers,
    state_dir::{Saved, StateDir},
};

const CAPACITY: usize = (ACCOUNT_PAGES * ACCOUNTS_PER_PAGE) as usize;

type PaddedId = [u8; MAX_ID_BYTES];

/// The accounts in use come first.
#[derive(Clone, Default)]
pub struct Ledger(Arc<Vec<Mapped<Account>>>);

/// The counters of a daemon that has stopped, by id.
#[derive(Default, Serialize, Deserialize)]
pub struct Balances {
    pub subscribers: BTreeMap<String, Balance>,
}

impl Saved for Balances {
    const FILE_NAME: &str = "subscribers.json";
    const FORMAT: u32 = 1;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Balance {
    pub down: Usage,
    pub up: Usage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub passed: Tally,
    pub dropped: Tally,
}

/// Where the subscribers of a new policy go.
pub struct Allotment {
    /// For each subscriber, the index of its account.
    pub accounts: Vec<u32>,
    /// The subscribers whose account has yet to be opened, in the order of their accounts.
    newcomers: Vec<u32>,
}

impl Ledger {
    pub fn new(pages: Vec<Mapped<Account>>) -> Self {
        Self(Arc::new(pages))
    }

    pub fn account(&self, index: u32) -> &Account {
        &self.0[(index / ACCOUNTS_PER_PAGE) as usize][(index % ACCOUNTS_PER_PAGE) as usize]
    }

    /// Also of those who have left the policy.
    pub fn open_accounts(&self) -> impl Iterator<Item = &Account> {
        self.0.iter().flat_map(|page| page.iter()).take_while(|account| account.id[0].get() != 0)
    }

    pub fn find(&self, id: &str) -> Option<&Account> {
        let wanted = padded(id)?;
        self.open_accounts().find(|account| stored_id(account) == wanted)
    }

    /// When all accounts are taken, newcomers get those of subscribers who left before this change.
    /// `in_use` are the accounts of the running policy.
    pub fn allot(&self, subscribers: &Subscribers, in_use: &[u32]) -> Result<Allotment> {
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
        Ok(Allotment { accounts, newcomers })
    }

    /// Touches no account of the running policy.
    pub fn open(&mut self, datapath: &DataPath, subscribers: &Subscribers, allotment: &Allotment) -> Result<()> {
        self.reach(datapath, allotment.accounts.iter().max().map_or(0, |last| last + 1))?;
        for &number in &allotment.newcomers {
            let (account, id) =
                (self.account(allotment.accounts[number as usize]), &subscribers.list[number as usize].id);
            if account.id[0].get() != 0 {
                let balance = serde_json::to_string(&Balance::of(account))?;
                log::info!("closing the account of former subscriber {:?}: {balance}", id_of(account));
            }
            fill(account, id, Balance::default());
        }
        Ok(())
    }

    /// Into a ledger that is still empty.
    pub fn restore(&mut self, datapath: &DataPath, balances: &Balances) -> Result<()> {
        self.reach(datapath, balances.subscribers.len() as u32)?;
        (0..).zip(&balances.subscribers).for_each(|(index, (id, balance))| fill(self.account(index), id, *balance));
        Ok(())
    }

    /// Without accounts it leaves the file alone, which may then hold the counters of an earlier run.
    pub fn save(&self, state_dir: &StateDir) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let all = self.open_accounts().map(|account| (account, Balance::of(account)));
        let used = all.filter(|(_, balance)| *balance != Balance::default());
        state_dir.save(&Balances { subscribers: used.map(|(account, balance)| (id_of(account), balance)).collect() })
    }

    fn reach(&mut self, datapath: &DataPath, account_count: u32) -> Result<()> {
        let missing = self.0.len() as u32..account_count.div_ceil(ACCOUNTS_PER_PAGE);
        if !missing.is_empty() {
            datapath.add_account_pages(missing)?;
            *self = Self::new(datapath.account_pages()?);
        }
        Ok(())
    }
}

impl Balance {
    pub fn of(account: &Account) -> Self {
        let [up, down] = account.sides.each_ref().map(Usage::of);
        Self { down, up }
    }
}

impl Usage {
    pub fn of(side: &Side) -> Self {
        let read = |tally: &SharedTally| Tally { packets: tally.packets.get(), bytes: tally.bytes.get() };
        Self { passed: read(&side.passed), dropped: read(&side.dropped) }
    }
}

pub fn id_of(account: &Account) -> String {
    text_of(&stored_id(account)).to_owned()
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
fn fill(account: &Account, id: &str, balance: Balance) {
    let set = |word: &Word, value| (word.get() != value).then(|| word.set(value));
    for (side, usage) in account.sides.iter().zip([balance.up, balance.down]) {
        for (stored, tally) in [(&side.passed, usage.passed), (&side.dropped, usage.dropped)] {
            set(&stored.packets, tally.packets);
            set(&stored.bytes, tally.bytes);
        }
        set(&side.lineage, 0);
    }
    let words: [u64; MAX_ID_BYTES / 8] = bytemuck::cast(padded(id).unwrap_or([b'?'; MAX_ID_BYTES]));
    account.id.iter().zip(words).rev().for_each(|(word, value)| _ = set(word, value));
}
