import json

import pytest

from tests.tasks.test_example import manage_example  # noqa: F401

pytestmark = pytest.mark.once


def test_example_pipeline_publishes_its_report(manage_example, tmp_path):  # noqa: F811
    (tmp_path / "a.txt").write_text("one two\n" * 60)
    (tmp_path / "b.txt").write_text("Two café\r\n", encoding="utf-16")
    ended = manage_example("run_pipeline", "--sync", tmp_path / "a.txt", tmp_path / "b.txt")
    assert "count      SUCCEEDED  3 of 3 parts" in ended.stdout, ended.stderr
    assert "approval   WAITING" in ended.stdout
    (published,) = (tmp_path / "media/reports").iterdir()
    assert json.loads(published.read_text()) == {
        "words": 122,
        "distinct": 3,
        "commonest": [["two", 61], ["one", 60], ["café", 1]],
    }
