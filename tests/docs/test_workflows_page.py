"""Run the examples of the how-to page about workflows."""

import pytest

from tests.docs.pages import get_code_blocks, run_commands
from tests.workflows.helpers import drain_and_get_value

pytestmark = [pytest.mark.django_db, pytest.mark.once]


def test_workflow_examples(load_examples, capsys):
    page = load_examples("how-to/workflows", 0, 1, 2)
    assert page.log[:4] == ["started", "paused", "resumed", "cancel requested"]
    assert page.log[-2:] == ["cancelled", "retried"]
    assert drain_and_get_value(page.run, advance="11m") == [
        "shipped",
        "parcel of books",
        "parcel of shoes",
    ]
    assert drain_and_get_value(page.other, advance="1h") == ["declined"]

    exec(get_code_blocks("how-to/workflows", "python")[3], vars(page))
    assert page.counts == {"SKIPPED": 1, "SUCCEEDED": 9}
    assert page.parcels == {"pack[0]": "SUCCEEDED", "pack[1]": "SUCCEEDED"}
    run_commands("how-to/workflows")
    assert capsys.readouterr().out.count('"status": "ok"') == 3
