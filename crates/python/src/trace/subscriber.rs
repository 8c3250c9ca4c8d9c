//! Turns spans and events into records, on any thread and with no need of Python.

use std::cell::RefCell;
use std::fmt::Debug;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tracing::field::Visit;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id};
use tracing::{Event, Metadata, Subscriber, field, span};

use crate::trace::listeners::{is_heard, publish};
use crate::trace::record::{Field, Record};

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
static THREADS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static THREAD: u64 = THREADS.fetch_add(1, Relaxed);
    /// Every span is entered at once and ends on its own thread, so the open ones form a stack.
    static OPEN: RefCell<Vec<Record>> = RefCell::default();
}

pub fn is_outermost() -> bool {
    OPEN.with_borrow(Vec::is_empty)
}

/// Corrects fields of the thread's innermost span.
pub fn amend<const N: usize>(fields: [(&'static str, &str); N]) {
    OPEN.with_borrow_mut(|open| {
        if let Some(span) = open.last_mut() {
            span.fields.retain(|(name, _)| fields.iter().all(|(amended, _)| amended != name));
            span.fields.extend(fields.map(|(name, text)| (name, Field::Text(text.into()))));
        }
    });
}

impl Record {
    fn begin(metadata: &Metadata<'_>) -> Self {
        let inherited = OPEN.with_borrow(|open| open.last().map(|span| span.fields.clone()));
        Self {
            kind: metadata.name().into(),
            start: EPOCH.elapsed(),
            length: Duration::ZERO,
            thread: THREAD.with(|&thread| thread),
            fields: inherited.unwrap_or_default(),
        }
    }

    fn set(&mut self, field: &field::Field, value: Field) {
        self.fields.retain(|(name, _)| *name != field.name());
        self.fields.push((field.name(), value));
    }
}

impl Visit for Record {
    fn record_debug(&mut self, field: &field::Field, value: &dyn Debug) {
        match field.name() {
            "message" => self.kind = format!("{value:?}"),
            _ => self.record_str(field, &format!("{value:?}")),
        }
    }

    fn record_str(&mut self, field: &field::Field, value: &str) {
        self.set(field, Field::Text(value.into()));
    }

    fn record_i64(&mut self, field: &field::Field, value: i64) {
        self.set(field, Field::Number(value));
    }

    fn record_u64(&mut self, field: &field::Field, value: u64) {
        self.record_i64(field, value.cast_signed());
    }

    fn record_bool(&mut self, field: &field::Field, value: bool) {
        self.set(field, Field::Flag(value));
    }
}

pub fn install() {
    // This library has a `tracing` of its own, so the default is free unless it is loaded twice.
    let _ = tracing::subscriber::set_global_default(Collector);
}

struct Collector;

impl Subscriber for Collector {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        is_heard()
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(if is_heard() { LevelFilter::DEBUG } else { LevelFilter::OFF })
    }

    fn new_span(&self, attributes: &Attributes<'_>) -> Id {
        let mut record = Record::begin(attributes.metadata());
        attributes.record(&mut record);
        OPEN.with_borrow_mut(|open| {
            open.push(record);
            Id::from_u64(open.len() as u64)
        })
    }

    fn event(&self, event: &Event<'_>) {
        let mut record = Record::begin(event.metadata());
        event.record(&mut record);
        publish(record);
    }

    fn try_close(&self, _: Id) -> bool {
        if let Some(mut record) = OPEN.with_borrow_mut(Vec::pop) {
            record.length = EPOCH.elapsed() - record.start;
            publish(record);
        }
        true
    }

    fn record(&self, _: &Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
