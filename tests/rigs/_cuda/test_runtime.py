"""The pretended runtime: streams, memory, several GPUs, limits and timing."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.rigs import cuda as rig
from tests.rigs._cuda.snippets import kernel

POISON = 0xDB


def store(cupy, address, value=7, threads=1, grid=(1,)):
    snippet = kernel(cupy, "char* out, char value", "out[0] = value;")
    snippet(grid, (threads,), (np.uint64(address), np.int8(value)))


def pinned(cupy, size):
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size)


def test_new_memory_holds_poison(cupy):
    for _ in range(2):
        on_gpu, on_host = cupy.empty(5, np.uint8), pinned(cupy, 5)
        assert on_gpu.get().tolist() == on_host.tolist() == [POISON] * 5
        on_gpu.fill(0)
        on_host.fill(0)
        del on_gpu, on_host


def test_work_runs_only_as_far_as_something_waits(cupy):
    host, stream = pinned(cupy, 2), cupy.cuda.Stream(non_blocking=True)
    with stream:
        store(cupy, host.ctypes.data)
        halfway = stream.record()
        store(cupy, host.ctypes.data + 1)
    assert not halfway.done
    assert host.tolist() == [POISON, POISON]
    halfway.synchronize()
    assert host.tolist() == [7, POISON]
    stream.synchronize()
    assert host.tolist() == [7, 7]


def test_a_copy_reads_pinned_memory_late(cupy):
    host, on_gpu = pinned(cupy, 1), cupy.empty(1, np.uint8)
    host[0] = 1
    on_gpu.data.copy_from_host_async(host.ctypes.data, 1)
    host[0] = 2
    assert on_gpu.get() == 2


@pytest.mark.parametrize(
    ("non_blocking", "waits", "seen"), [(True, False, POISON), (True, True, 7), (False, False, 7)]
)
def test_a_stream_sees_another_only_if_it_waits(cupy, non_blocking, waits, seen):
    out = cupy.empty(1, np.uint8)
    with cupy.cuda.Stream(non_blocking=non_blocking) as stream:
        store(cupy, out.data.ptr)
    if waits:
        cupy.cuda.Stream.null.wait_event(stream.record())
    assert out.get() == seen
    stream.synchronize()


def test_freed_memory_and_pageable_memory_are_out_of_reach(cupy):
    host = np.zeros(1, np.uint8)
    for address in (cupy.empty(1, np.uint8).data.ptr, host.ctypes.data):
        store(cupy, address)
        with pytest.raises(RuntimeError, match="nothing is allocated"):
            cupy.cuda.Device().synchronize()


def test_a_copy_past_an_allocation_is_refused(cupy):
    with pytest.raises(RuntimeError, match="a copy passes an allocation"):
        cupy.empty(4, np.uint8).data.copy_from_host(np.zeros(5, np.uint8).ctypes.data, 5)


def test_each_thread_has_its_own_current_gpu(cupy):
    with cupy.cuda.Device(1), ThreadPoolExecutor(1) as pool:
        assert cupy.empty(1).device.id == 1
        assert pool.submit(lambda: cupy.empty(1).device.id).result() == 0


def test_another_gpus_memory_and_streams_are_out_of_reach(cupy):
    with cupy.cuda.Device(1):
        out, stream = cupy.empty(1, np.uint8), cupy.cuda.Stream()
    store(cupy, out.data.ptr)
    with pytest.raises(RuntimeError, match="GPU 0 used memory of GPU 1"):
        cupy.cuda.Device().synchronize()
    with pytest.raises(ValueError, match="Peer access is unavailable"):
        out + 1
    with pytest.raises(RuntimeError, match="the stream is on another GPU"):
        kernel(cupy, "", "")((1,), (1,), (), stream=stream)


def test_memory_outlives_its_work_when_freed_from_another_gpu(cupy):
    with cupy.cuda.Device(1):
        ones = cupy.asarray(np.ones(3))
        twos = ones + ones
    del ones
    cupy.cuda.Device(0).synchronize()
    assert twos.get().tolist() == [2, 2, 2]


def test_a_new_process_has_the_gpus_that_are_visible(cupy):
    code = "from cupy.cuda import runtime; print(runtime.getDeviceProperties(0)['name'].decode())"
    variables = os.environ | rig.environment() | {"CUDA_VISIBLE_DEVICES": "3"}
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True)
    assert done.stdout == b"Stand-in GPU 3\n", done.stderr


def test_the_gpus_vanish_after_a_test(monkeypatch):
    with monkeypatch.context() as patch:
        runtime = rig.pretend(patch).cuda.runtime
        assert runtime.getDeviceCount() == 2
    with pytest.raises(runtime.CUDARuntimeError):
        runtime.getDeviceCount()


@pytest.mark.parametrize(("limits", "kib"), [({}, 227), ({"block_shared_bytes": 64 << 10}, 64)])
def test_large_shared_memory_must_be_asked_for_and_has_a_limit(monkeypatch, limits, kib):
    cupy, most = rig.pretend(monkeypatch, **limits), kib << 10
    assert cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"] == most
    snippet = kernel(cupy, "", f"// Not shared with other tests: {kib}")
    with pytest.raises(RuntimeError, match="allowed less shared memory"):
        snippet((1,), (1,), (), shared_mem=(48 << 10) + 1)
    with pytest.raises(RuntimeError, match="the GPU has less shared memory"):
        snippet.max_dynamic_shared_size_bytes = most + 1
    snippet.max_dynamic_shared_size_bytes = most
    snippet((1,), (1,), (), shared_mem=most)


@pytest.mark.parametrize(("grid", "threads"), [((1,), 1025), ((1, 1 << 16), 1)])
def test_a_bad_launch_shape_is_refused(cupy, grid, threads):
    with pytest.raises(RuntimeError, match=r"bad (grid|block) size"):
        store(cupy, 0, threads=threads, grid=grid)


def test_launch_bounds_are_kept(cupy):
    code = 'extern "C" __global__ __launch_bounds__(64) void bounded() {}'
    with pytest.raises(RuntimeError, match="bad block size"):
        cupy.RawKernel(code, "bounded")((1,), (65,), ())


@pytest.mark.parametrize(
    ("threads", "kib", "blocks"),
    [(32, 0, 32), (1024, 0, 2), (128, 37, 6), (128, 38, 5), (1, 49, 0)],
)
def test_occupancy(cupy, threads, kib, blocks):
    function, driver = kernel(cupy, "", "").kernel, cupy.cuda.driver
    assert cupy.cuda.Device().attributes["MultiProcessorCount"] == 2
    got = driver.occupancyMaxActiveBlocksPerMultiprocessor(function.ptr, threads, kib << 10)
    assert got == blocks


def test_events_time_the_work_between_them(cupy):
    out, stream = cupy.empty(1, np.uint8), cupy.cuda.get_current_stream()
    events = [stream.record(cupy.cuda.Event())]
    for threads in (10, 30):
        store(cupy, out.data.ptr, threads=threads)
        events.append(stream.record(cupy.cuda.Event()))
    with pytest.raises(RuntimeError, match="nothing has waited"):
        cupy.cuda.get_elapsed_time(*events[:2])
    stream.synchronize()
    short, long = map(cupy.cuda.get_elapsed_time, events, events[1:])
    assert short > 0
    assert long == pytest.approx(3 * short)


def test_launches_are_counted(cupy):
    out, before = cupy.empty(1, np.uint8), rig.launch_count()
    store(cupy, out.data.ptr)
    out += 1
    assert rig.launch_count() == before + 2
