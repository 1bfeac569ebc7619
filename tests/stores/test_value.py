import pytest

from baton.stores.value import CorruptValue, TensorPart, decode_value, encode_value

PARTS = {
    "a": TensorPart("float16", (2, 3), memoryview(bytes(range(12)))),
    "b": TensorPart("float32", (1,), memoryview(b"wxyz")),
}
VALUE = encode_value("key", PARTS)


def test_parts_come_back():
    assert decode_value("key", VALUE) == PARTS


def test_any_change_or_cut_is_noticed():
    for index in range(len(VALUE)):
        flipped = VALUE[:index] + bytes([VALUE[index] ^ 1]) + VALUE[index + 1 :]
        for damaged in (flipped, VALUE[:index]):
            with pytest.raises(CorruptValue):
                decode_value("key", damaged)


def test_a_sound_value_under_another_key_is_refused():
    with pytest.raises(CorruptValue, match="another key"):
        decode_value("other", VALUE)


def test_an_fp8_part_comes_back():
    parts = {"kv.0": TensorPart("float8_e4m3fn", (2, 3), memoryview(b"abcdef"))} | PARTS
    assert decode_value("key", encode_value("key", parts)) == parts
