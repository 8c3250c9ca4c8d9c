"""`wrap` and `convert`."""

from __future__ import annotations

import copy as copying
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypeVar, cast, get_args

from . import _core, _stored
from ._adapters import tracers
from ._runtime import late, registry
from ._runtime.captured import Nesting
from ._runtime.rules import Rule, RuleTarget
from ._runtime.sharding import Sharding

F = TypeVar("F", bound=Callable[..., Any])
FrameworkName: TypeAlias = str | types.ModuleType
Route: TypeAlias = Literal["auto", "callback", "fused", "replay"]


def wrap(
    source: FrameworkName | None = None,
    target: FrameworkName | None = None,
    *,
    jvp: Rule | None = None,
    vjp: Rule | None = None,
    out: object = None,
    copy: bool | None = None,
    route: Route = "auto",
    ordered: bool = False,
    sharding: str | None = None,
) -> Callable[[F], F]:
    """A decorator that makes a function written in `target` callable from `source`.

    The source differentiates the call as one of its own operations, eagerly and in compiled code.
    Arguments and results are any nesting of containers, arrays and other values. A framework is
    named by `"torch"`, `"jax"`, `"tf"` or `"tensorflow"`, `"drjit"`, `"numpy"`, `"cupy"`, `"warp"`,
    `"autograd"`, `"pytensor"` (a source only), `"keras"` (its backend), the name of a registered
    adapter, or its module.

    Args:
        source: The caller's framework. Without it, each call takes it from its arguments.
        target: The framework inside the function. It must be given.
        jvp: `jvp(args, out, tangents)` returns the tangent of `out`, in the target's arrays.
        vjp: `vjp(args, out, cotangent)` returns one gradient per argument.
        out: The result as a tree of `Spec`, or a function of the arguments, with specs in place of
            arrays, that returns one. Compiled code needs it only where it cannot infer the result.
        copy: `None` shares memory where that is safe, `True` always copies, and `False` raises
            where a copy would be needed.
        route: How the body runs. With `"callback"` it runs in its own framework on every call.
            With `"fused"` it is traced once for each signature, and becomes part of the caller's
            program. With `"replay"` its GPU work is captured once for each signature, and then
            launched as CUDA graphs. `"auto"` fuses only where no program could tell, and so calls
            torch back.
        ordered: The body has effects that crossgrad cannot see, such as output or a library's
            hidden state. Compiled code then runs its calls in order, and each of them once.
        sharding: A rule such as `"batch i, i j -> batch j"`, which names the axes of the arguments
            and results. On sharded arrays the body then runs shard by shard, along the axes that
            every result has. Without a rule, they are gathered.

    Returns:
        The decorator. Its result keeps the function's name, docstring and signature, binds as a
            method, and can be pickled if the function can. With equal frameworks and no rules, its
            result is the function itself.

    Raises:
        ValueError: If a framework is unknown.
        ModuleNotFoundError: If a framework is not installed.

    Examples:
        >>> import crossgrad as cg, jax.numpy as jnp, torch
        >>> @cg.wrap(source="torch", target="jax")
        ... def energy(x):
        ...     return jnp.sum(x**2)
        >>> x = torch.tensor([1.0, -2.0], requires_grad=True)
        >>> energy(x).backward()
        >>> x.grad
        tensor([ 2., -4.])
    """
    if target is None:
        raise TypeError("wrap needs a target framework, as in wrap(source='torch', target='jax').")
    _check_copy(copy)
    check_route(route)
    if not isinstance(ordered, bool):
        raise TypeError(f"ordered must be True or False, not {ordered!r}.")
    for name, rule in ("jvp", jvp), ("vjp", vjp):
        if rule is not None and not callable(rule):
            raise TypeError(f"{name}= must be a function, not {rule!r}.")
    if sharding is not None:
        Sharding(sharding)
    options = {
        "source": None if source is None else registry.resolve(source, "source").adapter.name,
        "target": registry.resolve(target, "target").adapter.name,
        "jvp": jvp,
        "vjp": vjp,
        "out": out,
        "copy": copy,
        "ordered": ordered,
        "route": route,
        "sharding": sharding,
    }
    if route == "fused" and (ordered or jvp or vjp):
        raise ValueError(
            'route="fused" runs no Python in a step, so it takes neither rules nor ordered=True. '
            "Use the target's own custom derivatives, or another route."
        )
    if route == "replay" and ordered:
        raise ValueError(
            'route="replay" runs no Python in a step, so it does not take ordered=True. Use '
            "another route."
        )

    def decorate(function: F) -> F:
        if isinstance(function, staticmethod | classmethod):
            return cast(F, type(function)(decorate(function.__func__)))
        if not callable(function):
            raise TypeError(f"wrap decorates a function, not {function!r}.")
        if options["source"] == options["target"] and jvp is None and vjp is None:
            return function
        return cast(F, Wrapped(function, options))

    return decorate


class Wrapped(_core.Bindable):
    """What `wrap` returns. It binds as a method, and pickles as a function does."""

    # Keeps TF's AutoGraph from rewriting the call path.
    autograph_info__ = None
    _crossgrad_reaches = ("_definition",)

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        # A compiled function's attributes, such as `lower`, would bypass the wrapper.
        functools.update_wrapper(self, function, updated=())
        name = getattr(function, "__name__", type(function).__name__)
        vars(self).setdefault("__name__", name)
        self._definition = function, options
        self._framework = framework = registry.resolve(options["target"], "target")
        target = framework.adapter.target
        has_rules = options["jvp"] is not None or options["vjp"] is not None
        if has_rules or not registry.overrides(target, "linearize"):
            target = RuleTarget(framework.adapter, options["vjp"], options["jvp"])
        self._target = target
        self._function = self._prepare(function, lambda out: out)
        self._nesting, self._nesting_matters = Nesting(), options.get("route") != "fused"
        source = options["source"]
        if source is None or registry.resolve(source, "source").adapter.source.runs_late:
            late.expect(self)

    def _prepare(self, function: Any, adapt_out: Callable[[Any], Any]) -> _core.Function:
        options = self._definition[1]
        source = options["source"] and registry.resolve(options["source"], "source")
        # A wrapper that was pickled before an option existed lacks it.
        rest = adapt_out(options["out"]), options["copy"], options.get("ordered", False)
        route, rule = options.get("route", "auto"), options.get("sharding")
        sharding = None if rule is None else Sharding(rule, self._definition[0])
        ends = vars(self)["__name__"], source, self._framework, self._target
        return _core.Function(function, *ends, *rest, route, sharding)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if tracers.is_tracing():
            return tracers.trace(self, args, kwargs)
        if self._nesting_matters:
            return self._nesting.call(self, args, kwargs)
        return self._function.call(args, kwargs)

    @functools.cached_property
    def __signature__(self) -> inspect.Signature:
        # `inspect.getfullargspec`, which Keras uses, does not follow `__wrapped__`.
        try:
            return inspect.signature(self._definition[0])
        except ValueError:
            # A built-in may have none, and `tf.function` insists on one.
            return inspect.signature(self.__call__)

    def __set_name__(self, owner: type, name: str) -> None:
        self.__class__ = WrappedMethod

    def __tf_tracing_type__(self, context: object) -> object:
        return tracers.tf_type(self)

    def __reduce__(self) -> str | tuple[Any, ...]:
        found: Any = sys.modules.get(self.__module__)
        name: str = getattr(self, "__qualname__", "")
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is not self:
            return _stored.Named("wrapper"), self._definition
        if not _is_sent_by_value(self.__module__, sys._getframe().f_back):
            return name
        function, options = self._definition
        # A jitted function arrives without its name.
        labels = {key: getattr(self, key) for key in ("__name__", "__qualname__", "__doc__")}
        # A rule may lead back to the wrapper, which must not be built from half of a dict.
        return _stored.Named("wrapper"), (function, dict(options)), labels

    def __setstate__(self, labels: dict[str, Any]) -> None:
        vars(self).update(labels)
        self._function = self._prepare(self._definition[0], lambda out: out)

    def __deepcopy__(self, memo: dict[int, Any]) -> Wrapped:
        function, options = self._definition
        # Functions are their own copies, compiled ones too. A model is not.
        if not isinstance(function, types.MethodType) and hasattr(function, "__qualname__"):
            return self
        # The rules may be methods of the same model, and must follow its copy.
        return Wrapped(*copying.deepcopy((function, options), memo))

    def __repr__(self) -> str:
        function, options = self._definition
        return f"<{options['source'] or 'any'} -> {options['target']} wrap of {function!r}>"


def _is_sent_by_value(module: str, caller: types.FrameType | None) -> bool:
    """Whether cloudpickle is at work, and sends the code of this module's functions.

    `__reduce__` is not told who asks, and some libraries ship a cloudpickle of their own. But
    the nearest frame is always that pickler's `dump`.
    """
    registered = None if caller is None else caller.f_globals.get("list_registry_pickle_by_value")
    if registered is None or caller is None or caller.f_code.co_name != "dump":
        return False
    return any(f"{module}.".startswith(f"{name}.") for name in ("__main__", *registered()))


class WrappedMethod(Wrapped):
    """A wrapper in a class's body, which binds in Python so that a tracer can follow.

    Other wrappers must not: an older Dynamo would bind them even as attributes of an instance.
    """

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        bind: Any = functools.partial if tracers.is_tracing() else types.MethodType
        return bind(self, instance)


def convert(
    tree: Any, target: FrameworkName, *, copy: bool | None = None, stream: object = None
) -> Any:
    """Moves the arrays in `tree` to the framework `target`, without derivatives.

    Args:
        tree: Any nesting of containers. An array is anything that offers DLPack (a capsule of
            either kind too), `__cuda_array_interface__`, `__array_interface__` or the buffer
            protocol. Other leaves pass untouched.
        target: The framework, as for `wrap`.
        copy: `None` shares memory where the target can take it, `True` always copies, and `False`
            raises where a copy would be needed.
        stream: A torch or CuPy stream, an object with `__cuda_stream__`, or a raw handle. GPU
            results are ready on the target's current stream and on this one, and follow the work
            queued there.

    Returns:
        The same nesting, with the target's arrays.

    Examples:
        >>> import crossgrad as cg, numpy as np
        >>> cg.convert({"x": np.array([1, 2]), "label": "a"}, "torch")
        {'x': tensor([1, 2]), 'label': 'a'}
    """
    _check_copy(copy)
    return _core.convert(tree, registry.resolve(target, "target"), copy, stream)


def check_route(route: object) -> None:
    if route not in get_args(Route):
        raise ValueError(f"route must be one of {get_args(Route)}, not {route!r}.")


def _check_copy(copy: object) -> None:
    if copy is not None and not isinstance(copy, bool):
        raise TypeError(f"copy must be None, True or False, not {copy!r}.")
