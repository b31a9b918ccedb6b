//! One watch of all changes to a kind, which keeps any number of selections current.
//!
//! A watch takes a connection, and a drain can need a thousand selections. A copy of the whole kind would serve them
//! too, but may not fit in memory. So this watch starts at the present and stores nothing. Each selection is listed
//! once, and then hears the changes of its *part* of the kind, such as a namespace or the pods of one Node.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::{Api, Client, ResourceExt};
use offramp::Failure;
use offramp_kinds::Decoded;
use offramp_kinds::api::{Readable, WATCH_SECONDS};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_util::task::AbortOnDropHandle;

use crate::mirror::{Grouping, unless_expired, watching};
use crate::request;

#[derive(Clone)]
pub(crate) enum Change<K> {
    /// Every change from now on will be heard, so a list that starts now leaves no gap.
    Listening,
    Put(Arc<K>),
    Gone(Arc<K>),
    Failed(Failure),
}

/// A part, and where its changes go.
type Listener<K> = (String, UnboundedSender<Change<K>>);

/// The watch is open only while somebody listens.
pub(crate) struct Changes<K> {
    joins: UnboundedSender<Listener<K>>,
    _task: AbortOnDropHandle<()>,
}

struct Relay<K> {
    api: Api<Decoded<K>>,
    trim: fn(&mut K),
    part_of: Grouping<K>,
    joins: UnboundedReceiver<Listener<K>>,
    listeners: Vec<Listener<K>>,
}

impl<K: Readable + Default> Changes<K> {
    pub(crate) fn new(client: Client, trim: fn(&mut K), part_of: Grouping<K>) -> Self {
        let (joins, joining) = unbounded_channel();
        let relay = Relay {
            api: Api::all(client),
            trim,
            part_of,
            joins: joining,
            listeners: Vec::new(),
        };
        Self {
            joins,
            _task: AbortOnDropHandle::new(tokio::spawn(relay.run())),
        }
    }

    /// The first message is `Listening` or `Failed`. The channel closes if a change may have been missed.
    pub(crate) fn listen(&self, part: &str) -> UnboundedReceiver<Change<K>> {
        let (sender, receiver) = unbounded_channel();
        let _ = self.joins.send((part.to_owned(), sender));
        receiver
    }
}

impl<K: Readable + Default> Relay<K> {
    async fn run(mut self) {
        while let Some(first) = self.joins.recv().await {
            self.listeners.push(first);
            if let Err(failure) = self.relay().await {
                self.tell(None, &Change::Failed(failure));
            }
            self.listeners.clear();
        }
    }

    /// Ends when nobody listens any more, or the watch has expired.
    async fn relay(&mut self) -> Result<(), Failure> {
        let one = ListParams::default().limit(1);
        let present = request(&watching::<K>(), self.api.list(&one)).await?;
        let mut version = present.metadata.resource_version.unwrap_or_default();
        self.tell(None, &Change::Listening);
        let api = self.api.clone();
        let params = WatchParams::default().timeout(WATCH_SECONDS);
        while self.listeners.iter().any(|(_, to)| !to.is_closed()) {
            let since = version.clone();
            let mut events = stream::once(api.watch(&params, &since))
                .try_flatten()
                .boxed();
            loop {
                let event = tokio::select! {
                    Some(listener) = self.joins.recv() => {
                        let _ = listener.1.send(Change::Listening);
                        self.listeners.push(listener);
                        continue;
                    }
                    event = events.next() => event,
                };
                version = match event {
                    Some(Ok(WatchEvent::Added(it) | WatchEvent::Modified(it))) => {
                        self.pass_on(it, Change::Put)
                    }
                    Some(Ok(WatchEvent::Deleted(it))) => self.pass_on(it, Change::Gone),
                    Some(Ok(WatchEvent::Bookmark(bookmark))) => bookmark.metadata.resource_version,
                    Some(Ok(WatchEvent::Error(status))) => {
                        return unless_expired::<K>(&kube::Error::Api(status));
                    }
                    Some(Err(error)) => return unless_expired::<K>(&error),
                    None => break,
                };
            }
        }
        Ok(())
    }

    /// Returns the object's version.
    fn pass_on(&mut self, decoded: Decoded<K>, change: fn(Arc<K>) -> Change<K>) -> String {
        let Decoded { mut object, error } = decoded;
        let part = (self.part_of)(&object);
        let version = object.resource_version().unwrap_or_default();
        // An object that cannot be decoded must fail only the selections that have it, so its part lists again.
        // If even its part is unknown, all do.
        if error.is_some() {
            self.listeners
                .retain(|(wanted, _)| *wanted != part && !part.is_empty());
        }
        (self.trim)(&mut object);
        self.tell(Some(&part), &change(Arc::new(object)));
        version
    }

    fn tell(&mut self, part: Option<&str>, change: &Change<K>) {
        self.listeners.retain(|(wanted, to)| match part {
            Some(part) if part != wanted => !to.is_closed(),
            _ => to.send(change.clone()).is_ok(),
        });
    }
}
