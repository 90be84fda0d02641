"""The declared version ranges start at the versions that the tests run on."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]


def read_pinned_versions():
    lines = (line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#"))
    return {canonicalize_name(name): Version(version) for name, version in (line.split("==") for line in lines)}


def test_no_prerelease_is_pinned():
    assert [name for name, version in read_pinned_versions().items() if version.is_prerelease] == []


def test_each_dependency_floor_is_the_pinned_minor_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = map(Requirement, (*project["dependencies"], *extras["llm"], *extras["ray"]))
    floors = {canonicalize_name(item.name): Version(next(iter(item.specifier)).version) for item in requirements}
    pinned_versions = read_pinned_versions()
    assert {name: floor.release[:2] for name, floor in floors.items()} == {
        name: pinned_versions[name].release[:2] for name in floors
    }
