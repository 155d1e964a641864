"""The examples lie at the top of the repository, and travel inside the package. pyproject.toml has the rest."""

from setuptools import find_packages, setup

EXAMPLES = {"dtrain.apps": "apps", "dtrain.configs": "configs"}

setup(packages=[*find_packages(include=["dtrain*"]), *EXAMPLES], package_dir={"dtrain": "dtrain", **EXAMPLES})
