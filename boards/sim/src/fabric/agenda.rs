//! What a fabric has to do next. Idle nodes and cables appear nowhere here, so they cost nothing.

use std::collections::BTreeSet;
use std::time::Duration;

/// A set of small numbers, which remembers nothing of their order.
#[derive(Default)]
pub(super) struct Marks {
    listed: Vec<usize>,
    is_listed: Vec<bool>,
}

impl Marks {
    pub(super) fn insert(&mut self, index: usize) {
        if self.is_listed.len() <= index {
            self.is_listed.resize(index + 1, false);
        }
        if !std::mem::replace(&mut self.is_listed[index], true) {
            self.listed.push(index);
        }
    }

    pub(super) fn pop(&mut self) -> Option<usize> {
        self.listed
            .pop()
            .inspect(|&index| self.is_listed[index] = false)
    }

    /// Makes [`Self::pop`] give the numbers in rising order.
    pub(super) fn sort(&mut self) {
        self.listed.sort_unstable_by(|a, b| b.cmp(a));
    }
}

/// At most one deadline for each of a list of things.
#[derive(Default)]
pub(crate) struct Deadlines<T = Duration> {
    by_time: BTreeSet<(T, usize)>,
    by_index: Vec<Option<T>>,
}

impl<T: Copy + Ord> Deadlines<T> {
    pub(crate) fn set(&mut self, index: usize, deadline: Option<T>) {
        if self.by_index.len() <= index {
            self.by_index.resize(index + 1, None);
        }
        let old = std::mem::replace(&mut self.by_index[index], deadline);
        if old != deadline {
            if let Some(old) = old {
                self.by_time.remove(&(old, index));
            }
            self.by_time.extend(deadline.map(|new| (new, index)));
        }
    }

    pub(crate) fn first(&self) -> Option<T> {
        self.by_time.first().map(|(deadline, _)| *deadline)
    }

    /// Takes one whose deadline has come.
    pub(crate) fn take_due(&mut self, now: T) -> Option<usize> {
        self.first().filter(|&deadline| deadline <= now)?;
        let (_, index) = self.by_time.pop_first()?;
        self.by_index[index] = None;
        Some(index)
    }
}

#[derive(Default)]
pub(super) struct Agenda {
    /// Of each cable, its next arrival.
    pub(super) arrivals: Deadlines,
    /// Of each node, but for those that are `unsettled`.
    pub(super) deadlines: Deadlines,
    /// Nodes that get a turn in the next step, due or not.
    pub(super) touched: Marks,
    /// Nodes whose deadline or signal may have changed.
    pub(super) unsettled: Marks,
    /// Nodes that something other than their host has happened to.
    pub(super) stirred: Marks,
}

impl Agenda {
    pub(super) fn touch(&mut self, node: usize) {
        self.touched.insert(node);
        self.unsettled.insert(node);
    }
}
