// Refreshes the page by fetching it again and patching the DOM, and handles form events.
"use strict";
(() => {
    const getRoot = () => document.getElementById("ray");

    // Patching in place keeps focus, scroll positions, typed text and opened tracebacks.
    function patchNode(current, updated) {
        if (current.nodeName !== updated.nodeName || current.id !== updated.id) {
            current.replaceWith(updated);
        } else if (current.nodeType !== Node.ELEMENT_NODE) {
            if (current.nodeValue !== updated.nodeValue) current.nodeValue = updated.nodeValue;
        } else if (!current.hasAttribute("data-keep") && !current.isEqualNode(updated)) {
            patchAttributes(current, updated);
            const [oldChildren, newChildren] = [[...current.childNodes], [...updated.childNodes]];
            newChildren.forEach((child, i) => (oldChildren[i] ? patchNode(oldChildren[i], child) : current.append(child)));
            oldChildren.slice(newChildren.length).forEach((child) => child.remove());
        }
    }

    function patchAttributes(current, updated) {
        for (const name of new Set([...current.getAttributeNames(), ...updated.getAttributeNames()])) {
            const value = updated.getAttribute(name);
            if (name === "open" || value === current.getAttribute(name)) continue;
            if (value === null) current.removeAttribute(name);
            else current.setAttribute(name, value);
        }
    }

    async function fetchPage(url, options) {
        const response = await fetch(url, { headers: { "X-Refresh": "1" }, ...options });
        if (!response.ok || response.redirected) throw new Error(response.statusText);
        return new DOMParser().parseFromString(await response.text(), "text/html");
    }

    async function refreshPage() {
        const offline = document.getElementById("ray-offline");
        try {
            const updated = await fetchPage(location.href, { signal: AbortSignal.timeout(30000) });
            // Skip the patch while the pointer is on a button, whose action or target could change.
            if (!getRoot().querySelector("button:active, td button:hover")) {
                patchNode(getRoot(), updated.getElementById("ray"));
                document.dispatchEvent(new Event("ray:refreshed"));
            }
            offline.hidden = true;
        } catch {
            offline.hidden = false;
        }
    }

    async function refreshPeriodically() {
        while (getRoot().dataset.refresh) {
            await new Promise((resolve) => setTimeout(resolve, getRoot().dataset.refresh * 1000));
            if (!document.hidden) await refreshPage();
        }
    }

    let latestPreviewId = 0;

    async function updatePreview(form) {
        const previewId = ++latestPreviewId;
        const updated = await fetchPage(form.dataset.preview, { method: "POST", body: new FormData(form) });
        if (previewId === latestPreviewId) patchNode(document.getElementById("preview"), updated.getElementById("preview"));
    }

    document.addEventListener("submit", (event) => {
        const question = event.submitter?.dataset.confirm;
        if (question && !confirm(question)) event.preventDefault();
    });

    document.addEventListener("change", ({ target }) => {
        if (target.matches(".filters select")) target.form.requestSubmit();
        if (target.matches("[data-select-all]")) {
            target.form.querySelectorAll("tbody [type=checkbox]").forEach((checkbox) => (checkbox.checked = target.checked));
        }
    });

    document.addEventListener("input", ({ target }) => {
        if (target.matches("[data-previewed]")) updatePreview(target.form);
    });

    refreshPeriodically();
})();
