"""Workloads that use a GPU as real programs do. The argument names one of them.

It prints `ready`, then answers each line on standard input by doing its computation again: with `ok`
and the result's hash if every bit is as it was the first time, and otherwise with `corrupt`.
"""

import hashlib
import os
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


def main() -> None:
    compute = {each.__name__: each for each in (graphs, training, nccl, jax, cupy, full)}[sys.argv[1]]()
    expected = compute()
    print("ready", flush=True)
    for _ in sys.stdin:
        print("ok" if compute() == expected else "corrupt", hashlib.sha256(expected).hexdigest(), flush=True)


if __name__ == "__main__":
    main()
