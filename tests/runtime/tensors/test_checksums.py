import random
import runpy
import sys
import zlib

import pytest

from fshard.runtime.tensors import checksums as crc


@pytest.mark.parametrize("length", [0, 1, 15, 16, 63, 64, 255, 256, 4097, 300_001])
def test_it_gives_zlibs_values_at_any_alignment(length):
    draw = random.Random(length)
    data, start = memoryview(draw.randbytes(length + 64)), draw.getrandbits(32)
    for offset in range(64):
        part = data[offset : offset + length]
        assert crc.crc32(part, start) == zlib.crc32(part, start)


def test_zlib_ng_is_used_where_it_is_installed():
    pytest.importorskip("zlib_ng")
    assert crc.crc32 is sys.modules["zlib_ng.zlib_ng"].crc32


def test_zlib_ng_is_optional(monkeypatch):
    monkeypatch.setitem(sys.modules, "zlib_ng.zlib_ng", None)
    assert runpy.run_path(crc.__file__)["crc32"] is zlib.crc32
