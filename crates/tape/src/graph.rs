//! The record of which call made which value.

use slotmap::{SecondaryMap, SlotMap, new_key_type};

use crate::sweep::{Link, Sweep};

new_key_type! {
    /// A tracked value.
    pub struct ValueId;
    struct NodeId;
}

struct Value {
    producer: Option<NodeId>,
    /// The recorder's own hold, plus one for each node that takes the value.
    holds: usize,
}

struct Node<P> {
    payload: P,
    inputs: Vec<Option<ValueId>>,
    outputs: Vec<ValueId>,
    live_outputs: usize,
    /// Slots are reused, so this gives the order of recording.
    serial: u64,
}

/// A graph of whole calls. `P` is what a call leaves behind for its derivatives.
pub struct Tape<P> {
    values: SlotMap<ValueId, Value>,
    nodes: SlotMap<NodeId, Node<P>>,
    recorded: u64,
}

impl<P> Default for Tape<P> {
    fn default() -> Self {
        Self { values: SlotMap::with_key(), nodes: SlotMap::with_key(), recorded: 0 }
    }
}

impl<P> Tape<P> {
    /// A value that no call made.
    pub fn variable(&mut self) -> ValueId {
        self.values.insert(Value { producer: None, holds: 1 })
    }

    /// Records a call with at least one output. An input is `None` where it is not tracked.
    pub fn record(
        &mut self,
        payload: P,
        inputs: Vec<Option<ValueId>>,
        outputs: usize,
    ) -> Vec<ValueId> {
        for &input in inputs.iter().flatten() {
            self.values[input].holds += 1;
        }
        self.recorded += 1;
        let node = self.nodes.insert_with_key(|node| {
            let producer = Some(node);
            let output = |_| self.values.insert(Value { producer, holds: 1 });
            Node {
                payload,
                inputs,
                outputs: (0..outputs).map(output).collect(),
                live_outputs: outputs,
                serial: self.recorded,
            }
        });
        self.nodes[node].outputs.clone()
    }

    /// Gives up the recorder's hold on `value`. Returns the payloads of the calls that no sweep
    /// can reach any more, for the caller to drop once it holds no lock.
    #[must_use]
    pub fn release(&mut self, value: ValueId) -> Vec<P> {
        let mut freed = Vec::new();
        let mut pending = vec![value];
        while let Some(id) = pending.pop() {
            let Some(value) = self.values.get_mut(id) else {
                continue;
            };
            value.holds -= 1;
            if value.holds > 0 {
                continue;
            }
            let Some(producer) = self.values.remove(id).and_then(|value| value.producer) else {
                continue;
            };
            self.nodes[producer].live_outputs -= 1;
            if self.nodes[producer].live_outputs == 0
                && let Some(node) = self.nodes.remove(producer)
            {
                pending.extend(node.inputs.into_iter().flatten());
                freed.push(node.payload);
            }
        }
        freed
    }

    pub fn payloads(&self) -> impl Iterator<Item = &P> {
        self.nodes.values().map(|node| &node.payload)
    }

    /// The calls on some path from `inputs` to `outputs`, ready to be swept either way.
    pub fn between(&self, inputs: &[ValueId], outputs: &[ValueId]) -> Sweep<&P> {
        let mut slots = SecondaryMap::with_capacity(self.values.capacity());
        let mut slot_count = 0;
        let mut slot_for = |slots: &mut SecondaryMap<ValueId, usize>, value| {
            let slot = slots.get(value).copied().unwrap_or(slot_count);
            slot_count = slot_count.max(slot + 1);
            slots.insert(value, slot);
            slot
        };
        let inputs = inputs.iter().map(|&id| slot_for(&mut slots, id)).collect();
        let mut links = Vec::new();
        for node in self.ancestors(outputs) {
            let active = |input: &Option<ValueId>| slots.get((*input)?).copied();
            let inputs: Vec<_> = node.inputs.iter().map(active).collect();
            if inputs.iter().any(Option::is_some) {
                let live = |&id| self.values.contains_key(id).then(|| slot_for(&mut slots, id));
                links.push(Link {
                    payload: &node.payload,
                    inputs,
                    outputs: node.outputs.iter().map(live).collect(),
                });
            }
        }
        let outputs = outputs.iter().map(|&id| slots.get(id).copied()).collect();
        Sweep { links, inputs, outputs, slot_count }
    }

    /// The calls that `values` depend on, oldest first.
    fn ancestors(&self, values: &[ValueId]) -> Vec<&Node<P>> {
        let mut seen = SecondaryMap::with_capacity(self.nodes.capacity());
        let mut found = Vec::new();
        let mut pending = values.to_vec();
        while let Some(value) = pending.pop() {
            if let Some(id) = self.values.get(value).and_then(|value| value.producer)
                && seen.insert(id, ()).is_none()
            {
                found.push(&self.nodes[id]);
                pending.extend(self.nodes[id].inputs.iter().flatten());
            }
        }
        found.sort_unstable_by_key(|node| node.serial);
        found
    }
}
