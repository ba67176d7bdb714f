"""Read the manual's pages and run their examples."""

import re
import shlex

from django.core.management import call_command

from tests.support.processes import ROOT

DOCS = ROOT / "docs"


def read_page(page):
    """Return the Markdown of a page such as "how-to/limits"."""
    return (DOCS / f"{page}.md").read_text()


def get_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read_page(page), re.DOTALL | re.MULTILINE)


def run_commands(page):
    """Run each management command in the page's console blocks."""
    for line in "".join(get_code_blocks(page, "console")).splitlines():
        call_command(*shlex.split(line.removeprefix("$ python manage.py ")))
