import random

import pytest

from haltwire.schemas.errors import HaltwireError
from haltwire.state.table import Table
from haltwire.streams.runtime import checkpoints
from haltwire.streams.runtime.checkpoints import CHUNK_BYTES, CheckpointLog


class Owner:
    """An owner of partition 0 of a state topic. The topic is a dict, and so is always fully compacted."""

    def __init__(self, topic, generation):
        self.topic, self.table = topic, Table(str)
        self.log = CheckpointLog(0, topic, generation)
        self.offsets = self.log.restore_tables(topic, {"rows": self.table})

    def save_checkpoint(self, offset, crash_after_chunks=None, on_batch_copied=lambda: None):
        tables = {"rows": self.table}
        checkpoint = self.log.begin_checkpoint(tables)
        while checkpoint.copy_batch(tables):
            on_batch_copied()
        checkpoint.finish_snapshot(tables, {"input": offset})
        chunks = checkpoint.build_chunks()
        self.topic.update(list(chunks.items())[:crash_after_chunks])
        if crash_after_chunks is None:
            for key in self.log.commit_checkpoint(checkpoint, list(chunks)):
                self.topic.pop(key, None)


def generate_random_text(size, seed=0):
    return random.Random(seed).randbytes(size // 2).hex()


def test_restore_returns_updates_deletions_and_the_last_offset():
    topic = {}
    first = Owner(topic, 1)
    assert first.offsets is None
    first.table.put("a", "1")
    first.table.put("b", "2")
    first.save_checkpoint(10)
    first.table.pop("a")
    first.table.put("c", "3")
    first.save_checkpoint(20)
    second = Owner(topic, 2)
    assert (second.table.rows, second.offsets) == ({"b": "2", "c": "3"}, {"input": 20})


def test_rows_changed_during_the_copy_are_restored_with_their_final_values():
    rng, topic = random.Random(0), {}
    owner = Owner(topic, 1)

    def mutate_rows():
        for _ in range(3000):
            key = str(rng.randrange(10_000))
            owner.table.pop(key) if rng.random() < 0.3 else owner.table.put(key, str(rng.random()))

    for offset in range(5):
        mutate_rows()
        owner.save_checkpoint(offset, on_batch_copied=mutate_rows)
        assert Owner(topic, 2).table.rows == owner.table.rows


def test_large_checkpoint_is_chunked_and_ignored_if_a_chunk_is_missing():
    topic = {}
    first = Owner(topic, 1)
    first.table.put("large", generate_random_text(5 * CHUNK_BYTES))
    first.save_checkpoint(10)
    first.table.put("large", generate_random_text(5 * CHUNK_BYTES, seed=1))
    first.save_checkpoint(20, crash_after_chunks=2)
    assert max(map(len, topic.values())) == CHUNK_BYTES
    second = Owner(topic, 2)
    assert (second.table.rows, second.offsets) == ({"large": generate_random_text(5 * CHUNK_BYTES)}, {"input": 10})


def test_checkpoints_of_a_zombie_owner_do_not_override_its_successor():
    topic = {}
    zombie = Owner(topic, 1)
    zombie.table.put("owner", "zombie")
    zombie.save_checkpoint(10)
    successor = Owner(topic, 2)
    successor.table.put("owner", "successor")
    successor.save_checkpoint(15)
    for offset in range(20, 30):
        zombie.table.put("filler", generate_random_text(400_000, offset))
        zombie.save_checkpoint(offset)
    third = Owner(topic, 3)
    assert (third.table.rows, third.offsets) == ({"owner": "successor"}, {"input": 15})


def test_epoch_increases_with_each_owner_even_if_the_generation_is_reset():
    topic = {}
    first, concurrent = Owner(topic, 40), Owner(topic, 41)
    concurrent.save_checkpoint(1)
    assert first.log.epoch < concurrent.log.epoch < Owner(topic, 1).log.epoch


def test_stored_size_is_bounded_by_live_rows_after_many_checkpoints():
    topic = {}
    owner = Owner(topic, 1)
    for offset in range(2000):
        owner.table.put(f"task-{offset}", generate_random_text(10_000, offset))
        owner.table.pop(f"task-{offset - 10}")
        owner.save_checkpoint(offset)
    assert sum(map(len, topic.values())) < 1_000_000
    assert Owner(topic, 2).table.rows == owner.table.rows


def test_restore_of_a_later_checkpoint_version_raises(monkeypatch):
    topic = {}
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "CHECKPOINT_VERSION", 99)
        Owner(topic, 1).save_checkpoint(1)
    with pytest.raises(HaltwireError, match="format 99"):
        Owner(topic, 2)


@pytest.mark.parametrize("seed", range(10))
def test_restore_from_incremental_checkpoints_preserves_the_eviction_order(seed, monkeypatch):
    monkeypatch.setattr(checkpoints, "_COPY_BATCH_ROWS", 3)
    rng, topic = random.Random(seed), {}
    owner = Owner(topic, 1)

    def change_rows():
        for key in (f"key-{rng.randrange(30)}" for _ in range(rng.randrange(10))):
            if rng.random() < 0.4:
                owner.table.put(key, "updated")
            else:
                owner.table.put_newest(key, "newest", 20)

    for offset in range(20):
        change_rows()
        owner.save_checkpoint(offset, on_batch_copied=change_rows)
        assert list(Owner(topic, 2).table.rows.items()) == list(owner.table.rows.items())


def test_epoch_exceeds_min_epoch_when_the_state_topic_is_lost():
    assert CheckpointLog(0, {}, generation=1, min_epoch=(7 << 32) + 500).epoch > (7 << 32) + 500


def test_restore_skips_foreign_keys_corrupt_checkpoints_and_unreadable_rows():
    topic = {"0/not-a-chunk": b"x"}
    owner = Owner(topic, 1)
    for key, value in (("valid", "text"), ("undecodable", 5), ("unencodable", "\ud800")):
        owner.table.put(key, value)
    owner.save_checkpoint(1)
    owner.save_checkpoint(2)
    topic[next(reversed(topic))] = b"corrupt"
    successor = Owner(topic, 2)
    assert (successor.table.rows, successor.log.dropped_row_count) == ({"valid": "text"}, 1)
    assert list(successor.offsets.values()) == [1]
