from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Self, TypeAlias, final

from ._protocol import Adapter, Array, Mask, Target
from ._runtime.footprint import Footprint
from ._runtime.fusion.fused import Fusion
from ._runtime.second_runs import Sandbox, Ticket
from ._runtime.sharding import Sharding

_Device: TypeAlias = int | None
"""A CUDA ordinal, or `None` for the host."""

__all__ = [
    "KEY",
    "NEW_RUN",
    "RELAY",
    "STREAM_QUERY",
    "VERDICT",
    "Arena",
    "Bindable",
    "Body",
    "Buffer",
    "Capture",
    "DrJit",
    "DrJitCall",
    "Framework",
    "Function",
    "Graph",
    "Listener",
    "Node",
    "Op",
    "Profile",
    "Recipe",
    "Samples",
    "Shortcut",
    "Site",
    "Snapshot",
    "Spec",
    "TorchCall",
    "Tracked",
    "Tree",
    "__version__",
    "convert",
    "describe",
    "forget_types",
    "framework_of",
    "read_bytes",
    "register_xla_handler",
    "retyped",
    "same_values",
    "set_cuda_ordering",
    "set_key_finder",
    "set_residual_budget",
    "set_shortcuts",
    "shortcut",
    "shut_down",
    "stats",
    "write_bytes",
    "xla_handler",
]

__version__: str

@final
class Spec:
    """The shape and dtype of an array, as `wrap(out=...)` takes and gives them.

    Args:
        shape: The length of each axis.
        dtype: A name, or any framework's dtype. It reads back as a name.

    Examples:
        >>> import crossgrad as cg, numpy as np
        >>> spec = cg.Spec([2, 3], np.float32)
        >>> spec.shape, spec.dtype, spec.inexact
        ((2, 3), 'float32', True)
    """

    def __new__(cls, shape: Sequence[int], dtype: object) -> Self: ...
    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
    @property
    def dtype(self) -> str:
        """The dtype's name, such as `"float32"`."""
    @property
    def inexact(self) -> bool:
        """Whether the dtype is floating-point or complex, and so can have a derivative."""

@final
class Profile:
    """The memory that a framework can take without a copy. crossgrad copies or refuses the rest.

    Args:
        dtypes: The dtypes that the framework has.
        layouts: `"dense"` is row-major with no gaps, `"forward"` allows any strides that are not
            negative, and `"any"` allows all.
        alignment: What host addresses must be a multiple of: a power of two, up to 64 bytes.
        mutable: Whether a body can write to an array in place.
        cuda: Whether the framework has GPU arrays. Without them, it gets host copies of GPU data.
        streams: How its GPU work is ordered. It works on a `"named"` stream, which
            `Arrays.stream` gives; on a `"hidden"` one, which never changes and which its export
            must be told of; or on `"private"` ones, so that crossgrad waits for the whole device.
        host: Whether it has host arrays. Without them, it gets GPU copies of host data.
        read_only_views: Whether it honours DLPack's read-only flag.
        caches_scalars: Whether its scalars may be cached constants, which nobody must write to.
        takes_numpy: Whether its functions take NumPy arrays in place of its own.
        keeps_int32_on_host: Whether its kernels want int32 data on the host, beside GPU data.
        loads_packets: Whether its GPU kernels use the widest loads, whatever an array's address.
        pads: Whether it reads whole vectors past an array's end, and pads masks, as Dr.Jit does.

    Examples:
        >>> import crossgrad as cg
        >>> class MyArrays(cg.Arrays):
        ...     profile = cg.Profile(["float32", "float64"], layouts="any", mutable=False)
    """

    def __new__(
        cls,
        dtypes: Sequence[str],
        *,
        layouts: Literal["dense", "forward", "any"] = "dense",
        alignment: int = 1,
        mutable: bool = True,
        cuda: bool = False,
        streams: Literal["named", "hidden", "private"] = "named",
        host: bool = True,
        read_only_views: bool = False,
        caches_scalars: bool = False,
        takes_numpy: bool = False,
        keeps_int32_on_host: bool = False,
        loads_packets: bool = False,
        pads: bool = False,
    ) -> Self: ...
    @staticmethod
    def builtin(name: str) -> Profile: ...

@final
class Buffer:
    """Memory that the runtime owns, on its way into a framework."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def device(self) -> _Device: ...
    @property
    def address(self) -> int: ...
    @property
    def is_tight(self) -> bool:
        """Whether a framework that pads or loads packets must not do so on this memory."""
    @property
    def _is_exclusive(self) -> bool:
        """Whether it is a copy that nobody but its receiver reads."""
    def capsule(self) -> object:
        """A legacy (unversioned) DLPack capsule."""
    def bits(self) -> Buffer:
        """The same memory as unsigned integers, for dtypes that an importer does not know."""
    def __dlpack__(
        self,
        stream: int | None = None,
        *,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
        **_others: Any,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

def retyped(array: object, dtype: str) -> Buffer:
    """The inverse of `Buffer.bits`: an exportable array's memory, as `dtype`."""

@final
class Framework:
    """The runtime's handle on an adapter."""

    def __new__(cls, adapter: Adapter) -> Self: ...
    @property
    def adapter(self) -> Adapter: ...
    @property
    def mutable(self) -> bool: ...
    def zeros(self, spec: Spec, device: _Device = None) -> Array: ...
    def sample(self, spec: Spec, device: _Device = None) -> Array:
        """Made-up data that most functions accept."""

def framework_of(value: object) -> Framework | None:
    """The framework whose array `value` is."""

def forget_types() -> None: ...
def describe(array: Array) -> tuple[Spec, _Device]: ...
def same_values(left: Sequence[Array], right: Sequence[Array]) -> bool:
    """Whether two lists of arrays, of any frameworks, agree up to rounding."""

@final
class Tree:
    """A nested value with its arrays taken out."""

    @staticmethod
    def flatten(value: object, framework: Framework | None = None) -> tuple[Tree, list[Array]]:
        """Takes out the arrays of `framework`, or of every framework."""
    @staticmethod
    def leaves(value: object) -> tuple[Tree, list[Any]]:
        """Takes out every leaf but `None`, whether or not it is an array."""
    def build(self, arrays: Sequence[Array]) -> Any: ...
    def paths(self, root: str) -> list[str]: ...
    def labelled_statics(self, root: str) -> list[tuple[str, Any, bool]]:
        """Each leaf that is no array: its path, itself, and whether nothing else refers to it."""
    def with_statics(self, statics: Sequence[object]) -> Tree: ...
    def match(self, value: object, root: str) -> list[Any]:
        """The parts of `value` at this tree's arrays. `None` stands for a whole subtree."""

@final
class Snapshot:
    """The objects that `roots` lead to within `budget` values, with what each holds now.

    `namespaces` adds some names of a dict, or with `None`, a class's own attributes. The walk
    does not enter those in `shut`.
    """

    def __new__(
        cls,
        roots: Sequence[object],
        budget: int,
        namespaces: Sequence[tuple[object, Sequence[str] | None]] = ...,
        shut: Sequence[object] = ...,
    ) -> Self: ...
    @property
    def leaves(self) -> list[Any]:
        """Arrays, and other objects that are not opened."""
    @property
    def objects(self) -> list[Any]: ...
    def slots(self) -> list[tuple[Any, Any, Any]]:
        """Each holder, key and value."""
    def changes(self) -> list[tuple[Any, Any, Any]]:
        """The slots that hold something else by now, as they were."""

def read_bytes(array: Array) -> bytes | None:
    """The memory of an array on the host."""

def write_bytes(array: Array, contents: bytes) -> None: ...

@final
class Body:
    """One call's function with flat inputs and outputs, in the target's arrays."""

    def __call__(self, *arrays: Array) -> list[Array]: ...
    @property
    def name(self) -> str: ...
    @property
    def function(self) -> Callable[..., Any]:
        """The callable that the user wrapped."""
    @property
    def framework(self) -> Framework: ...
    @property
    def source(self) -> Framework: ...
    @property
    def target(self) -> Target: ...
    @property
    def plan(self) -> dict[Hashable, Any]:
        """The target's cache, shared by calls with this function, batching and nesting.

        Other leaves, and the static data of containers, may differ between those calls.
        """
    @property
    def lessons(self) -> dict[Hashable, Any]:
        """A cache for calls whose arguments, and whatever the body reaches, have the same flags."""
    @property
    def roots(self) -> list[object]:
        """The function, and the arguments that are no arrays."""
    @property
    def statics(self) -> list[tuple[str, Any, bool]]:
        """`Tree.labelled_statics` of the arguments."""
    @property
    def settings(self) -> object: ...
    @property
    def ordered(self) -> bool: ...
    def constant(self, input: int, spec: Spec, device: _Device) -> Array | None:
        """A copy of an input, if the caller is being traced and knows its value."""
    def keep_program(self, active: Sequence[bool], program: Callable[..., Any]) -> None:
        """Leaves a forward pass for the shortcut, which runs it for this nesting and mask."""
    @property
    def is_plain(self) -> bool:
        """Whether calls that share `plan` can differ in nothing but their arrays."""
    @property
    def levels(self) -> list[tuple[bool, ...]]:
        """For each enclosing `vmap`, outermost first, the inputs that it maps."""
    result: Tree | None
    """The last run's result tree. A target that skips the run sets it."""

    def invoke(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Array]:
        """Calls `function` on a result of `arguments`, with no batching and no guard."""
    def with_function(self, function: Callable[..., Any]) -> Body:
        """This call with an equivalent function. Its runs set this body's `result` too."""
    def arguments(self, arrays: Sequence[Array]) -> tuple[tuple[Any, ...], dict[str, Any]]: ...
    def paths(self) -> list[str]: ...

@final
class Node:
    """A run that is kept for its derivatives. It takes and returns the source's arrays."""

    @property
    def differentiable(self) -> list[bool]: ...
    @property
    def shares_outputs(self) -> bool: ...
    @property
    def aliases_inputs(self) -> bool:
        """Whether one of the results that `Op.run` gave is an argument itself."""
    @property
    def reaches_weights(self) -> bool: ...
    @property
    def selective(self) -> bool: ...
    def vjp(
        self, cotangents: Sequence[Array | None], wrt: Mask | None = None
    ) -> list[Array | None]:
        """One gradient per input; `wrt` defaults to the active inputs."""
    def jvp(self, tangents: Sequence[Array | None]) -> list[Array | None]: ...
    def key(self) -> Buffer:
        """A key for `Site.run` or `find`, which keeps the node for as long as its memory lives."""
    def op(self) -> Op:
        """The call that this is a run of, before any batching or tracking."""
    @staticmethod
    def find(key: Sequence[int]) -> Node | None:
        """The node that a result of `key` with these values keeps."""

@final
class Recipe:
    """What an `Op` makes of its call: tracking, batches and derivatives. It holds no objects.

    Its methods are those of `Op`, and its `repr` tells any two recipes apart.
    """

    def __new__(cls, primals: int) -> Self: ...
    @property
    def primals(self) -> int: ...
    @property
    def kept(self) -> int: ...
    @property
    def levels(self) -> list[list[bool]]: ...
    @property
    def active(self) -> list[bool]: ...
    @property
    def derivatives(self) -> list[tuple[Literal["vjp", "jvp"], list[bool], list[bool]]]:
        """Each derivative's mode and its marked inputs and outputs, innermost first."""
    def tracking(self, inputs: Mask) -> Recipe: ...
    def derive(self, mode: Literal["vjp", "jvp"], inputs: Mask, outputs: Mask) -> Recipe: ...
    def batched(self, mapped: Mask) -> tuple[Recipe, list[int | None], list[int] | None]: ...
    def result_specs(self, specs: Sequence[Spec], call_results: Sequence[Spec]) -> list[Spec]: ...
    def label_axes(
        self, primals: Sequence[Sequence[Any]], results: Sequence[Sequence[Any]]
    ) -> list[list[list[Any]]]:
        """A label for each axis of its inputs, and of its results, from those of its call."""

@final
class Op:
    """An immutable flat operation on the source's arrays: one call, or a derivative of it.

    A derivative's inputs are the first `kept` inputs of the operation that it was derived from,
    followed by its seeds. So every operation's inputs start with the call's `primals` inputs.
    """

    @property
    def name(self) -> str: ...
    @property
    def primals(self) -> int: ...
    @property
    def kept(self) -> int: ...
    @property
    def active(self) -> list[bool]:
        """The call's inputs that are tracked."""
    @property
    def staged(self) -> bool:
        """Whether `infer` has fixed the call's results."""
    @property
    def copies(self) -> bool:
        """Whether the function was wrapped with `copy=True`."""
    @property
    def ordered(self) -> bool: ...
    @property
    def sharding(self) -> Sharding | None: ...
    def report_gather(self, input: int, bytes: int) -> None:
        """Tells a trace that an input was gathered from several devices, to this size."""
    def report_copy(self, input: int, bytes: int, why: str) -> None:
        """Tells a trace that the source copies an input, or raises under `copy=False`."""
    @property
    def declared(self) -> bool:
        """Whether the function was wrapped with `out=`."""
    @property
    def footprint(self) -> Footprint:
        """What the body does besides returning, once `infer` has run."""
    def ticket(self) -> Ticket:
        """The state from which a run that starts now can be repeated."""
    def second_run(self, ticket: Ticket | None) -> Sandbox: ...
    def trial(self) -> AbstractContextManager[Body]:
        """The body, for a block that traces it and leaves no trace."""
    def paths(self) -> list[str]:
        """The names of the call's inputs, such as `args[0]["w"]`."""
    def result_paths(self) -> list[str]:
        """The names of its results, once they are known."""
    def with_leaves(self, leaves: Sequence[object]) -> tuple[Op, list[Array]]:
        """A new call and its inputs, with `leaves`, which need not be arrays, for this one's."""
    @property
    def lessons(self) -> dict[Hashable, Any]:
        """`Body.lessons` of the call."""
    @property
    def recipe(self) -> Recipe: ...
    def following(self, recipe: Recipe) -> Op:
        """The operation that `recipe` makes of this one's call."""
    def tracking(self, inputs: Mask) -> Op:
        """This operation with further inputs tracked."""
    def derive(self, mode: Literal["vjp", "jvp"], inputs: Mask, outputs: Mask) -> Op:
        """The derivative of the marked outputs with respect to the marked inputs.

        A VJP has a seed per marked output and a result per marked input; a JVP the reverse.
        """
    def batched(self, mapped: Mask) -> tuple[Op, list[int | None], list[int] | None]:
        """This operation over a batch of the `mapped` inputs.

        Also returns the batch axis that each input must have (the caller moves or broadcasts
        it), and the batch axis of each result (`None`: axis 0 of all).
        """
    def run(
        self, arrays: Sequence[Array], active: Mask | None = None, collect: bool = False
    ) -> tuple[list[Array], Node | None]:
        """Runs the call now. There is a node if any result may have a derivative.

        `active` adds to the tracked inputs. `collect` is passed to `Target.linearize`.
        """
    @property
    def may_fuse(self) -> bool:
        """Whether `fuse` is worth asking."""
    def fuse(self, arrays: Sequence[Array]) -> list[Array] | None:
        """The call's results, if `route="auto"` fuses it.

        A source asks where its caller compiles through XLA or is exporting.
        """
    def bind(self, arrays: Sequence[Array]) -> list[Array]:
        """The source's `bind`, by its shortcut if that applies."""
    def adopt_result(self, first: Op) -> None:
        """Takes the result tree of an earlier call, whose run stands in for this one's."""
    def is_served_by(self, node: Node) -> bool:
        """Whether `node` is a run of the call as this derivative batches and tracks it."""
    def apply(self, node: Node, arrays: Sequence[Array]) -> list[Array]:
        """Evaluates a derivative now, from its call's node. Zeros are filled in."""
    def infer(self, specs: Sequence[Spec], device: _Device = None) -> list[Spec]:
        """The call's result specs, from `out=` or a run that leaves no trace."""
    def result_specs(self, specs: Sequence[Spec], call_results: Sequence[Spec]) -> list[Spec]:
        """A derivative's result specs."""
    def result(self, arrays: Sequence[Array]) -> Any:
        """The call's result tree around `arrays`, once `run` or `infer` has found it."""

@final
class Arena:
    """The stream on which one signature of a body is captured, and memory for its graphs."""

    @property
    def device(self) -> int: ...
    @property
    def stream(self) -> int: ...
    @property
    def device_bytes(self) -> int: ...
    @property
    def is_sound(self) -> bool:
        """Whether a capture is under way, and nothing has made it fail."""
    def take(self, nbytes: int) -> int:
        """The address of memory that lives as long as the arena."""
    def restart_capture(self) -> None:
        """Discards the capture under way, which may have failed, and begins an empty one."""

@final
class Capture:
    """The graphs of one signature."""

    @property
    def nbytes(self) -> int: ...
    @property
    def residual_bytes(self) -> int: ...
    @property
    def last_use(self) -> int:
        """Larger for one that was launched later."""

KEY: Spec
"""The spec of the key by which compiled code refers to a call's residuals."""

@final
class Site:
    """An operation's place in compiled code. Its `id` is valid while the site is alive.

    A call's site maps `inputs` to `results`, then a key if `keyed`, then a ticket if it `records`.
    One that `replays` takes that ticket first, and repeats its run without a trace. One that is
    `chained` ignores a last operand. A derivative's site maps a key, the call's `witnesses`
    results, and then its own inputs, to its results. With `follows_call` it runs once for each key,
    and frees the residuals if it is the only derivative.

    A site that `reports` never fails in a program, but returns a status last, for `VERDICT`.

    The keys of a `searchable` site are seen by the key finder. Sites with the same 32-bit `name`
    get the same ids in every process.
    """

    def __new__(
        cls,
        op: Op,
        *,
        keyed: bool = False,
        records: bool = False,
        replays: bool = False,
        chained: bool = False,
        witnesses: int = 0,
        follows_call: bool = False,
        searchable: bool = False,
        reports: bool = False,
        name: int | None = None,
    ) -> Self: ...
    def expect_later_pass(self) -> None:
        """Has a derivative leave the residuals to a derivative of itself."""
    @property
    def id(self) -> int: ...
    def note_gathered(self, inputs: Sequence[int]) -> None:
        """Has each run tell a trace that the program has gathered these inputs."""
    def track(self, inputs: Mask) -> None:
        """Tracks further inputs in later runs, for a compiler that learns of them late."""
    def run(self, arrays: Sequence[Array], specs: Sequence[Spec] | None = None) -> list[Array]:
        """Runs the site on the source's arrays, and holds the results to `specs`."""

@final
class Samples:
    """A few elements of each result of a run. They stay on their device until they are compared."""

    def __new__(cls, arrays: Sequence[Array]) -> Self: ...
    def check(self, second: Samples, name: str) -> None:
        """Raises unless `second`, from a recomputation of the function `name`, is the same."""

def set_key_finder(finder: Callable[[bool], bytes | None]) -> None:
    """`finder(is_running)` gives the bytes of all arrays that may be keys, if it can see them."""

NEW_RUN: int
"""The id of a site that marks a new run of a program, where XLA does not number them."""

RELAY: int
"""The id of a site that does nothing, and so only orders its results after its operands."""

VERDICT: int
"""The id of a site that fails if its first operand, a sum of statuses, is not zero."""

STREAM_QUERY: int
"""The id of a site that takes nothing, and returns its CUDA stream's handle as two `uint32`s."""

def xla_handler(platform: Literal["cpu", "cuda"]) -> object:
    """A capsule with the XLA FFI handler. It reads the site's id from the i64 attribute `site`."""

def register_xla_handler(api: int, name: str, platform: str) -> None:
    """Registers the handler with the `XLA_FFI_Api` at an address. "Host" names the CPU."""

class Bindable:
    """A base class whose instances bind as methods, as functions do."""

    def __new__(cls, *_args: object) -> Self: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Any: ...

@final
class Function:
    """The call path of one wrapped function."""

    def __new__(
        cls,
        function: Callable[..., Any],
        name: str,
        source: Framework | None,
        framework: Framework,
        target: Target,
        out: object,
        copy: bool | None,
        ordered: bool = False,
        route: str = "auto",
        sharding: Sharding | None = None,
    ) -> Self: ...
    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`prepare`, the source's `bind`, then `Op.result`."""
    def fusion(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Fusion, list[Array]] | None:
        """The traced body and its operands, for a compiler that binds them later.

        It is `None` where the route is the callback, or `"auto"` and the body cannot be fused.
        """
    def source_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Framework: ...
    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Op, list[Array]]: ...

@final
class Shortcut:
    """What an adapter's part returns from `_shortcut`: its common cases, in Rust."""

def shortcut(name: str, /, **entries: object) -> Shortcut | None:
    """`None` if one of the entry points is. The fields of a struct in `quick/` name them."""

def set_shortcuts(on: bool) -> None:
    """Lets a test compare the shortcuts with the full route."""

@final
class TorchCall:
    """A run that the shortcut has put into torch's graph, as `ctx.call`."""

    @staticmethod
    def forward(ctx: Any, call: TorchCall, /, *arrays: Array) -> tuple[Array, ...]: ...
    @staticmethod
    def backward(ctx: Any, /, *cotangents: Array | None) -> tuple[Array | None, ...]:
        """Calls `ctx.apply_fully` for all but a plain pass."""
    @property
    def op(self) -> Op: ...
    def parts(self) -> tuple[Node, list[tuple[Any, int]]] | None:
        """The node, and each input's storage and address, unless they are released."""
    def release(self) -> None: ...

@final
class DrJitCall:
    """A run that the shortcut has put into Dr.Jit's graph."""

    def take_values(self) -> list[Array]: ...
    def push(self, operation: Any) -> None: ...
    def pull(self, operation: Any) -> None: ...

@final
class DrJit:
    """Works on Dr.Jit's tensors through its C++ API. The adapter has a public twin of each part."""

    @staticmethod
    def connect(
        drjit: object,
        find: Callable[[str], int | None],
        indices: tuple[Callable[..., Any], Callable[..., Any]],
        kinds: Sequence[tuple[type, str, bool]],
        deferring: int,
    ) -> DrJit | None:
        """`None` if a symbol is missing.

        `indices` is Dr.Jit's `collect_indices` and `update_indices`.
        `kinds` has each differentiable type of float tensor, its dtype and whether it is on a GPU.
        """
    def flags(self) -> int: ...
    def pin(self, tensor: Array) -> Array: ...
    def tidy(self) -> None: ...
    def sweep(self) -> None: ...
    def unpin_all(self) -> None: ...
    def branch(self, tensor: Array) -> Array: ...
    def derivative(self, tensor: Array) -> Array | None: ...
    def seed(self, tensor: Array, seed: Array) -> None: ...
    def clear(self, tensors: Sequence[Array]) -> None: ...
    def enqueue(self, tensors: Sequence[Array], upstream: bool) -> None: ...

@final
class Tracked:
    """A value on the engine's tape."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def dtype(self) -> str: ...

@final
class Graph:
    """The engine's tape. It records inside `with`. `name` and each `path` serve in errors."""

    def __new__(cls, name: str) -> Self: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *error: object) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def recording(self) -> bool: ...
    def tracks(self, leaf: object) -> bool: ...
    def flatten(self, value: object, root: str, tracked_only: bool) -> tuple[Tree, list[Any]]: ...
    def watch(self, leaf: object, path: str) -> Tracked | None: ...
    def value(self, tracked: Tracked, path: str) -> Any: ...
    def sweep(
        self,
        reverse: bool,
        inputs: Sequence[tuple[Tracked, str]],
        outputs: Sequence[tuple[Tracked, str]],
        seeds: Sequence[Any],
        last: bool,
    ) -> list[Any]:
        """The inputs' gradients or the outputs' tangents. The `last` sweep empties the tape."""

@final
class Listener:
    """Keeps what `tracing` records on any thread, until `stop`."""

    @property
    def dropped(self) -> int: ...
    def records(self) -> list[dict[str, Any]]: ...
    def stop(self) -> None: ...

def convert(tree: object, target: Framework, copy: bool | None, stream: object = None) -> Any: ...
def set_cuda_ordering(on: bool) -> None: ...
def stats() -> dict[str, int]:
    """Counts what crossgrad still holds.

    The first four counts return to zero once your arrays and graphs are gone and collected.

    | Key | Meaning |
    | --- | --- |
    | `buffers` | Arrays whose memory a framework has from crossgrad. |
    | `nodes` | Differentiated calls whose derivatives can still be taken. |
    | `residuals`, `residual_bytes` | What compiled calls keep for a backward pass. |
    | `graphs`, `graph_bytes` | The CUDA graphs of `route="replay"`, and their memory. |
    | `cuda_allocated` | The bytes of crossgrad's own GPU copies. |
    | `cuda_deferred` | Releases that wait for GPU work. |
    | `cuda_joins`, `cuda_waits` | Running totals of stream joins and of host waits. |
    | `cuda_transfers` | The running total of copies between devices. |

    Examples:
        >>> import crossgrad as cg, jax.numpy as jnp, torch
        >>> before = cg.stats()["nodes"]
        >>> y = cg.wrap("torch", "jax")(jnp.sin)(torch.ones(3, requires_grad=True))
        >>> cg.stats()["nodes"] - before
        1
    """

def set_residual_budget(nbytes: int) -> int:
    """Sets how many bytes of residuals compiled calls may hold, and returns the previous budget.

    The budget covers host and GPU memory together. Until you set it, it is 4 GiB, and the first
    call on a GPU raises it to half of that GPU's memory. Over the budget, the oldest residuals are
    dropped, and a backward pass that needs them runs its body again.

    Examples:
        >>> import crossgrad as cg
        >>> previous = cg.set_residual_budget(2**30)
        >>> cg.set_residual_budget(previous)
        1073741824
    """

def shut_down() -> None: ...
