//! The start of a call: flattens its arguments, and has the source bind its operation.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::call::function::Function;
use crate::call::fusion;
use crate::call::invocation::Call;
use crate::call::route::Route;
use crate::framework::handle::Framework;
use crate::op::operation::Op;
use crate::py::objects::Object;
use crate::tree::flatten::Take;
use crate::tree::structure::Tree;

pub fn prepare<'py>(
    function: &Bound<'py, Function>,
    source: Py<Framework>,
    args: &Bound<'py, PyTuple>,
    kwargs: &Bound<'py, PyDict>,
) -> PyResult<(Op, Vec<Object<'py>>)> {
    let target = function.get().framework.get();
    let take = Take::Arguments { source: source.get(), target, strays: true };
    let (tree, arrays) = Tree::of_call(args, kwargs, take, &function.get().name)?;
    Ok((Op::new(Call::new(function, source, tree)?), arrays))
}

pub fn call<'py>(
    this: &Bound<'py, Function>,
    args: &Bound<'py, PyTuple>,
    kwargs: &Bound<'py, PyDict>,
) -> PyResult<Object<'py>> {
    let (py, function) = (this.py(), this.get());
    let source = function.source_of(args, kwargs)?;
    if source.is(&function.framework) && !function.has_rules() {
        return function.function.bind(py).call(args, Some(kwargs));
    }
    let (op, arrays) = prepare(this, source, args, kwargs)?;
    let is_fused = function.route == Route::Fused;
    if is_fused
        && !op.call.get().source.get().source.fuses()
        && let Some(results) = fusion::bind(op.call.bind(py), &arrays)?
    {
        return op.call.get().build_result(py, results);
    }
    let op = Bound::new(py, op)?;
    let call = op.get().call.get();
    let source = &call.source.get().source;
    let results = match is_fused && source.fuses() {
        true => source.fuse(&op, &arrays)?,
        false => call.binding(&arrays, || source.bind(&op, &arrays))?,
    };
    call.build_result(py, results)
}
