//! Runs a flat function over a batch: vectorised by the target where that works, or else looped.

use crossgrad_adapter::lock;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::call::body::Body;
use crate::call::invocation::Call;
use crate::call::lessons::Signature;
use crate::call::second_runs::attempt;
use crate::call::writes;
use crate::py::errors::expect_count;
use crate::py::invoke::items;
use crate::py::objects::{Object, has_other_references, helper};
use crate::reach::walk::Survey;

/// What a target's call of `body` does.
pub fn run_body<'py>(
    body: &Bound<'py, Body>,
    arrays: Vec<Object<'py>>,
) -> PyResult<Vec<Object<'py>>> {
    let (py, call) = (body.py(), body.get().call.get());
    if !body.get().levels.is_empty() {
        return run_outermost_batch(body, arrays);
    }
    let run = |arrays| {
        let (args, kwargs) = call.build_arguments(py, arrays)?;
        body.get().invoke(&args, &kwargs)
    };
    if body.get().is_trial || !call.framework().profile.mutable {
        return run(arrays);
    }
    writes::guarded(py, body.get(), arrays, run)
}

fn run_outermost_batch<'py>(
    body: &Bound<'py, Body>,
    arrays: Vec<Object<'py>>,
) -> PyResult<Vec<Object<'py>>> {
    let (py, Signature { shapes, numbers, .. }) = (body.py(), body.get().signature(body.py())?);
    let inner = Bound::new(py, body.get().inner(py, 1))?;
    let lesson = &inner.get().lesson(py)?.vectorizes;
    // A loop is always right. An attempt is trusted only if nothing but the body has changed a thing.
    let holds = |&(can, seen): &(bool, _)| !can || seen == (shapes, numbers);
    let verdict = lock(lesson).filter(holds).map(|(can, _)| can);
    let (outputs, vectorized) = map(&inner, &body.get().levels[0], &inner, arrays, verdict)?;
    if let Some(can) = vectorized {
        let left = Survey::of(body.get().call.get().roots(py))?.numbers;
        *lock(lesson) = Some((can, (shapes, left)));
    }
    body.get().set_result(inner.get().result(py));
    Ok(outputs)
}

/// `function` over the first axis of its `mapped` inputs, and whether it could be vectorised.
/// `verdict` is what an earlier call returned.
pub fn map<'py>(
    function: &Object<'py>,
    mapped: &[bool],
    body: &Bound<'py, Body>,
    arrays: Vec<Object<'py>>,
    verdict: Option<bool>,
) -> PyResult<(Vec<Object<'py>>, Option<bool>)> {
    let (py, call) = (body.py(), body.get().call.get());
    let is_small = call.target().prefers_loop(function, mapped, body, &arrays)?;
    if !is_small
        && verdict != Some(false)
        && let Some(vectorized) = call.target().vectorize(function, mapped, body)?
        && let Some(outputs) =
            attempt(&vectorized, &arrays, call.roots(py).collect(), verdict.is_some())?
    {
        return Ok((outputs, Some(true)));
    }
    let tools = &call.framework().arrays;
    let unstack =
        |(array, &is_mapped): (_, &bool)| is_mapped.then(|| tools.unstack(array)).transpose();
    let columns = arrays.iter().zip(mapped).map(unstack).collect::<PyResult<Vec<_>>>()?;
    let size = columns.iter().flatten().map(Vec::len).min().unwrap_or(0);
    let is_body = function.is(body);
    let (mut rows, mut trees) = (Vec::new(), Vec::new());
    for row in 0..size {
        let pick = |(i, shared)| columns[i as usize].as_ref().map_or(shared, |rows| &rows[row]);
        let arguments: Vec<_> = (0u32..).zip(&arrays).map(pick).collect();
        let outputs = items(&function.call1(PyTuple::new(py, arguments)?)?)?;
        rows.push(outputs.into_iter().map(|y| kept(call, y)).collect::<PyResult<Vec<_>>>()?);
        trees.extend(is_body.then(|| body.get().result_tree(py)).transpose()?);
    }
    if !trees.iter().all(|tree| tree.get().is_like(py, trees[0].get())) {
        rows = helper!(py, "_runtime.rows", "align")?.call1((body, trees, rows))?.extract()?;
    }
    let mut results = vec![Vec::new(); rows.first().map_or(0, Vec::len)];
    for outputs in rows {
        expect_count("results in each row of a batch", outputs.len(), results.len())?;
        results.iter_mut().zip(outputs).for_each(|(column, output)| column.push(output));
    }
    let stack = |rows| tools.stack(py, rows);
    Ok((results.into_iter().map(stack).collect::<PyResult<_>>()?, (!is_small).then_some(false)))
}

/// A row's output, safe from a later row that reuses its buffer.
fn kept<'py>(call: &Call, output: Object<'py>) -> PyResult<Object<'py>> {
    let (target, is_held) = (call.target(), has_other_references(&output));
    match call.framework().profile.mutable {
        true if is_held || target.views_retained(&output)? => target.copy(&output),
        false if is_held => target.keep_output(&output),
        _ => Ok(output),
    }
}
