"""Execute a how-to page's Python blocks as one module, and run its doctests in that module."""

import doctest
import re
import sys
import types
import unittest

import pytest

from tests.docs.pages import read_page

BLOCK = re.compile(r"```(python|pycon)\n(.*?)```", re.DOTALL)

pytestmark = pytest.mark.once


@pytest.mark.parametrize("page_name", ["unique", "limits", "schedules", "testing", "values"])
def test_examples_run(page_name, transactional_db, settings, monkeypatch):
    module = types.ModuleType(f"{page_name}_page.tasks")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    module.MIDDLEWARE = list(settings.MIDDLEWARE)
    names, example_count = vars(module), 0
    for kind, code in BLOCK.findall(read_page(f"how-to/{page_name}")):
        if kind == "python":
            exec(code, names)
            for name in filter(str.isupper, names):
                setattr(settings, name, names[name])
        else:
            session = doctest.DocTestParser().get_doctest(code, names, page_name, None, 0)
            outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS, verbose=False).run(
                session, clear_globs=False
            )
            assert not outcome.failed
            names.update(session.globs)
            example_count += outcome.attempted
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromModule(module).run(result)
    assert result.wasSuccessful(), result.errors + result.failures
    assert example_count or result.testsRun
