"""Tests as people write them for a GPU. test_card.py runs them under `--dsconform-card`."""

import ctypes
import subprocess
import threading

import pytest
import torch
from kernels import add, gather_by_address
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def added(x, y):
    out = torch.empty_like(x)
    add[(-(-len(x) // 128),)](x, y, out, len(x), 128)
    return out


def test_the_gpu_describes_itself():
    assert (torch.cuda.get_device_name(), torch.cuda.get_device_capability()) == ("NVIDIA H100 80GB HBM3", (9, 0))
    assert torch.cuda.get_device_properties(0).multi_processor_count == 132
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert (torch.cuda.device_count(), torch.cuda.mem_get_info()[1]) == (1, 80 << 30)


def test_tensors_know_their_device():
    x = torch.arange(3.0, device="cuda")
    assert x.is_cuda and x.cpu().is_cpu and x.cpu().data_ptr() != x.data_ptr()
    assert torch.empty(3, device="cuda").isnan().all()
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with torch.device("cuda"):
        assert torch.nonzero(torch.tensor([0, 4])).tolist() == [[1]]


def test_streams_events_and_pinned_memory():
    stream, done = torch.cuda.Stream(), torch.cuda.Event()
    with torch.cuda.stream(stream):
        x = torch.ones(300).pin_memory().to("cuda", non_blocking=True)
        out = added(x, x)
        done.record()
    done.synchronize()
    assert out.sum().item() == 600


def test_generators_repeat_and_advance():
    generator = torch.Generator("cuda").manual_seed(3)
    first, second = (torch.randn(8, device="cuda", generator=generator) for _ in range(2))
    assert not first.equal(second) and first.equal(torch.randn(8, device="cuda", generator=generator.manual_seed(3)))


def test_a_graph_replays_kernels_and_operators():
    x, graph = torch.zeros(200, device="cuda"), torch.cuda.CUDAGraph()
    added(x, x)
    with torch.cuda.graph(graph):
        x += 1
        total = added(x * 2, x).sum()
    assert x[0].item() == 0
    graph.replay()
    graph.replay()
    assert total.item() == 200 * 6


def test_custom_operators_autograd_and_threads():
    operator = torch.library.custom_op(
        "own::add", added, mutates_args=(), device_types="cuda", schema="(Tensor x, Tensor y) -> Tensor"
    )
    x, results = torch.ones(5, device="cuda", requires_grad=True), []
    (x * x).sum().backward()
    thread = threading.Thread(target=lambda: results.append(operator(x.detach(), x.grad)))
    thread.start()
    thread.join()
    assert results[0].tolist() == [3] * 5


def test_a_table_of_raw_addresses():
    rows, out = [torch.full((4,), own, device="cuda") for own in (7.0, 8.0)], torch.empty(2, device="cuda")
    gather_by_address[(2,)](torch.tensor([own.data_ptr() for own in rows], device="cuda"), out)
    assert out.tolist() == [7, 8]


@gluon.jit
def copy_tile(source, target):
    tile = gl.allocate_shared_memory(source.dtype, source.block_type.shape, source.layout)
    barrier = gl.allocate_shared_memory(gl.int64, [1], gl.nvidia.hopper.mbarrier.MBarrierLayout())
    gl.nvidia.hopper.mbarrier.init(barrier, count=1)
    gl.nvidia.hopper.mbarrier.expect(barrier, source.block_type.nbytes)
    gl.nvidia.hopper.tma.async_copy_global_to_shared(source, [0, 0], barrier, tile)
    gl.nvidia.hopper.mbarrier.wait(barrier, 0)
    gl.nvidia.hopper.tma.async_copy_shared_to_global(target, [0, 0], tile)
    gl.nvidia.hopper.tma.store_wait(0)


def test_gluon_with_tensor_maps():
    x = torch.randn(16, 64, device="cuda").bfloat16()
    out, layout = torch.empty_like(x), gl.NVMMASharedLayout.get_default_for([16, 64], gl.bfloat16)
    copy_tile[(1,)](*(gluon.nvidia.hopper.TensorDescriptor.from_tensor(own, [16, 64], layout) for own in (x, out)))
    assert out.equal(x)


def test_a_library_with_its_own_launcher(tmp_path):
    library = tmp_path / "scale.so"
    source = __file__.replace("sound.py", "scale.cu")
    subprocess.run(["nvcc", "-arch=sm_90", "-shared", "-Xcompiler=-fPIC", source, "-o", library], check=True)
    x = torch.ones(100, device="cuda")
    assert ctypes.CDLL(library).scale_on_gpu(ctypes.c_void_p(x.data_ptr()), 100) == 0
    assert x.tolist() == [3] * 100
