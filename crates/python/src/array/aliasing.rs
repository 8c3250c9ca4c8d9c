//! Finds results that share memory with other arrays, which a write to them would corrupt.

use std::ops::Range;

use crossgrad_adapter::CopyReason;

use crate::array::outbound::Outbound;

pub fn overlap(left: &Range<usize>, right: &Range<usize>) -> bool {
    left.start.max(right.start) < left.end.min(right.end)
}

/// Tells of many addresses whether one of many spans holds them.
pub struct Spans(Vec<Range<usize>>);

impl Spans {
    pub fn of(spans: impl Iterator<Item = Range<usize>>) -> Self {
        let mut spans: Vec<_> = spans.collect();
        spans.sort_unstable_by_key(|span| span.start);
        // Each then reaches as far as any before it.
        for i in 1..spans.len() {
            spans[i].end = spans[i].end.max(spans[i - 1].end);
        }
        Self(spans)
    }

    pub fn hold(&self, address: usize) -> bool {
        let earlier = &self.0[..self.0.partition_point(|span| span.start <= address)];
        earlier.last().is_some_and(|span| address < span.end)
    }
}

/// Marks each result that overlaps one of `others`, or a result that stays unmarked.
pub fn mark_overlaps<'a>(
    results: impl Iterator<Item = &'a mut Outbound>,
    others: impl Iterator<Item = Range<usize>>,
) {
    let results = results.map(|result| (result.tensor.span(), Some(result)));
    let mut spans: Vec<_> = others.map(|span| (span, None)).chain(results).collect();
    spans.retain(|(span, _)| !span.is_empty());
    spans.sort_by_key(|(span, _)| span.start);
    let mut rest = &mut spans[..];
    while let Some((first, _)) = rest.first() {
        let mut end = first.end;
        let overlapping = rest.iter().take_while(|(span, _)| {
            let overlaps = span.start < end;
            end = if overlaps { end.max(span.end) } else { end };
            overlaps
        });
        let length = overlapping.count();
        let (cluster, later) = rest.split_at_mut(length);
        let spared = usize::from(cluster.iter().all(|(_, result)| result.is_some()));
        for result in cluster.iter_mut().filter_map(|(_, result)| result.as_mut()).skip(spared) {
            result.fragile.get_or_insert(CopyReason::Aliased);
        }
        rest = later;
    }
}

#[cfg(test)]
mod tests {
    use crossgrad_adapter::{Device, Dtype, Layout, Spec, Tensor};

    use super::*;

    /// Which results are marked, where each is a range of one buffer.
    fn marks(results: &[Range<usize>], others: &[Range<usize>]) -> Vec<bool> {
        let memory = std::sync::Arc::new([0u8; 64]);
        let start = memory.as_ptr() as usize;
        let view = |range: &Range<usize>| {
            let spec = Spec::new(&[range.len() as i64], Dtype::U8).unwrap();
            let layout = Layout::new(spec, None, start + range.start, Device::Host).unwrap();
            // SAFETY: the range lies in the buffer, which the tensor keeps alive.
            Outbound::ready_on(unsafe { Tensor::new(layout, true, memory.clone()) }, None)
        };
        let mut results: Vec<_> = results.iter().map(view).collect();
        mark_overlaps(results.iter_mut(), others.iter().map(|x| start + x.start..start + x.end));
        results.iter().map(|result| result.fragile.is_some()).collect()
    }

    #[test]
    fn one_of_several_overlapping_results_may_be_shared() {
        assert_eq!(marks(&[0..8, 4..12, 10..14, 14..20], &[]), [false, true, true, false]);
    }

    #[test]
    fn spans_hold_what_any_one_of_them_does() {
        let spans = [20..24, 6..8, 4..16, 10..10, 30..30];
        let sorted = Spans::of(spans.iter().cloned());
        assert!((0..40).all(|at| sorted.hold(at) == spans.iter().any(|span| span.contains(&at))));
    }

    #[test]
    fn neighbours_and_empty_spans_overlap_nothing() {
        let found = [0..9, 9..10, 15..20, 0..8, 16..20, 12..12].map(|x| overlap(&(8..16), &x));
        assert_eq!(found, [true, true, true, false, false, false]);
    }

    #[test]
    fn none_that_overlaps_another_array_may_be() {
        assert_eq!(marks(&[0..8, 8..16, 30..30], &[7..8, 24..40]), [true, false, false]);
    }
}
