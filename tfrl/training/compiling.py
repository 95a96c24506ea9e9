"""Compiling functions with XLA, so that a program is compiled once for all of a user's commands.

TensorFlow knows a program by its function's name, which has a serial number. `compiled` therefore
names each traced function after its content. `program_cache` keeps the programs between processes.
"""

import copy
import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from tfrl.errors import Error
from tfrl.training import program_cache
from tfrl.training.devices import trim_heap

Function = Callable[..., Any]
Compiler = Callable[[Function], Function]

# These attributes hold serial numbers or names, and mean nothing to XLA.
_NODE_LABELS = ("_gradient_op_type", "_class")
_FUNCTION_LABELS = ("forward_function_name", "backward_function_name")
_TRIM_SECONDS = 0.2
_MAX_MAPPINGS_FILE = Path("/proc/sys/vm/max_map_count")  # Only Linux has it.
_PROGRAM_MAPPINGS = 5000  # All of a small summarizer's programs take about half of this.


def compiled(function: Function) -> Function:
    """Returns the function compiled by XLA, once for each shape of its positional arguments.

    Like a `tf.function`, it takes and returns nested tensors. It has no gradient.
    """
    has_run = threading.Event()

    @tf.function(autograph=False)
    def graph(*arguments: Any) -> Any:
        if tf.config.functions_run_eagerly():  # For debugging.
            return function(*arguments)
        _check_room_for_a_program()
        name, results = _call_by_content(function, arguments)
        program_cache.offer(name)
        has_run.clear()
        threading.Thread(target=_trim_heap_until, args=[has_run], daemon=True).start()
        return results

    def run(*arguments: Any) -> Any:
        try:
            results = graph(*arguments)
        finally:
            has_run.set()
        if tf.executing_eagerly():  # Inside another graph, nothing has run yet.
            program_cache.keep_new()
        return results

    return run


def traced(function: Function) -> Function:
    """Returns the function as a graph without XLA, which is quicker for a few calls."""
    graph: Function = tf.function(function, autograph=False)
    return graph


def _check_room_for_a_program() -> None:
    """Refuses to compile near Linux's limit on memory mappings, at which XLA would crash.

    Each compiled kernel takes some mappings, and TensorFlow never frees a program.
    """
    try:
        limit = int(_MAX_MAPPINGS_FILE.read_text())
        used = Path("/proc/self/maps").read_bytes().count(b"\n")
    except OSError:
        return
    if used + _PROGRAM_MAPPINGS > limit:
        raise Error(
            "This process has no room for another compiled model, because TensorFlow never frees"
            " one. Go on in a new process, or raise Linux's vm.max_map_count."
        )


def _trim_heap_until(has_run: threading.Event) -> None:
    """Keeps the memory that the compiler frees from adding to a program's first peak.

    That memory is in gaps which the program's scratch space cannot use. One call both compiles and
    runs the program, so only another thread can act between the two.
    """
    while not has_run.wait(_TRIM_SECONDS):
        trim_heap()


def _call_by_content(function: Function, arguments: tuple[Any, ...]) -> tuple[str, Any]:
    """Adds a compiled call to the graph that is being traced. Returns its name and its results."""

    def of_tensors(*tensors: tf.Tensor) -> Any:
        return function(*_with_tensors(arguments, tensors))

    inputs = _tensors(arguments)
    xla = tf.function(of_tensors, jit_compile=True, autograph=False)
    concrete = xla.get_concrete_function(*(tf.TensorSpec(x.shape, x.dtype) for x in inputs))
    callees = {each.signature.name: each for each in concrete.graph.as_graph_def().library.function}
    name = _register(concrete.function_def, callees, program_cache.PREFIX)

    graph, attribute = tf.compat.v1.get_default_graph(), tf.compat.v1.AttrValue
    inputs += concrete.captured_inputs  # Such as the handles of variables.
    dtypes = [x.dtype for x in concrete.outputs]
    attributes = {
        "f": attribute(func={"name": name}),
        "Tin": attribute(list={"type": [x.dtype.as_datatype_enum for x in inputs]}),
        "Tout": attribute(list={"type": [dtype.as_datatype_enum for dtype in dtypes]}),
        "_XlaMustCompile": attribute(b=True),
    }
    call = graph.create_op("StatefulPartitionedCall", inputs, dtypes, attrs=attributes)
    for output, original in zip(call.outputs, concrete.outputs, strict=True):
        output.set_shape(original.shape)
    return name, _with_tensors(concrete.structured_outputs, call.outputs)


def _tensors(structure: Any) -> list[tf.Tensor]:
    return [x for x in tf.nest.flatten(structure) if isinstance(x, tf.Tensor)]


def _with_tensors(structure: Any, tensors: Sequence[tf.Tensor]) -> Any:
    """Returns the structure with these tensors in place of its own. Other leaves stay."""
    rest = iter(tensors)
    return tf.nest.map_structure(lambda x: next(rest) if isinstance(x, tf.Tensor) else x, structure)


def _register(original: Any, callees: Mapping[str, Any], prefix: str = "part_") -> str:
    """Gives TensorFlow a copy of a `FunctionDef`, named by its content, and returns that name.

    It does the same for those of `callees` that the function calls. Any others have such names.
    """
    function = copy.deepcopy(original)
    _number_nodes(function)
    for node in function.node_def:
        for value in node.attr.values():
            for callee in [value.func] if value.HasField("func") else value.list.func:
                if callee.name in callees:
                    callee.name = _register(callees[callee.name], callees)
    function.signature.name = ""
    digest = hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()
    function.signature.name = prefix + digest[:32]
    context.context().add_function_def(function)  # The public API cannot choose a name.
    return str(function.signature.name)


def _number_nodes(function: Any) -> None:
    """Names a `FunctionDef`'s arguments, nodes and results by their positions."""
    signature, names = function.signature, {}
    for number, part in enumerate([*signature.input_arg, *function.node_def]):
        names[part.name] = f"n{number}"
        part.name = names[part.name]

    def renamed(reference: str) -> str:  # It is like "x", "node:output:0" or "^node".
        mark = "^" if reference.startswith("^") else ""
        name, colon, output = reference.removeprefix("^").partition(":")
        return mark + names[name] + colon + output

    for node in function.node_def:
        inputs = [renamed(reference) for reference in node.input]
        controls = sorted(x for x in inputs if x.startswith("^"))
        node.input[:] = [*(x for x in inputs if not x.startswith("^")), *controls]
        node.ClearField("experimental_debug_info")
        _drop(node.attr, _NODE_LABELS)
    results = [renamed(function.ret[output.name]) for output in signature.output_arg]
    function.ret.clear()
    for number, output in enumerate(signature.output_arg):
        output.name = f"result{number}"
        function.ret[output.name] = results[number]
    signature.control_output[:] = sorted(names[node] for node in function.control_ret.values())
    function.control_ret.clear()
    function.control_ret.update({node: node for node in signature.control_output})
    _drop(function.attr, _FUNCTION_LABELS)
    for argument in function.arg_attr.values():
        _drop(argument.attr, ["_user_specified_name"])


def _drop(attributes: Any, keys: Sequence[str]) -> None:
    for key in keys:
        if key in attributes:
            del attributes[key]
