"""One run on a NeuronCore-v2: the memory in use and the cycles spent."""

from collections import Counter
from contextvars import ContextVar

from .rules import Page, require

# Sizes, clocks and bandwidth are from Page.ARCHITECTURE. Two cores share a chip's 820 GB/s.
PARTITIONS = 128
BANK_BYTES = 2048
# Bytes a partition. SBUF has 192 KiB, and we leave 16 for whatever the compiler reserves.
CAPACITY = {"sbuf": 176 << 10, "psum": 8 * BANK_BYTES}

_CLOCK_HZ = {"tensor": 2.8e9, "vector": 1.12e9}
_DMA_BYTES_PER_S = 410e9
_DMA_START_S = 1.3e-6  # nki/deep-dives/nki-dma-bandwidth-guide.rst

running = ContextVar("running")


class Core:
    def __init__(self):
        self.used = Counter()
        self.instructions = 0
        self.cycles = Counter()
        self.busy_s = Counter()

    def spend(self, engine, cycles):
        self.instructions += 1
        self.cycles[engine] += cycles
        self.busy_s[engine] += cycles / _CLOCK_HZ[engine]

    def transfer(self, size):
        self.instructions += 1
        self.busy_s["dma"] += _DMA_START_S + size / _DMA_BYTES_PER_S


class Allocation:
    """On-chip bytes, held while any view of them is. A compiler could free them sooner."""

    def __init__(self, buffer, size):
        self.core, self.buffer = running.get(), buffer
        self.size = -(-size // BANK_BYTES) * BANK_BYTES if buffer == "psum" else size
        self.core.used[buffer] += self.size
        require(
            self.core.used[buffer] <= CAPACITY[buffer],
            f"{buffer} is over capacity",
            Page.ARCHITECTURE,
        )

    def __del__(self):
        self.core.used[self.buffer] -= self.size
