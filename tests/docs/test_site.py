"""The built site documents exactly the public API and the commands, and is self-contained."""

import re
import shutil
import subprocess
import sys
from importlib import import_module

import pytest
from django.core.management import get_commands, load_command_class

import django_ray
from django_ray import exceptions
from tests.docs.pages import DOCS
from tests.support.processes import ROOT

pytestmark = [pytest.mark.once, pytest.mark.process]

DJANGO_FLAGS = {
    "--force-color",
    "--no-color",
    "--pythonpath",
    "--settings",
    "--show-locals",
    "--skip-checks",
    "--traceback",
    "--version",
}


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """Build a copy of the manual. Strict mode fails on a broken link or anchor."""
    project = tmp_path_factory.mktemp("site")
    shutil.copytree(DOCS, project / "docs")
    shutil.copy(ROOT / "zensical.toml", project)
    (project / "django_ray").symlink_to(ROOT / "django_ray")
    command = [sys.executable, "-m", "zensical", "build", "--strict"]
    process = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return project / "build/docs"


def get_documented_names(site_directory, module_name):
    html = "".join(path.read_text() for path in site_directory.glob("reference/api*/index.html"))
    return set(re.findall(rf'<h\d id="{re.escape(module_name)}\.(\w+)"', html))


def iterate_subcommands(node, path=()):
    if not node.children:
        yield "-".join(path), node.click_command
    for name, child in node.children.items():
        yield from iterate_subcommands(child, (*path, name))


def test_reference_shows_exactly_top_level_exports(site_directory):
    reexported = set(django_ray.__all__) & get_documented_names(site_directory, exceptions.__name__)
    documented = get_documented_names(site_directory, "django_ray")
    assert documented | reexported == set(django_ray.__all__)


@pytest.mark.parametrize(
    ("module_name", "submodules"),
    [
        ("django_ray.testing", set()),
        ("django_ray.contrib.ray_data", set()),
        ("django_ray.operations", {"progress"}),
        ("django_ray.operations.progress", set()),
    ],
)
def test_reference_shows_exactly_module_exports(site_directory, module_name, submodules):
    expected = {*import_module(module_name).__all__, *submodules}
    assert get_documented_names(site_directory, module_name) == expected


def test_reference_shows_every_command_and_flag(site_directory):
    html = (site_directory / "reference/cli/index.html").read_text()
    sections = dict(re.findall(r'<h[23] id="([\w-]+)"(.*?)(?=<h[23] |</article>)', html, re.DOTALL))
    assert {name for name, app in get_commands().items() if app == "django_ray"} <= sections.keys()
    assert "--concurrency" in sections["django_ray_worker"]
    command_tree = load_command_class("django_ray", "django_ray").command_tree
    for anchor, command in iterate_subcommands(command_tree):
        flags = {flag for param in command.params for flag in param.opts if flag.startswith("--")}
        assert flags - DJANGO_FLAGS <= set(re.findall(r"<code>(--[\w-]+)", sections[anchor]))


def test_site_has_search_and_loads_nothing_from_other_hosts(site_directory):
    assert "max_reclaims" in (site_directory / "search.json").read_text()
    # The theme fetches Mermaid from a CDN for a page that has a diagram.
    external = r'<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)="(?:https?:)?//|class="mermaid"'
    for path in site_directory.rglob("*.html"):
        assert not re.search(external, path.read_text()), path
