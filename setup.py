"""Package discovery. Everything else is in pyproject.toml."""

from setuptools import find_namespace_packages, setup

# Namespace discovery follows the links in crossreel/, and finds kernels/, which must have no
# __init__.py (see docs/architecture.md).
setup(
    packages=find_namespace_packages(
        include=["crossreel", "crossreel.*"], exclude=["*.__pycache__"]
    )
)
