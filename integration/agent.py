"""The agent workload: an interpreter of about 366 MiB, with a large dict among it.

It prints `ready`, then answers each line on standard input. `step` adds 1 MiB of memory and a file
of 1 MiB, and changes 50 entries of the dict. `ping` touches next to nothing, `result` looks 50
entries up, and `check` reads everything. Each answer is `ok` and a number.
"""

import os
import random
import sys
import zlib
from pathlib import Path

ENTRIES = 1_300_000
MIB = 1 << 20

table = {number: f"{random.getrandbits(128):x}" for number in range(ENTRIES)}
blocks = [os.urandom(MIB) for _ in range(140)]
files: list[Path] = []


def step() -> int:
    blocks.append(os.urandom(MIB))
    files.append(Path(f"/step-{len(files)}"))
    files[-1].write_bytes(os.urandom(MIB))
    for number in random.sample(range(ENTRIES), 50):
        table[number] = f"{random.getrandbits(128):x}"
    return len(files)


def result() -> int:
    return zlib.crc32("".join(table[number] for number in range(0, ENTRIES, ENTRIES // 50)).encode())


def check() -> int:
    sums = [zlib.crc32(block) for block in blocks] + [zlib.crc32(file.read_bytes()) for file in files]
    return zlib.crc32(repr((sums, hash(tuple(table.values())))).encode())


commands = {"step": step, "result": result, "check": check, "ping": os.getpid}
print("ready", flush=True)
for line in sys.stdin:
    print("ok", commands[line.strip()](), flush=True)
