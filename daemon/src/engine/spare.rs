//! A second copy of the running programs, on no hook and ready for the next policy.

use anyhow::Result;

use super::Engine;
use crate::{
    compile::Compiled,
    kernel::datapath::{DataPath, Form},
};

pub struct Spare {
    pub datapath: DataPath,
    /// It has been on a hook, and a packet may still be in it.
    pub is_in_use: bool,
}

impl Engine {
    /// For when there is nothing else to do.
    pub fn ready_spare(&mut self) -> Result<()> {
        let Some(running) = &self.running else { return Ok(()) };
        let mut datapath = match self.spare.take().filter(|spare| spare.datapath.form == running.datapath.form) {
            Some(spare) => spare.into_idle()?,
            None => DataPath::blank(running.datapath.form, Some(&self.pins))?,
        };
        running.hooks.values().try_for_each(|duty| datapath.load(duty.program))?;
        self.spare = Some(Spare { datapath, is_in_use: false });
        Ok(())
    }

    pub(super) fn datapath_for(&mut self, compiled: &Compiled) -> Result<DataPath> {
        let Some(spare) = self.spare.take().filter(|spare| spare.datapath.form == Form::of(compiled)) else {
            return DataPath::new(compiled, Some(&self.pins));
        };
        let mut datapath = spare.into_idle()?;
        datapath.fill(compiled).map(|()| datapath)
    }
}

impl Spare {
    fn into_idle(self) -> Result<DataPath> {
        if self.is_in_use {
            self.datapath.wait_for_packets_in_flight()?;
        }
        Ok(self.datapath)
    }
}
