"""The example site, driven through its pages."""

import json
import os
import shutil
import subprocess
import sys
import unicodedata

import pytest

from example_project.texts import words
from tests.support.processes import ROOT

pytestmark = pytest.mark.once

TEXT = "The café's cat sat.\n\nThe cat naïvely ran; the END\n"


@pytest.fixture
def manage_example(tmp_path):
    env = {key: value for key, value in os.environ.items() if key != "DJANGO_SETTINGS_MODULE"}
    env |= {
        "DATABASE_URL": f"sqlite:///{tmp_path}/db.sqlite3",
        "MEDIA_ROOT": str(tmp_path / "media"),
        "TEXTS_ROOT": str(tmp_path / "texts"),
        "TEXTS_MAX_BYTES": "1000",
        "ALLOWED_HOSTS": "testserver",
    }

    def run(*args):
        command = [sys.executable, ROOT / "manage.py", *args]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=150)

    return run


def test_statistics_and_index():
    found = words.analyse(TEXT)
    assert (found["words"], found["distinct"], found["lines"]) == (10, 7, 2)
    assert found["commonest"][:2] == [("the", 3), ("cat", 2)]
    assert found["index"][:2] == [["café's", 1, [1]], ["cat", 2, [1, 3]]]


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("'", "\N{RIGHT SINGLE QUOTATION MARK}").encode("cp1252"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace(" ", "\N{NO-BREAK SPACE}").replace("ly", "\N{SOFT HYPHEN}ly").encode(),
        unicodedata.normalize("NFD", TEXT).encode(),
        TEXT.replace("cat", "\x1b[1;31mcat\x1b[0m").encode(),
    ],
    ids=["bom", "utf-16", "windows", "crlf", "cr", "invisible", "decomposed", "colours"],
)
def test_example_accepts_any_text_encoding(saved):
    assert words.analyse(words.decode(saved)) == words.analyse(TEXT)


def test_demo_prints_results_and_failures(manage_example, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    (tmp_path / "b.png").write_bytes(bytes(range(256)))
    done = manage_example("demo", "--sync", tmp_path / "a.txt", tmp_path / "b.png")
    assert "Words: 10, distinct: 7, lines: 2" in done.stdout, done.stderr
    assert "This is not a text file" in done.stdout
    assert done.returncode == 1


def request_pages():
    """Runs inside the example project, and prints the status and text of each page."""
    from django.core.files.uploadedfile import SimpleUploadedFile
    from django.core.management import call_command
    from django.test import Client

    from django_ray.testing import drain

    call_command("migrate", verbosity=0)
    client = Client()
    names = ["inside.txt", "../secret.txt", "link.txt", "/etc/passwd", ".", "a\0b", "é" * 255]
    pages = {name: client.post("/", {"path": name}, follow=True) for name in names}
    pages["neither"] = client.post("/")
    pages["large"] = client.post("/", {"upload": SimpleUploadedFile("l.txt", b"x" * 1001)})
    address = client.post("/", {"upload": SimpleUploadedFile("<b>.txt", TEXT.encode())}).url
    drain()
    pages |= {"done": client.get(address), "found": client.get(address, {"search": "CAF"})}
    pages |= {"mine": client.get("/"), "a stranger's": Client().get("/")}
    print(json.dumps({name: [page.status_code, page.text] for name, page in pages.items()}))


def test_example_pages(manage_example, tmp_path):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/inside.txt").write_text(TEXT)
    (tmp_path / "secret.txt").write_text("secret")
    (tmp_path / "texts/link.txt").symlink_to(tmp_path / "secret.txt")
    done = manage_example(
        "shell", "-v0", "-c", f"from {__name__} import request_pages; request_pages()"
    )
    assert done.returncode == 0, done.stderr
    pages = json.loads(done.stdout)
    served = {name: text for name, (status, text) in pages.items() if status == 200}
    assert set(served) == {"inside.txt", "done", "found", "mine", "a stranger's"}
    assert all(status == 400 for name, (status, _) in pages.items() if name not in served)
    assert "It waits for a worker" in served["inside.txt"]
    assert "10 words, 7 distinct" in served["done"]
    assert "<h1>&lt;b&gt;.txt</h1>" in served["done"]
    assert served["found"].count("<tr><td>") == 1
    assert "&lt;b&gt;.txt" in served["mine"]
    assert "&lt;b&gt;.txt" not in served["a stranger's"]


@pytest.mark.parametrize("text", ["Räksmörgås på ön", "¿Qué?", "Ça, où ? Été à Noël…", "5°C", "€"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
def test_text_with_many_accents_is_decoded(text, encoding):
    assert words.decode(text.encode(encoding)) == text


@pytest.mark.parametrize(
    "content",
    [
        "DJANGO_RAY_CONCURRENCY=7  # checked\nSECRET_KEY=a#b${c}\n",
        "\ufeffDJANGO_RAY_CONCURRENCY = '7'\r\n  SECRET_KEY=\"a#b${c}\" # quoted\r\n",
    ],
)
def test_env_file_may_have_comments_and_spaces(tmp_path, content):
    (tmp_path / "site").mkdir()
    shutil.copy(ROOT / "example_project/settings.py", tmp_path / "site")
    (tmp_path / ".env").write_bytes(content.encode())
    program = (
        "import os, settings; print(os.environ['DJANGO_RAY_CONCURRENCY'], settings.SECRET_KEY)"
    )
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=tmp_path / "site", env={}, capture_output=True, text=True)
    assert done.stdout == "7 a#b${c}\n", done.stderr
