//! Carries derivatives through a pruned graph, forward or in reverse.

/// The arithmetic of a sweep. `None` is a zero derivative.
pub trait Rules<P> {
    type Value: Clone;
    type Error;

    /// One gradient per input, from one cotangent per output. Only `wanted` ones are read.
    fn vjp(
        &mut self,
        payload: &P,
        cotangents: Vec<Option<Self::Value>>,
        wanted: &[bool],
    ) -> Swept<Self, P>;

    /// One tangent per output, from one tangent per input.
    fn jvp(&mut self, payload: &P, tangents: Vec<Option<Self::Value>>) -> Swept<Self, P>;

    fn add(&mut self, left: Self::Value, right: Self::Value) -> Result<Self::Value, Self::Error>;
}

type Swept<R, P> = Result<Vec<Option<<R as Rules<P>>::Value>>, <R as Rules<P>>::Error>;

pub(crate) struct Link<P> {
    pub payload: P,
    pub inputs: Vec<Option<usize>>,
    pub outputs: Vec<Option<usize>>,
}

/// Calls in order, with a numbered slot for each value between them. A sweep drops each payload
/// and each derivative as soon as it is done with it.
pub struct Sweep<P> {
    pub(crate) links: Vec<Link<P>>,
    pub(crate) inputs: Vec<usize>,
    pub(crate) outputs: Vec<Option<usize>>,
    pub(crate) slot_count: usize,
}

impl<P> Sweep<P> {
    /// Replaces the payloads, so that a sweep can own them and run with the tape unlocked.
    pub fn map<Q>(self, mut convert: impl FnMut(P) -> Q) -> Sweep<Q> {
        let links = self.links.into_iter().map(|link| Link {
            payload: convert(link.payload),
            inputs: link.inputs,
            outputs: link.outputs,
        });
        Sweep {
            links: links.collect(),
            inputs: self.inputs,
            outputs: self.outputs,
            slot_count: self.slot_count,
        }
    }

    /// The inputs' gradients, from the outputs' cotangents.
    pub fn reverse<R: Rules<P>>(self, rules: &mut R, seeds: Vec<Option<R::Value>>) -> Swept<R, P> {
        let mut slots = Slots::new(self.slot_count);
        slots.expect_reads(self.inputs.iter());
        slots.expect_reads(self.links.iter().flat_map(|link| link.outputs.iter().flatten()));
        slots.add(rules, &self.outputs, seeds)?;
        for link in self.links.into_iter().rev() {
            let cotangents = slots.read(&link.outputs);
            if cotangents.iter().any(Option::is_some) {
                let wanted: Vec<_> = link.inputs.iter().map(Option::is_some).collect();
                let gradients = rules.vjp(&link.payload, cotangents, &wanted)?;
                slots.add(rules, &link.inputs, gradients)?;
            }
        }
        Ok(slots.read(&self.inputs.into_iter().map(Some).collect::<Vec<_>>()))
    }

    /// The outputs' tangents, from the inputs' tangents.
    pub fn forward<R: Rules<P>>(self, rules: &mut R, seeds: Vec<Option<R::Value>>) -> Swept<R, P> {
        let mut slots = Slots::new(self.slot_count);
        slots.expect_reads(self.outputs.iter().flatten());
        slots.expect_reads(self.links.iter().flat_map(|link| link.inputs.iter().flatten()));
        slots.add(rules, &self.inputs.into_iter().map(Some).collect::<Vec<_>>(), seeds)?;
        for link in self.links {
            let tangents = slots.read(&link.inputs);
            if tangents.iter().any(Option::is_some) {
                let tangents = rules.jvp(&link.payload, tangents)?;
                slots.add(rules, &link.outputs, tangents)?;
            }
        }
        Ok(slots.read(&self.outputs))
    }
}

/// Each slot's derivative so far, and how many reads of it are still to come.
struct Slots<V>(Vec<(Option<V>, usize)>);

impl<V: Clone> Slots<V> {
    fn new(count: usize) -> Self {
        Self(vec![(None, 0); count])
    }

    fn expect_reads<'a>(&mut self, slots: impl Iterator<Item = &'a usize>) {
        slots.for_each(|&slot| self.0[slot].1 += 1);
    }

    fn read(&mut self, slots: &[Option<usize>]) -> Vec<Option<V>> {
        let read = |slot: &Option<usize>| {
            let (value, reads) = &mut self.0[(*slot)?];
            *reads -= 1;
            if *reads == 0 { value.take() } else { value.clone() }
        };
        slots.iter().map(read).collect()
    }

    fn add<P, R: Rules<P, Value = V>>(
        &mut self,
        rules: &mut R,
        slots: &[Option<usize>],
        terms: Vec<Option<V>>,
    ) -> Result<(), R::Error> {
        for (&slot, term) in slots.iter().zip(terms) {
            if let (Some(slot), Some(term)) = (slot, term)
                && let (total, 1..) = &mut self.0[slot]
            {
                *total = Some(match total.take() {
                    Some(earlier) => rules.add(earlier, term)?,
                    None => term,
                });
            }
        }
        Ok(())
    }
}
