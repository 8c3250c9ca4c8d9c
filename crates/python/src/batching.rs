//! Runs a flat function over a batch: vectorised by the target where that works, or else looped.

use crossgrad_adapter::{Device, Spec, host};
use crossgrad_tape::{Mask, Recipe, marked};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::body::Body;
use crate::call::Call;
use crate::crossing::Outbound;
use crate::invoke::items;
use crate::lessons::Signature;
use crate::reach::Survey;
use crate::support::{Object, expect_count, has_other_references, helper, lock, present, raise};

/// The specs of one row of nested batches, and the batches' sizes, outermost first.
pub fn row_specs(mut specs: Vec<Spec>, levels: &[Mask]) -> PyResult<(Vec<Spec>, Vec<i64>)> {
    let mut sizes = Vec::new();
    for mapped in levels {
        let mut size = None;
        for spec in marked(&mut specs, mapped) {
            match spec.shape().split_first() {
                Some((&rows, row)) if *size.get_or_insert(rows) == rows => {
                    *spec = reshaped(spec, row)?;
                }
                _ => {
                    return Err(PyValueError::new_err("crossgrad: a batch's sizes disagree."));
                }
            }
        }
        sizes.extend(size);
    }
    Ok((specs, sizes))
}

pub fn reshaped(spec: &Spec, shape: &[i64]) -> PyResult<Spec> {
    Spec::new(shape, spec.dtype()).map_err(|error| raise(&error, &|| "A batch".into()))
}

/// The results of a call over an empty batch, where no row can show their shapes.
pub fn of_no_rows(
    call: &Bound<'_, Call>,
    recipe: &Recipe,
    inputs: &[Outbound],
    home: Option<Device>,
) -> PyResult<Option<Vec<Outbound>>> {
    let levels = &recipe.levels;
    if levels.is_empty() {
        return Ok(None);
    }
    let specs: Vec<_> = inputs.iter().map(|input| input.tensor.spec().clone()).collect();
    if !row_specs(specs.clone(), levels)?.1.contains(&0) {
        return Ok(None);
    }
    let empty = |spec: &Spec| {
        let tensor =
            host::filled(spec, |_| ()).map_err(|error| raise(&error, &|| "A batch".into()));
        Ok(Outbound::ready_on(tensor?, None))
    };
    let results = Call::infer(call, recipe, specs, home.unwrap_or(Device::Host))?;
    results.iter().map(empty).collect::<PyResult<_>>().map(Some)
}

/// Runs a body over its outermost batch.
pub fn run_body<'py>(
    body: &Bound<'py, Body>,
    arrays: Vec<Object<'py>>,
) -> PyResult<Vec<Object<'py>>> {
    let (py, Signature { shapes, numbers, .. }) = (body.py(), body.get().signature);
    let inner = Bound::new(py, body.get().inner(py, 1))?;
    let lesson = &inner.get().lesson.vectorizes;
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
    let vectorize =
        || call.target(py).call_method1(intern!(py, "vectorize"), (function, mapped, body));
    let question = (function, mapped, body, &arrays);
    let is_small = call.target(py).call_method1(intern!(py, "prefers_loop"), question)?;
    let is_small = is_small.is_truthy()?;
    if !is_small
        && verdict != Some(false)
        && let Some(vectorized) = present(vectorize()?)
    {
        let attempt = helper!(py, "_runtime.second_runs", "attempt")?;
        let roots: Vec<_> = call.roots(py).collect();
        if let Some(outputs) =
            present(attempt.call1((vectorized, &arrays, roots, verdict.is_some()))?)
        {
            return Ok((items(&outputs)?, Some(true)));
        }
    }
    let tools = call.framework().arrays.bind(py);
    let unstack = |(array, &is_mapped): (&Object<'py>, &bool)| {
        is_mapped.then(|| items(&tools.call_method1(intern!(py, "unstack"), (array,))?)).transpose()
    };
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
    let stack = |rows| tools.call_method1(intern!(py, "stack"), (rows,));
    Ok((results.into_iter().map(stack).collect::<PyResult<_>>()?, (!is_small).then_some(false)))
}

/// A row's output, safe from a later row that reuses its buffer.
fn kept<'py>(call: &Call, output: Object<'py>) -> PyResult<Object<'py>> {
    let (py, is_held) = (output.py(), has_other_references(&output));
    let ask = |name| call.target(py).call_method1(name, (&output,));
    match call.framework().profile.mutable {
        true if is_held || ask(intern!(py, "views_retained"))?.is_truthy()? => {
            ask(intern!(py, "clone"))
        }
        false if is_held => ask(intern!(py, "keep_output")),
        _ => Ok(output),
    }
}
