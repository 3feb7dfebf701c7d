"""A pool and a graph as a framework has them, made with the calls of pool.cu, on either device."""

import ctypes
import os
import struct
from ctypes import byref, c_size_t, c_void_p

import cases
from _instrument.frameworks import bridge

library = ctypes.CDLL(os.environ["POOL_LIBRARY"])
segment, stream = c_void_p(), c_void_p()
library.start(byref(segment), c_size_t(1 << 20), byref(stream))
BYTES = 101 * 4


class Tensor(c_void_p):
    def __init__(self, offset):
        super().__init__(segment.value + offset)
        bridge.change(bridge.Change.ALLOCATE, self.value, BYTES, stream)

    def free(self):
        bridge.change(bridge.Change.FREE, self.value, BYTES, stream)


def filled(offset):
    tensor = Tensor(offset)
    library.put(tensor, bytes(BYTES), BYTES)
    return tensor


def overrun():
    target = Tensor(0)  # => overrun allocated
    library.copy(target, filled(512), 101, 1)  # => overrun launched
    target.free()
    Tensor(0)  # the finding is still of the one before


def after_free():
    source = filled(512)  # => after_free allocated
    source.free()  # => after_free freed
    library.copy(Tensor(0), source, 101, 0)


def through_a_table():
    table, source = Tensor(1024), filled(512)
    library.put(table, struct.pack("Q", source.value), 8)
    library.gather(Tensor(0), table, 100)
    source.free()  # => through_a_table freed
    library.gather(Tensor(0), table, 99)


def reused_many_times():
    table = Tensor(1024)
    library.put(table, struct.pack("Q", segment.value + 2048), 8)
    for _ in range(2045):  # so memcheck has put off all that it will by the last free
        Tensor(2048).free()
    source = Tensor(2048)  # => reused_many_times allocated
    Tensor(4096), Tensor(8192), Tensor(4096), Tensor(8192)
    source.free()  # => reused_many_times freed
    Tensor(4096), Tensor(8192)
    library.gather(Tensor(0), table, 99)


def replayed():
    source, target = filled(512), Tensor(0)
    library.capture(target, source, 101)
    for _ in range(3):
        library.replay()


def replayed_after_reuse():
    source, target = filled(512), Tensor(0)
    library.capture(target, source, 101)  # => replayed_after_reuse launched
    library.replay()
    source.free()  # => replayed_after_reuse freed
    filled(512)
    library.replay()


def overrun_in_a_replay():
    library.capture(Tensor(0), filled(512), 102)
    library.replay()


def reused_and_unwritten():
    filled(512).free()
    source = Tensor(512)  # => reused_and_unwritten allocated
    library.put(source, bytes(BYTES), BYTES - 4)
    library.copy(Tensor(0), source, 101, 0)


cases.run(
    *(overrun, after_free, through_a_table, replayed, replayed_after_reuse, overrun_in_a_replay),
    *(reused_and_unwritten, reused_many_times),
)
library.stop(segment)
