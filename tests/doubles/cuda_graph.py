"""Stands in for `torch.cuda`'s graphs on a CPU, underneath the library's real `CudaGraph`."""

import contextlib
import weakref
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fa_models.modeling_common.kernels import dispatch
from fa_models.modeling_common.step import cuda_graph, stepper
from fa_models.modeling_common.support import torch_internals

aten = torch.ops.aten
READS_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def storages(values):
    return {x.untyped_storage().data_ptr() for x in tree_leaves(values) if torch.is_tensor(x)}


class Capture(TorchDispatchMode):
    """Notes operators. Like a real capture it leaves memory as it was, and its results hold rubbish until a replay."""

    def __init__(self, graph):
        super().__init__()
        self.graph, self.overwritten = graph, []

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or torch.compile would step aside, as it doesn't for a real capture

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is not aten.index.Tensor and READS_THE_HOST.intersection(func.tags):
            raise RuntimeError(f"{func}: operation not permitted when stream is capturing")
        if func._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = func(*args, **kwargs)
        is_new = bool(storages(result) - storages((args, kwargs)))
        if is_new or func._schema.is_mutable:
            # Aliases, since a graph holds addresses, and doesn't follow a parameter that is re-pointed.
            args = [x.detach() if torch.is_tensor(x) else x for x in args]
            self.graph.nodes.append((func, args, kwargs, tree_leaves(result) if is_new else []))
        return result

    def undo(self):
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)
        for *_, results in self.graph.nodes:
            for result in results:
                result.fill_(torch.nan if result.is_floating_point() else 1)


@contextlib.contextmanager
def installed():
    """Makes `generate` treat a CPU model as one on a GPU. Yields counts, the live graphs, and a switch to fail."""
    log = SimpleNamespace(captures=0, replays=0, alive=weakref.WeakSet(), fails=False, generator=mock.Mock())

    class Graph:
        def __init__(self):
            self.nodes = []
            log.alive.add(self)

        def replay(self):
            log.replays += 1
            for func, args, kwargs, results in self.nodes:
                for recorded, fresh in zip(results, tree_leaves(func(*args, **kwargs)), strict=False):
                    recorded.copy_(fresh)

    @contextlib.contextmanager
    def capturing(graph, **_):
        log.captures += 1
        capture = Capture(graph)
        try:
            with capture:
                yield
        finally:
            capture.undo()
        if log.fails:
            raise RuntimeError("operation failed due to a previous error during capture")

    cuda = SimpleNamespace(
        CUDAGraph=Graph,
        Stream=lambda device: SimpleNamespace(device=torch.device("cuda", 0)),
        device=contextlib.nullcontext,
        stream=contextlib.nullcontext,
        graph=capturing,
        default_generators=[log.generator],
    )
    fake_torch = SimpleNamespace(cuda=cuda)
    with (
        mock.patch.object(cuda_graph, "torch", fake_torch),
        mock.patch.object(stepper, "recorder_for", lambda *_: stepper.CUDA_GRAPH),
        mock.patch.object(torch_internals, "clear_cublas_workspaces"),
        mock.patch.object(
            dispatch, "kernels_for", lambda *_: None
        ),  # a GPU runs torch's operators, not the native kernels
    ):
        yield log
