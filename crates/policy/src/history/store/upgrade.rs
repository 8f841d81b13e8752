//! Brings a history of an earlier format to the present one, in one transaction.

use std::collections::BTreeSet;

use redb::{Database, ReadableTable, TableDefinition};

use super::{
    COVERAGE, Coverage, EVENTS, Failure, OPEN, PROGRESS, Progress, Reading, initialise, write_note,
};
use crate::event;

/// The events of format 1, by the end of an event's window and its number.
const EVENTS_1: TableDefinition<(i64, u64), &[u8]> = TableDefinition::new("events");
/// The clauses of format 1: by a clause's key, the number of its first event.
const CLAUSES_1: TableDefinition<&str, u64> = TableDefinition::new("clauses");

pub fn from_version_1(database: &Database) -> Result<(), Failure> {
    let transaction = database.begin_write()?;
    initialise(&transaction)?;
    let mut progress = Progress::default();
    let mut latest = None;
    let mut clauses = BTreeSet::new();
    {
        let mut events = transaction.open_table(EVENTS)?;
        for row in transaction.open_table(EVENTS_1)?.iter()? {
            let (key, text) = row?;
            let (_, number) = key.value();
            let event = event::decode(text.value())?;
            progress.append(&mut events, number, &event)?;
            progress.next = progress.next.max(number + 1);
            latest = latest.max(Some(event.timestamp()));
        }
        if let Some((slot, _)) = transaction.open_table(OPEN)?.last()? {
            progress.next = progress.next.max(slot.value() + 1);
        }
        for row in transaction.open_table(CLAUSES_1)?.iter()? {
            clauses.insert(row?.0.value().to_owned());
        }
    }
    progress.clock = latest.map(|time| Reading { time, wall: time, ..Reading::default() });
    write_note(&transaction, PROGRESS, &progress)?;
    write_note(&transaction, COVERAGE, &Coverage::of_clauses(clauses))?;
    transaction.delete_table(EVENTS_1)?;
    transaction.delete_table(CLAUSES_1)?;
    Ok(transaction.commit()?)
}
