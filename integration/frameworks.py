"""Workloads that use a GPU as real programs do. The argument names one of them.

It prints `ready`, then answers each line on standard input by doing its computation again: with `ok`
and the result's hash if every bit is as it was the first time, and otherwise with `corrupt`.
"""

import hashlib
import itertools
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

Computation = Callable[[], bytes]
WIDTH = 4096


def build_network(layers: int = 4) -> tuple[Any, Any]:
    import torch

    torch.manual_seed(0)
    parts = [part for _ in range(layers) for part in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU())]
    return torch.nn.Sequential(*parts).to("cuda", torch.bfloat16), torch.randn(256, WIDTH).to("cuda", torch.bfloat16)


def bytes_of(tensor: Any) -> bytes:
    return bytes(tensor.detach().float().cpu().numpy().tobytes())


def graphs() -> Computation:
    """A compiled network, and a captured graph that has its own pool."""
    import torch

    torch.set_grad_enabled(False)
    network, batch = build_network()
    compiled, graph = torch.compile(network), torch.cuda.CUDAGraph()
    network(batch)
    with torch.cuda.graph(graph):
        output = network(batch.repeat(16, 1))[:256]

    def compute() -> bytes:
        # Memory that is freed must stay until the work that is queued for it has ended.
        doomed = torch.empty(64 << 20, device="cuda")
        torch.cuda._sleep(200_000_000)
        doomed.fill_(1)
        del doomed
        torch.cuda.empty_cache()
        output.zero_()
        graph.replay()
        return bytes_of(output) + bytes_of(compiled(batch))

    return compute


def start_during_checkpoint() -> None:
    import contextlib
    import ctypes
    from pathlib import Path

    def is_toggle(command: Path) -> bool:
        with contextlib.suppress(OSError):
            return b"--toggle" in command.read_bytes()
        return False

    driver = ctypes.CDLL("libcuda.so.1")
    while not any(map(is_toggle, Path("/proc").glob("[0-9]*/cmdline"))):
        time.sleep(0.05)
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0) == 0
    threading.Event().wait()


def late() -> Computation:
    """A second process starts on the GPU once runsc has listed the first, whose queued work holds the lock up."""
    import torch

    process = torch.multiprocessing.get_context("spawn").Process(target=start_during_checkpoint, daemon=True)
    process.start()
    network, batch = build_network()
    calls = itertools.count()

    def compute() -> bytes:
        assert process.is_alive()
        result = bytes_of(network(batch))
        # Only in the check before the checkpoint. A restored process is not preempted, so there it can fault the GPU.
        if next(calls) == 1:
            torch.cuda._sleep(10_000_000_000)
        return result

    return compute


def training() -> Computation:
    """Threads that train from the same start again and again, and never pause."""
    import copy

    import torch

    start, batch = build_network(2)
    results: list[list[bytes]] = [[], [], []]

    def train(own: list[bytes]) -> None:
        with torch.cuda.stream(torch.cuda.Stream()):
            while True:
                network = copy.deepcopy(start)
                optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
                for _ in range(8):
                    optimizer.zero_grad()
                    network(batch).square().mean().backward()
                    optimizer.step()
                own.append(hashlib.sha256(bytes_of(network(batch))).digest())
                if len(own) % 16 == 0:
                    torch.cuda.empty_cache()

    torch.cuda.synchronize()
    threads = [threading.Thread(target=train, args=(own,), daemon=True) for own in results]
    for thread in threads:
        thread.start()

    def compute() -> bytes:
        for thread, own, count in [(thread, own, len(own)) for thread, own in zip(threads, results)]:
            while len(own) < count + 2:
                assert thread.is_alive()
                time.sleep(0.005)
        return b"".join(sorted({result for own in results for result in own[:]}))

    return compute


def nccl() -> Computation:
    import torch
    import torch.distributed

    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    network, batch = build_network()

    def compute() -> bytes:
        output = network(batch).detach()
        torch.distributed.all_reduce(output)
        gathered = torch.empty_like(output)
        torch.distributed.all_gather_into_tensor(gathered, output)
        return bytes_of(gathered)

    return compute


def jax() -> Computation:
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.05"
    import jax

    weights = jax.random.normal(jax.random.key(0), (8, WIDTH, WIDTH))
    assert weights.device.platform == "gpu"
    product = jax.jit(lambda all: jax.numpy.tanh(all[:, :64] @ all).sum(0))
    return lambda: bytes(product(weights).tobytes())


def cupy() -> Computation:
    import cupy

    numbers = cupy.sin(cupy.arange(1 << 27, dtype=cupy.float64))
    return lambda: bytes((numbers * 3).view(cupy.int64).reshape(1024, -1).sum(1).get().tobytes())


def full() -> Computation:
    """It leaves a twentieth of the GPU free. Most of the rest repeats, so that the snapshot is small."""
    import torch

    torch.manual_seed(0)
    pattern = torch.randint(1 << 62, (1 << 25,), device="cuda")
    blocks = [pattern + number for number in range(8)]
    while (room := torch.cuda.mem_get_info())[0] > room[1] // 20:
        blocks.append(blocks[len(blocks) % 8].clone())
    return lambda: str([int(block.sum()) for block in blocks]).encode()


def zeros() -> Computation:
    import torch

    cache, pinned = torch.zeros(1 << 29, dtype=torch.int64, device="cuda"), torch.zeros(1 << 28, pin_memory=True)
    pinned[:: 1 << 24] = 7
    return lambda: str([int(cache.count_nonzero()), int(pinned.to("cuda", non_blocking=True).sum())]).encode()


def frees() -> Computation:
    """What a program can see of freeing: whether it waits for the GPU, and what the pool then says."""
    import ctypes

    import torch

    driver = ctypes.CDLL("libcuda.so.1")

    def has_waited(size: int) -> bool:
        address = ctypes.c_uint64()
        assert driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size)) == 0
        torch.cuda._sleep(400_000_000)
        assert driver.cuMemFree_v2(address) == 0
        return bool(torch.cuda.current_stream().query())

    def compute() -> bytes:
        kept = torch.ones(32 << 20, device="cuda")
        seen: list[int] = [has_waited(size) for size in (100, 1 << 20, 3 << 20, 32 << 20)]
        doomed = torch.empty(64 << 20, device="cuda")
        torch.cuda._sleep(400_000_000)
        doomed.fill_(1)
        del doomed
        seen += [torch.cuda.current_stream().query(), torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()]
        print(seen, file=sys.stderr)
        return str([*seen, int(kept.sum())]).encode()

    return compute


def work(connection: Any) -> None:
    """It adds one to the tensors that it has been sent, and passes its own back, behind slow work."""
    import torch

    tensors = connection.recv()
    while True:
        late = pickle.loads(connection.recv())
        for tensor in [*tensors, late]:
            tensor += 1
        answer = torch.zeros(1000, device="cuda")
        torch.cuda._sleep(200_000_000)
        answer += late[0]
        connection.send(answer)


def workers() -> Computation:
    """Tensors that `torch.multiprocessing` has shared, and one whose handle is opened only the next time."""
    from multiprocessing.reduction import ForkingPickler

    import torch

    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=work, args=(theirs,), daemon=True).start()
    torch.manual_seed(0)
    tensors = [torch.randint(1000, (size,), device="cuda") for size in (10, 1 << 19, 1 << 23)]
    ours.send(tensors)
    late, pinned = torch.zeros(1 << 22, device="cuda"), torch.ones(1 << 20, pin_memory=True)
    handles = [bytes(ForkingPickler.dumps(late))]

    def read_pinned() -> None:
        while pinned[0] == 1:
            time.sleep(0.01)
        os.abort()

    threading.Thread(target=read_pinned, daemon=True).start()

    def compute() -> bytes:
        torch.cuda.synchronize()
        ours.send(handles.pop())
        # Only the answer's event makes this wait for the worker.
        seen = [ours.recv().clone(), late.clone(), *(tensor.clone() for tensor in tensors)]
        for tensor in [*tensors, late]:
            tensor -= 1
        assert int(seen[0].sum()) == 1000 and int(seen[1].sum()) == len(late)
        handles.append(bytes(ForkingPickler.dumps(late)))
        return b"".join(map(bytes_of, seen))

    return compute


def reduce_on(rank: int) -> Computation:
    import torch
    import torch.distributed

    torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl", init_method="file:///dev/shm/ranks", rank=rank, world_size=2)
    network, batch = build_network()

    def compute() -> bytes:
        output = network(batch + rank).detach()
        torch.distributed.all_reduce(output)
        return bytes_of(output)

    return compute


def second_rank(connection: Any) -> None:
    compute = reduce_on(1)
    while connection.recv():
        connection.send(compute())


def ranks() -> Computation:
    """It needs two GPUs."""
    import torch

    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=second_rank, args=(theirs,), daemon=True).start()
    first_rank = reduce_on(0)

    def compute() -> bytes:
        ours.send(True)
        return first_rank() + bytes(ours.recv())

    return compute


def main() -> None:
    known = (graphs, late, training, nccl, jax, cupy, full, zeros, frees, workers, ranks)
    compute = {each.__name__: each for each in known}[sys.argv[1]]()
    expected = compute()
    print("ready", flush=True)
    for _ in sys.stdin:
        print("ok" if compute() == expected else "corrupt", hashlib.sha256(expected).hexdigest(), flush=True)


if __name__ == "__main__":
    main()
