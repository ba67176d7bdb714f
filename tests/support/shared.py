"""For modules whose tests share one worker, because starting Ray for each would be slow."""

import pytest
from django.core.management import call_command


@pytest.fixture(scope="module")
def transactional_db(django_db_setup, django_db_blocker):
    """Import this to have the tables emptied after the module, and not after each test."""
    with django_db_blocker.unblock():
        yield
        call_command("flush", interactive=False)
