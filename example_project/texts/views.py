from uuid import UUID

from django.conf import settings
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.tasks.exceptions import TaskResultDoesNotExist

from example_project.texts import tasks, words
from example_project.texts.forms import TextForm
from example_project.texts.models import Document

MAX_RECENT_DOCUMENTS, WORDS_PER_PAGE = 20, 200


def home(request: HttpRequest) -> HttpResponse:
    """Show the form and this session's documents, and submit a posted file."""
    recent_ids = request.session.get("documents", [])
    form = TextForm(request.POST, request.FILES) if request.method == "POST" else TextForm()
    if form.is_valid():
        with form.open() as file:
            submitted = tasks.submit_document(file.name, file)
        request.session["documents"] = [str(submitted.pk), *recent_ids][:MAX_RECENT_DOCUMENTS]
        return redirect(submitted)
    context = {
        "form": form,
        "documents": Document.objects.filter(pk__in=recent_ids).order_by("-created_at"),
        "examples": sorted(path.name for path in settings.TEXTS_ROOT.glob("*.*"))[:5],
    }
    return render(request, "texts/home.html", context, status=400 if form.errors else 200)


def document(request: HttpRequest, pk: UUID) -> HttpResponse:
    """Show a document's statistics and index, or the status of its task."""
    shown = get_object_or_404(Document, pk=pk)
    try:
        result = tasks.analyse.get_result(shown.result_id)
    except TaskResultDoesNotExist:
        context = {"document": shown, "problem": "The result has been purged."}
        return render(request, "texts/document.html", context, status=410)
    context = {"document": shown, "result": result}
    if result.status == "FAILED":
        context["problem"] = tasks.get_error_message(result)
    elif result.status == "SUCCESSFUL":
        search = request.GET.get("search", "")
        prefixes = tuple(words.extract_words(search)) or ("",)
        index = [entry for entry in result.return_value["index"] if entry[0].startswith(prefixes)]
        page = Paginator(index, WORDS_PER_PAGE).get_page(request.GET.get("page"))
        context |= {"statistics": result.return_value, "page": page, "search": search}
    return render(request, "texts/document.html", context)
