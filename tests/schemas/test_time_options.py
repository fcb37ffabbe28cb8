from zoneinfo import ZoneInfo

import pytest

from haltwire.schemas.errors import HaltwireError
from haltwire.schemas.time_options import parse_range_time

NOW = 1_772_442_000
ZONE = ZoneInfo("Asia/Tokyo")


@pytest.mark.parametrize("text", ["2h", "1772434800", "1772434800000", "2026-03-02T07:00:00Z", "2026-03-02 16:00"])
def test_parse_range_time_accepts_duration_epoch_and_timestamp(text):
    assert parse_range_time("--since", text, ZONE, NOW) == NOW - 7200


@pytest.mark.parametrize("text", ["nan", "inf", "-5", "1e300"])
def test_parse_range_time_rejects_number_that_is_not_an_epoch_time(text):
    with pytest.raises(HaltwireError, match="--since: expected epoch seconds"):
        parse_range_time("--since", text, ZONE, NOW)
