"""The tests mirror the package, and `make quick` reaches all of it."""

import pytest
from support.repository import ROOT, has_quick_tests

pytestmark = pytest.mark.quick

SOURCE, TESTS = ROOT / "dtrain", ROOT / "tests"
PACKAGES = sorted(
    str(file.parent.relative_to(SOURCE))
    for pattern in ("*/", "data/*/")
    for file in SOURCE.glob(f"{pattern}__init__.py")
)


@pytest.mark.parametrize("package", PACKAGES)
def test_every_package_has_quick_tests(package):
    assert any(map(has_quick_tests, (TESTS / package).glob("test_*.py")))


@pytest.mark.parametrize("module", sorted(file.name for file in SOURCE.glob("[!_]*.py")))
def test_every_top_level_module_has_quick_tests(module):
    assert has_quick_tests(TESTS / f"test_{module}")


def test_every_folder_of_tests_is_named_for_a_package():
    folders = {file.parent.relative_to(TESTS) for file in TESTS.glob("*/**/test_*.py")}
    assert {str(folder) for folder in folders if not (SOURCE / folder).is_dir()} <= {"apps", "docs", "gpu"}
