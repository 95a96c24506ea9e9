"""The step is not XLA-compiled, so on a GPU each of its ops needs a kernel of its own."""

import pytest
import tensorflow as tf
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

from tests.rules.test_step import DRUM, Case
from tfrl.rules.train import Trainer

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="This build has no GPU kernels."),
]


def without_gpu_kernel(function):
    """Ops, with their types, in the function's graph and in those that it calls."""

    def fits(kernel, node):
        return kernel.device_type in ("GPU", "DEFAULT") and all(
            node.attr[rule.name].type in (*rule.allowed_values.list.type, 0)  # 0 for a list.
            for rule in kernel.constraint
        )

    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    return {
        (node.op, *(tf.as_dtype(a.type).name for _, a in sorted(node.attr.items()) if a.type))
        for node in nodes
        if not any(fits(kernel, node) for kernel in get_registered_kernels_for_op(node.op).kernel)
    }


def test_a_missing_kernel_is_noticed():
    text = tf.function(lambda x: tf.strings.as_string(x * x)).get_concrete_function(tf.ones(2))
    assert without_gpu_kernel(text) == {("AsString", "float32")}


@pytest.mark.parametrize("flags", [{}, DRUM | {"loss": "contrastive", "dropout": 0.1}], ids=str)
def test_every_op_has_a_gpu_kernel(flags):
    case = Case(0, **flags)
    assert not without_gpu_kernel(Trainer(case.model, case.config, case.builder, True).step)
