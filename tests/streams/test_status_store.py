"""The status store while it follows its topics."""

import asyncio
import threading

from haltwire.streams.kafka.publisher import Publisher
from tests.support.programs import wait_until


def test_follow_topics_with_concurrent_polls_applies_records_in_order_and_stops_on_close(kafka):
    store, publisher, applied_keys = kafka.open_status_store(), Publisher(kafka.settings), []
    store.apply_status_record = lambda key, _: applied_keys.append(key)
    expected_keys = [f"test/{index}" for index in range(12)]

    async def publish_and_follow():
        follower = asyncio.create_task(store.follow_topics())
        for index, key in enumerate(expected_keys):
            publisher.send_bytes(kafka.topics.status, key, b"{}", 0)
            while index % 4 == 3 and key not in applied_keys:
                if index < 8:  # as an operator's request does; only the follower applies the last records
                    store.poll_records()
                await asyncio.sleep(0.001)
        follower.cancel()

    asyncio.run(publish_and_follow())
    store.close()
    assert applied_keys == expected_keys
    wait_until(lambda: not any(thread.name.startswith("status-store") for thread in threading.enumerate()))
