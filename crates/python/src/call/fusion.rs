//! The fused route: a body is traced once for each signature, and the source inlines that.

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::call::function::Function;
use crate::call::invocation::Call;
use crate::call::route::{Outcome, Route};
use crate::py::invoke::{Invoke, ask, items};
use crate::py::objects::{Object, helper};
use crate::tree::structure::Tree;

/// The call's results, unless it is to be called back.
pub fn bind<'py>(
    call: &Bound<'py, Call>,
    arrays: &[Object<'py>],
) -> PyResult<Option<Vec<Object<'py>>>> {
    let Some((fusion, arrays)) = choose(call, arrays)? else { return Ok(None) };
    let _span = call.get().span(call.py(), "call");
    call.get().set_result(fusion.getattr("tree")?.cast_into::<Tree>()?.unbind());
    items(&fusion.invoke((arrays,))?).map(Some)
}

/// The traced body and its operands, unless the call is to be called back.
pub fn choose<'py>(
    call: &Bound<'py, Call>,
    arrays: &[Object<'py>],
) -> PyResult<Option<(Object<'py>, Object<'py>)>> {
    let route = call.get().function().route;
    if !route.may_fuse() {
        return Ok(None);
    }
    let cause = match find(call, arrays) {
        Ok((refusal, _)) if refusal.is_instance_of::<PyString>() => refusal.to_string(),
        Ok(found) => {
            call.get().fused.get_or_init(|| Outcome::Fused);
            return Ok(Some(found));
        }
        Err(error) => excused(call.py(), route, error)?,
    };
    call.get().fused.get_or_init(|| Outcome::Refused(cause));
    Ok(None)
}

/// The cache's entry, which is a text where `auto` has tried in vain, and the operands.
fn find<'py>(
    call: &Bound<'py, Call>,
    arrays: &[Object<'py>],
) -> PyResult<(Object<'py>, Object<'py>)> {
    let (py, function) = (call.py(), call.get().function());
    let request = helper!(py, "_runtime.fusion.request", "Request")?;
    let request = request.invoke((Call::trial(call)?, arrays))?;
    let (fingerprint, arrays) = (request.getattr("fingerprint")?, request.getattr("arrays")?);
    let (fingerprint, fusions) = (fingerprint.extract()?, &function.lessons.fusions);
    if let Some(known) = fusions.get(fingerprint, |known| known.bind(py).clone()) {
        return Ok((known, arrays));
    }
    let _span = call.get().tracing_span(py);
    let entry = trace(&request, function.route).or_else(|error| {
        excused(py, function.route, error).map(|cause| PyString::new(py, &cause).into_any())
    })?;
    fusions.insert(fingerprint, entry.clone().unbind());
    Ok((entry, arrays))
}

fn trace<'py>(request: &Object<'py>, route: Route) -> PyResult<Object<'py>> {
    let fusion = helper!(request.py(), "_runtime.fusion.fused", "Fusion")?.invoke((request,))?;
    if route != Route::Fused {
        // By the time that the caller asks for a gradient, it is too late to call back.
        ask!(&fusion, lower_both_passes())?;
    }
    Ok(fusion)
}

/// Under `auto` an error is a reason to call back, which raises a fault of the body again.
fn excused(py: Python<'_>, route: Route, error: PyErr) -> PyResult<String> {
    if route == Route::Fused || !error.is_instance_of::<PyException>(py) {
        return Err(error);
    }
    Ok(error.value(py).to_string())
}

/// Raises where a function that must be fused would be called back.
pub fn refuse_callback(py: Python<'_>, function: &Function) -> PyResult<()> {
    if function.route != Route::Fused {
        return Ok(());
    }
    let error = helper!(py, "_runtime.fusion.request", "unfusable_caller")?;
    Err(PyErr::from_value(error.invoke((&function.name,))?))
}
