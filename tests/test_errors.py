"""The parts from which error messages are made."""

import pytest

from dtrain import errors

pytestmark = pytest.mark.quick


def test_only_a_foreign_error_is_given_with_its_type():
    assert errors.describe_error(errors.ConfigError("max_ep is negative")) == "max_ep is negative"
    assert errors.describe_error(ValueError("max_ep is negative")) == "ValueError: max_ep is negative"


def test_a_name_is_suggested_only_if_it_is_close():
    known = ["lr_initial", "batch_size"]
    assert errors.did_you_mean("lr_inital", known) == " Did you mean lr_initial?"
    assert errors.did_you_mean("dropout", known) == ""


def test_a_long_list_of_names_is_cut_and_the_rest_counted():
    assert errors.join_names(["a", "b"], most=2) == "a, b"
    assert errors.join_names(["a", "b", "c", "d", "e"], most=2) == "a, b and 3 more"
