//! Moves the arrays of a tree, with no derivatives.

use crossgrad_adapter::Device;
use crossgrad_adapter::cuda::{Moment, Owner};
use pyo3::prelude::*;

use crate::array::outbound::{Outbound, join};
use crate::framework::crossing::{Delivery, copy_policy, export};
use crate::framework::handle::Framework;
use crate::framework::kinds::framework_of;
use crate::framework::streams;
use crate::framework::streams::{Lane, Reader};
use crate::py::errors::Label;
use crate::py::gate;
use crate::py::objects::Object;
use crate::trace::spans::span;
use crate::tree::flatten::Take;
use crate::tree::structure::Tree;

pub fn convert<'py>(
    value: &Object<'py>,
    target: &Framework,
    copy: Option<bool>,
    stream: Option<Object<'py>>,
) -> PyResult<Object<'py>> {
    let py = value.py();
    gate::drain(py);
    let _span = span(py, "convert", "", &target.name, "call");
    let (tree, arrays) = Tree::of(value, Take::Memory, "convert", "tree")?;
    let delivery = Delivery::to(target).under(copy_policy(copy));
    stream.as_ref().map(streams::handle_of).transpose()?;
    let convert = |(i, array): (usize, Object<'py>)| {
        let label = || format!("convert: {}", tree.path(py, "tree", i));
        let stays =
            copy != Some(true) && framework_of(&array)?.is_some_and(|own| own.get().is(target));
        if stays && stream.is_none() {
            return Ok(array);
        }
        let mut data = export(&array, Reader::Framework(target), &label)?;
        // Unlike an argument, it need not have been used on the current stream at all.
        if let Owner::Likely(_) = data.owner {
            data.owner = Owner::Unknown;
        }
        let Some(stream) = &stream else {
            return data.deliver(py, delivery, &label);
        };
        let (data, _kept) = by_way_of(stream, data, &label)?;
        if stays {
            return Ok(array);
        }
        let (data, _kept) = by_way_of(stream, data.fit(py, delivery, &label)?, &label)?;
        data.load(py, target, &label)
    };
    tree.build(py, arrays.into_iter().enumerate().map(convert).collect::<PyResult<_>>()?)
}

/// Makes GPU data ready on a stream that the user named, which may be writing it or may read it.
fn by_way_of(
    stream: &Object<'_>,
    mut data: Outbound,
    label: Label<'_>,
) -> PyResult<(Outbound, Option<Lane>)> {
    let Device::Cuda(device) = data.tensor.device() else {
        return Ok((data, None));
    };
    let lane = Lane::new(device, stream)?;
    join(data.ready, Some(lane.stream), label)?;
    data.since = Moment::UNKNOWN;
    Ok((data.read_on(Some(lane.stream)), Some(lane)))
}
