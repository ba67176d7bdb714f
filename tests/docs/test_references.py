"""The names, messages and files that the manual refers to exist."""

import ast
import re
from pkgutil import resolve_name

import pytest

from tests.docs.pages import DOCS, read_page
from tests.support.processes import ROOT

pytestmark = pytest.mark.once

PAGES = sorted([*DOCS.rglob("*.md"), *ROOT.glob("*.md")])
each_page = pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))


@each_page
def test_imported_names_exist(path):
    text = path.read_text()
    imports = re.findall(r"^(?:>>> )?((?:from|import) django_ray\b.*)", text, re.MULTILINE)
    for statement in imports:
        exec(statement, {})
    # Other dotted names are system check ids and tracing attributes.
    packages = "operations|testing|exceptions|middleware|backends|tracing|admin"
    for name in re.findall(rf"\bdjango_ray\.(?:{packages})(?:\.\w+)+", text):
        resolve_name(name)
    for name in re.findall(r"(?<![\w./-])operations\.(\w+)", text):
        resolve_name(f"django_ray.operations.{name}")


@each_page
def test_relative_links_resolve(path):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", path.read_text())
    assert [target for target in targets if not (path.parent / target).exists()] == []


def test_navigation_lists_every_page():
    listed = re.findall(r'"([\w/-]+\.md)"', (ROOT / "zensical.toml").read_text())
    assert set(listed) == {str(page.relative_to(DOCS)) for page in DOCS.rglob("*.md")}


def test_troubleshooting_quotes_messages_from_source():
    string_literals = "\n".join(
        node.value
        for path in (ROOT / "django_ray").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    messages = re.findall(r"^\| `(.+?)` \|", read_page("how-to/troubleshooting"), re.MULTILINE)
    assert messages
    assert [message for message in messages if message not in string_literals] == []


def test_install_step_states_the_change_of_driver():
    sections = read_page("tutorial/getting-started").split("\n## ")
    (install_step,) = (section for section in sections if "pip install" in section)
    assert "psycopg2" in install_step
