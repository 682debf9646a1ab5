// The pages work without this. It adds copying, "/" for the search box, and refreshing.
const REFRESH_MS = 10_000;

for (const button of document.querySelectorAll("[data-copies]")) {
  button.addEventListener("click", async () => {
    const source = document.getElementById(button.dataset.copies);
    const result = document.getElementById(button.getAttribute("aria-describedby"));
    getSelection().selectAllChildren(source);
    try {
      // Browsers offer the clipboard on loopback and over TLS only, and a policy may deny it.
      await navigator.clipboard.writeText(source.textContent);
      result.textContent = "Copied.";
    } catch {
      result.textContent = "The browser did not allow copying. The text is selected: press Ctrl+C or ⌘C.";
    }
  });
}

addEventListener("keydown", (event) => {
  const search = document.querySelector("[role=search] input");
  if (event.key === "/" && search && !event.target.closest("input, select")) {
    event.preventDefault();
    search.focus();
  }
});

// A page that answers a POST takes a GET address, so that reloading it does not resubmit the form.
if (document.body.dataset.address) history.replaceState(null, "", document.body.dataset.address);

async function refresh() {
  const stale = document.getElementById("stale");
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(REFRESH_MS) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!page.getElementById("live")) {
      throw new RangeError(response.status === 401 ? "You are signed out." : page.querySelector("main p")?.textContent);
    }
    const live = document.getElementById("live");
    const focused = live.contains(document.activeElement) && document.activeElement.getAttribute("href");
    const isSelecting = !getSelection().isCollapsed && live.contains(getSelection().anchorNode);
    const isWritingNote = live.querySelector("details[open]");
    if (!isSelecting && !isWritingNote) live.replaceWith(page.getElementById("live"));
    if (focused) document.querySelector(`#live [href="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
    stale.hidden = true;
  } catch (error) {
    stale.lastElementChild.textContent = (error instanceof RangeError && error.message) || "The inspector does not answer.";
    stale.hidden = false;
  }
}

if (document.getElementById("live")) {
  const refreshIfSeen = () => document.hidden || refresh();
  setInterval(refreshIfSeen, REFRESH_MS);
  document.addEventListener("visibilitychange", refreshIfSeen);
}
