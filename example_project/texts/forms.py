import os
from pathlib import Path
from typing import Any

from django import forms
from django.conf import settings
from django.core.files import File
from django.template.defaultfilters import filesizeformat


class TextForm(forms.Form):
    """Accepts either an uploaded file or the name of a file in `TEXTS_ROOT`."""

    upload = forms.FileField(label="Upload a text file", required=False, allow_empty_file=True)
    path = forms.CharField(label="Or name one on the server", required=False, max_length=255)

    def clean_path(self) -> Path | None:
        if not (name := self.cleaned_data["path"]):
            return None
        root = settings.TEXTS_ROOT.resolve()
        # Resolving first means that neither ".." nor a symbolic link leads out of the directory.
        path = (root / name.strip("\"'").replace("\\", "/")).resolve()
        if not (path.is_relative_to(root) and os.path.isfile(path)):
            raise forms.ValidationError(f"The server's text directory has no file {name}.")
        return path

    def clean(self) -> dict[str, Any]:
        upload, path = self.cleaned_data.get("upload"), self.cleaned_data.get("path")
        if not self.errors:
            if bool(upload) == bool(path):
                raise forms.ValidationError("Either upload a file or name one.")
            if (upload.size if upload else path.stat().st_size) > settings.TEXTS_MAX_BYTES:
                limit = filesizeformat(settings.TEXTS_MAX_BYTES)
                raise forms.ValidationError(f"The file is larger than {limit}.")
        return self.cleaned_data

    def open(self) -> File:
        """Return the chosen file, open for reading."""
        path = self.cleaned_data["path"]
        return File(path.open("rb"), path.name) if path else self.cleaned_data["upload"]
