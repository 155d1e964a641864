"""An optional library is imported, or the error says how to install it."""

import json

import pytest

import dtrain as dt
from dtrain import extras

pytestmark = pytest.mark.quick


def test_a_library_that_is_there_is_returned():
    assert extras.require("json", "Reading") is json


@pytest.mark.parametrize(("packages", "installed"), [("", "absent_library"), ("one other", "one other")])
def test_a_missing_library_is_named_with_its_purpose_and_the_fix(packages, installed):
    with pytest.raises(dt.ConfigError, match=f"^Reading needs absent_library, .*: pip install {installed}$"):
        extras.require("absent_library.part", "Reading", packages)
