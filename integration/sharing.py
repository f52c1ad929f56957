"""A workload that shares GPU memory when it is told to.

It prints `ready`, then answers each line on standard input with `ok` and the sum of a tensor.
`share tensor` first passes a tensor to another process, `share handle` exports an allocation as a
descriptor and imports it again, and `unshare` undoes either.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

ALLOCATION_BYTES = 8 << 20
DESCRIPTOR_HANDLE = 1


def hold(connection: Connection) -> None:
    tensor = connection.recv()
    connection.send(float(tensor.sum()))
    connection.recv()


def share_tensor() -> Callable[[], None]:
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    worker = context.Process(target=hold, args=(theirs,))
    worker.start()
    # Large enough for a block of its own, which PyTorch can then free.
    tensors = [torch.ones(16 << 20, device="cuda")]
    ours.send(tensors[0])
    assert ours.recv() == len(tensors[0])

    def undo() -> None:
        ours.send(None)
        worker.join()
        tensors.clear()
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()

    return undo


def share_handle() -> Callable[[], None]:
    driver = ctypes.CDLL("libcuda.so.1")
    # Pinned memory on device 0 that may be exported.
    properties = struct.pack("iiii16x", 1, DESCRIPTOR_HANDLE, 1, 0)
    own, imported, descriptor, no_flags = ctypes.c_uint64(), ctypes.c_uint64(), ctypes.c_int(), ctypes.c_uint64()
    assert driver.cuMemCreate(ctypes.byref(own), ctypes.c_size_t(ALLOCATION_BYTES), properties, no_flags) == 0
    assert driver.cuMemExportToShareableHandle(ctypes.byref(descriptor), own, DESCRIPTOR_HANDLE, no_flags) == 0
    handle = ctypes.c_void_p(descriptor.value)
    assert driver.cuMemImportFromShareableHandle(ctypes.byref(imported), handle, DESCRIPTOR_HANDLE) == 0
    os.close(descriptor.value)

    def undo() -> None:
        assert driver.cuMemRelease(imported) == 0 and driver.cuMemRelease(own) == 0

    return undo


def main() -> None:
    tensor = torch.randint(100, (1 << 20,), device="cuda")
    undos: list[Callable[[], None]] = []
    print("ready", flush=True)
    for line in sys.stdin:
        match line.split():
            case ["share", "tensor"]:
                undos.append(share_tensor())
            case ["share", "handle"]:
                undos.append(share_handle())
            case ["unshare"]:
                undos.pop()()
        print("ok", int(tensor.sum()), flush=True)


if __name__ == "__main__":
    main()
