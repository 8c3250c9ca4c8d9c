//! A wrapped call on tracked values: runs it on their memory, and records it.

use crossgrad_adapter::{CopyPolicy, Dtype, lock};
use crossgrad_tape::{Mask, Recipe};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::array::aliasing::mark_overlaps;
use crate::array::outbound::Outbound;
use crate::call::execute::Outcome;
use crate::call::function::Function;
use crate::call::fusion;
use crate::call::invocation::Call;
use crate::call::scope::Scope;
use crate::engine::graph::{Graph, Tracked, foreign};
use crate::engine::link::{Link, Shared, version_now};
use crate::engine::numbers;
use crate::engine::value::{Value, secure};
use crate::framework::crossing::{Delivery, export};
use crate::framework::handle::Framework;
use crate::framework::kinds::framework_of;
use crate::framework::streams::Reader;
use crate::op::entry;
use crate::py::objects::Object;
use crate::tree::flatten::Take;
use crate::tree::structure::Tree;

/// The call's result, if the call is the engine's to make.
pub fn intercept<'py>(
    function: &Bound<'py, Function>,
    args: &Bound<'py, PyTuple>,
    kwargs: &Bound<'py, PyDict>,
) -> PyResult<Option<Object<'py>>> {
    if !Graph::any_records() {
        return Ok(None);
    }
    let (name, target) = (&function.get().name, function.get().framework.get());
    let has_tracked = Tree::of_call(args, kwargs, Take::Tracked, name)?.0.arrays > 0;
    let prepare =
        || entry::prepare(function, function.get().source_of(args, kwargs)?, args, kwargs);
    // A pipeline also works where a call gets only constants, whatever their framework.
    let is_taped = has_tracked || (Scope::current() == Scope::Recording && prepare().is_err());
    if !is_taped {
        return Ok(None);
    }
    fusion::refuse_callback(function.py(), function.get())?;
    let (tree, leaves) = Tree::of_call(args, kwargs, Take::Taped(target), name)?;
    run(function, tree, &leaves).map(Some)
}

fn run<'py>(
    function: &Bound<'py, Function>,
    tree: Tree,
    leaves: &[Object<'py>],
) -> PyResult<Object<'py>> {
    let (py, target) = (function.py(), &function.get().framework);
    let tracked: Vec<_> =
        leaves.iter().map(|leaf| leaf.cast::<Tracked>().ok().map(Bound::get)).collect();
    let lineage = || tracked.iter().flatten().map(|tracked| &tracked.value);
    let source = lineage().find_map(|value| value.maker.as_ref());
    let caller = lineage().find_map(|value| value.caller.as_ref());
    let this = Call::new(function, source.unwrap_or(target).clone_ref(py), tree)?.into_bound(py);
    let call = this.get();
    let _span = call.span(py, "call");
    let graph = common_graph(py, call, &tracked)?;

    let value = |(i, leaf): (usize, &Object<'py>)| match tracked[i] {
        Some(tracked) => Ok(tracked.value.clone_ref(py)),
        None => constant(call, i, leaf, graph.is_some()),
    };
    let values = leaves.iter().enumerate().map(value).collect::<PyResult<Vec<_>>>()?;
    let (shared, editable) = shared_with_caller(py, &values)?;
    let is_weak =
        values.iter().all(|value| value.is_weak || !value.data.tensor.dtype().is_inexact());
    let inputs = inputs(py, call, values)?;
    let active: Mask = tracked.iter().map(Option::is_some).collect();
    let recipe = Recipe::call(active.len()).tracking(&active);
    let reader = Reader::Framework(target.get());
    let Outcome { mut outputs, home, node, .. } =
        Call::execute(&this, &recipe, inputs, None, false, reader)?;

    mark_overlaps(outputs.iter_mut(), editable.into_iter());
    let output = |(i, mut data): (usize, Outbound)| {
        // It is a view of memory that the caller, or the body, may go on to edit.
        if data.fragile.is_some() {
            data = data.secured(py, target.get(), &|| call.output_label(py, i))?;
        }
        Ok(Value {
            caller: if_it_takes(py, caller, data.tensor.dtype())?,
            home: home.unwrap_or(data.tensor.device()),
            is_weak: is_weak && data.tensor.shape().is_empty() && data.tensor.dtype() == Dtype::F64,
            ..Value::new(data, Some(target.clone_ref(py)))
        })
    };
    let outputs = outputs.into_iter().enumerate().map(output).collect::<PyResult<Vec<_>>>()?;
    let results = match graph.zip(node) {
        Some((graph, node)) => record(graph.bind(py), Link { node, shared }, &tracked, &outputs)?,
        None => outputs.iter().map(|_| None).collect(),
    };
    let result = |(i, tracked): (usize, Option<Tracked>)| match tracked {
        Some(tracked) => Ok(Bound::new(py, tracked)?.into_any()),
        None => outputs[i].reveal(py, &|| call.output_label(py, i)),
    };
    let results = results.into_iter().enumerate().map(result).collect::<PyResult<_>>()?;
    call.build_result(py, results)
}

/// Puts a link on the tape, and returns the outputs that have derivatives.
fn record(
    graph: &Bound<'_, Graph>,
    link: Link,
    inputs: &[Option<&Tracked>],
    outputs: &[Value],
) -> PyResult<Vec<Option<Tracked>>> {
    let py = graph.py();
    let differentiable = link.node.get().differentiable.clone();
    let link = Py::new(py, link)?;
    let inputs = inputs.iter().map(|input| input.map(|input| input.id)).collect();
    let ids = lock(&graph.get().tape).record(link, inputs, outputs.len());
    let track = |(i, id): (usize, _)| {
        // A constant's hold on the tape ends as it is dropped here.
        let tracked = Tracked::new(graph.clone().unbind(), id, outputs[i].clone_ref(py));
        differentiable[i].then_some(tracked)
    };
    Ok(ids.into_iter().enumerate().map(track).collect())
}

fn if_it_takes(
    py: Python<'_>,
    framework: Option<&Py<Framework>>,
    dtype: Dtype,
) -> PyResult<Option<Py<Framework>>> {
    let Some(framework) = framework else {
        return Ok(None);
    };
    let setting = framework.get().setting_against(py, dtype)?;
    let received = framework.get().request(setting.as_deref()).received(dtype);
    Ok(received.is_ok().then(|| framework.clone_ref(py)))
}

fn common_graph<'a>(
    py: Python<'_>,
    call: &Call,
    tracked: &[Option<&'a Tracked>],
) -> PyResult<Option<&'a Py<Graph>>> {
    let first = tracked.iter().flatten().next().map(|first| &first.graph);
    for (i, tracked) in tracked.iter().enumerate() {
        let Some(tracked) = tracked else { continue };
        tracked.check_current().map_err(|fault| fault.raise(&call.input_label(py, i), "."))?;
        if first.is_some_and(|first| !first.is(&tracked.graph)) {
            return Err(foreign(&call.input_label(py, i)));
        }
    }
    Ok(first)
}

fn constant(call: &Call, input: usize, array: &Object<'_>, is_recorded: bool) -> PyResult<Value> {
    let label = || call.input_label(array.py(), input);
    let data = export(array, Reader::Framework(call.framework()), &label)?;
    let (data, versioned) = match framework_of(array)? {
        Some(owner) if is_recorded && call.function().policy != CopyPolicy::Never => {
            secure(array, owner.get(), data, &label)?
        }
        // With copy=False the caller prefers sharing to a copy that is only a precaution.
        _ => (data, Some(array.clone().unbind())),
    };
    Ok(Value { versioned, ..Value::new(data, None) })
}

type Spans = Vec<std::ops::Range<usize>>;

fn shared_with_caller(py: Python<'_>, values: &[Value]) -> PyResult<(Vec<Shared>, Spans)> {
    let arrays =
        values.iter().enumerate().filter_map(|(i, value)| Some((i, value.versioned.as_ref()?)));
    let note = |(input, array): (usize, &Py<PyAny>)| {
        let version = version_now(array.bind(py))?.unbind();
        Ok((
            Shared { input, array: array.clone_ref(py), version },
            values[input].data.tensor.span(),
        ))
    };
    arrays.map(note).collect()
}

/// The memory for the call, with weak scalars in the precision of the rest.
fn inputs(py: Python<'_>, call: &Call, values: Vec<Value>) -> PyResult<Vec<Outbound>> {
    let target = call.framework();
    let strong =
        values.iter().filter(|value| !value.is_weak).map(|value| value.data.tensor.dtype());
    let is_wide = strong.filter(|dtype| dtype.is_inexact()).map(Dtype::is_64_bit).max();
    let input = |(i, value): (usize, Value)| {
        let label = || call.input_label(py, i);
        if value.is_weak
            && (is_wide == Some(false) || target.setting_against(py, Dtype::F64)?.is_some())
        {
            numbers::conform(py, value.data, Dtype::F32, &label)
        } else if value.home != value.data.tensor.device() && target.profile.cuda.is_some() {
            value.data.fit(py, Delivery::to(target).on(Some(value.home)), &label)
        } else {
            Ok(value.data)
        }
    };
    values.into_iter().enumerate().map(input).collect()
}
