"""A capture and the rest of the process leave each other alone."""

import gc

import pytest
import torch

from fa_models.modeling_common.step.cuda_graph import CudaGraph
from tests.doubles import cuda_graph as graph_double

GPU = torch.device("cuda", 0)


def test_a_failed_capture_gives_up_its_pool_and_the_generator():
    with graph_double.installed() as graphs:
        graphs.fails = True
        with pytest.raises(RuntimeError, match="during capture"):
            CudaGraph(lambda: torch.ones(2), torch.device("cpu"))
    assert graphs.abandon_pool.call_count == graphs.generator.graphsafe_set_state.call_count == 1 and gc.isenabled()


def test_a_capture_that_runs_out_of_memory_is_repeated_once_cached_memory_is_given_back():
    def step():
        if graphs.capturing and not graphs.empty_cache.called:
            raise torch.OutOfMemoryError
        return torch.ones(2)

    with graph_double.installed() as graphs:
        assert CudaGraph(step, torch.device("cpu")).output.tolist() == [1, 1] and graphs.captures == 2


@pytest.mark.gpu
@pytest.mark.parametrize("spoil", [torch.cuda.synchronize, lambda: torch.ones(1, device=GPU).item()])
def test_after_a_failed_capture_sampling_freeing_and_capturing_go_on(spoil):
    def step():
        held = torch.ones(2**28, device=GPU)
        spoil()
        return held

    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    torch.manual_seed(0)
    expected, before = torch.rand(4, device=GPU), reserved()
    torch.manual_seed(0)
    with pytest.raises(RuntimeError):
        CudaGraph(step, GPU)
    assert torch.equal(torch.rand(4, device=GPU), expected)
    assert reserved() < before + 2**29
    assert torch.equal(CudaGraph(lambda: expected * 2, GPU).output, expected * 2)


def long_product():
    """cuBLAS splits so long a sum, and keeps the parts in its workspace."""
    left, right = torch.randn(2, 32, 2**17, dtype=torch.bfloat16, device=GPU)
    return lambda: left @ right.T


def assert_replay_writes_to_no_freed_memory(graph):
    others = [torch.zeros(size, dtype=torch.uint8, device=GPU) for size in (2**25, 2**23, 2**20) * 4]
    graph.replay()
    assert not any(x.any() for x in others)


@pytest.mark.gpu
def test_someone_elses_graph_keeps_its_cublas_workspace():
    product, theirs, stream = long_product(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        product()
    with torch.cuda.graph(theirs, stream=stream):
        product()
    CudaGraph(product, GPU)
    with torch.cuda.stream(stream):
        assert_replay_writes_to_no_freed_memory(theirs)


@pytest.mark.gpu
def test_our_graph_outlives_another_of_ours_and_the_clearing_of_every_workspace():
    product = long_product()
    graphs = [CudaGraph(product, GPU) for _ in range(2)]
    del graphs[0]
    torch._C._cuda_clearCublasWorkspaces()  # as Inductor does around its own captures
    torch.cuda.empty_cache()
    assert_replay_writes_to_no_freed_memory(graphs[0])
    assert torch.equal(graphs[0].output, product())
