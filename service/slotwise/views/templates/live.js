// The sidecar draws the page. This only fetches it again, and swaps the parts that changed.
const status = document.getElementById("status");
const button = document.getElementById("pause");
let paused = false;

function show(state, text) {
  if (paused) [state, text] = ["held", "Paused"];
  status.className = state;
  if (status.textContent !== text) status.textContent = text;
}

function update(main, fresh) {
  const focused = document.activeElement.id;
  // The latest step changes height. Its place only grows, so that what is below it stays still.
  const [before, after] = [main, fresh].map((each) => each.querySelector("#batches"));
  const height = before?.offsetHeight;
  const ids = (parent) => [...parent.children].map((child) => child.id).join();
  if (ids(main) !== ids(fresh)) main.replaceChildren(...fresh.children);
  else [...fresh.children].forEach((part, index) => part.isEqualNode(main.children[index]) || main.children[index].replaceWith(part));
  if (before && after) main.querySelector("#batches").style.minHeight = `${height}px`;
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

async function refresh() {
  if (paused || document.hidden) return;
  if (!getSelection().isCollapsed) return show("held", "Held while text is selected");
  try {
    // Not location.href, which fetch refuses if it has a password in it.
    const response = await fetch(location.origin + location.pathname + location.search, { signal: AbortSignal.timeout(10000) });
    if (!response.ok) return show("lost", `Stale: the sidecar answers ${response.status}`);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
    if (paused) return;
    update(document.querySelector("main"), fresh);
    show("live", "Live");
  } catch {
    show("lost", "Stale: no answer from the sidecar");
  }
}

async function keepRefreshing() {
  await refresh();
  setTimeout(keepRefreshing, 1500);
}

addEventListener("resize", () => document.getElementById("batches")?.style.removeProperty("min-height"));
button.hidden = false;
button.addEventListener("click", () => {
  paused = !paused;
  button.textContent = paused ? "Resume" : "Pause";
  show("held", "Resuming");
  refresh();
});
show("live", "Live");
setTimeout(keepRefreshing, 1500);
