"""How the commands that hooks give on different ranks become one sequence."""

import pytest

from dtrain.link.messages import Command
from dtrain.run.inbox import merge_requests

pytestmark = pytest.mark.quick


def requests(words):
    return [(Command(a=word), "hook") for word in words.split()]


@pytest.mark.parametrize(
    ("ours", "theirs", "both"),
    [
        ("save stop", "save stop", "save stop"),
        ("", "stop", "stop"),
        ("rollback", "stop", "rollback stop"),
        ("resume", "pause resume", "pause resume"),
        ("save", "save rollback save", "save rollback save"),
    ],
)
def test_each_ranks_commands_keep_their_order_and_shared_ones_are_done_once(ours, theirs, both):
    assert merge_requests(requests(ours), requests(theirs)) == requests(both)
