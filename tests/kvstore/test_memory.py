from hypothesis import given, settings
from hypothesis import strategies as st

from baton_kvstore.memory import ENTRY_OVERHEAD, Memory

SIZE = 1000


def save(memory, chain, first=0):
    memory.touch(chain)
    for key in chain[first:]:
        if memory.get(key) is None and memory.reserve(SIZE, chain):
            memory.put(key, bytearray(SIZE))
    memory.touch(chain)


@settings(deadline=None)
@given(st.lists(st.text("ab", min_size=1, max_size=9), max_size=30), st.integers(1, 12))
def test_no_block_is_ever_kept_without_its_head_or_past_the_limit(prompts, capacity):
    memory = Memory(capacity * (SIZE + ENTRY_OVERHEAD))
    chains = [[prompt[: end + 1].encode() for end in range(len(prompt))] for prompt in prompts]
    for chain in chains:
        save(memory, chain)
        assert all(memory.get(key) for key in chain[:capacity])
        assert memory.used_bytes == len(memory) * (SIZE + ENTRY_OVERHEAD) <= memory.max_bytes
        for other in chains:
            kept = [memory.get(key) is not None for key in other]
            assert kept == sorted(kept, reverse=True)


def test_values_on_their_way_in_count_and_one_that_can_never_fit_evicts_nothing():
    memory = Memory(2 * (SIZE + ENTRY_OVERHEAD))
    save(memory, [b"a"])
    assert not memory.reserve(3 * SIZE, ())
    assert len(memory) == 1
    assert [memory.reserve(SIZE, ()) for _ in range(3)] == [True, True, False]
    memory.release(SIZE)
    assert memory.reserve(SIZE, ())
