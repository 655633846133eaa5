// The sidecar draws the page. This only fetches it again, and swaps the parts that changed.
const status = document.getElementById("status");
const button = document.getElementById("pause");
let paused = false;
let trouble = ""; // Why the last fetch failed.
let pressedUntil = 0; // A click is lost if its element is replaced between the press and the release.

function show() {
  const held = paused ? "Paused" : getSelection().isCollapsed ? "" : "Held while text is selected";
  const text = [trouble && `Stale: ${trouble}`, held].filter(Boolean).join(" · ") || "Live";
  status.className = trouble ? "lost" : held ? "held" : "live";
  if (status.textContent !== text) status.textContent = text;
}

// Once a load is shown, the address names it, so that no refresh or reload shows another.
function stayOn(main) {
  if (main.dataset.config) history.replaceState(null, "", `?config=${main.dataset.config}${location.hash}`);
}

function update(main, fresh) {
  const focused = document.activeElement.id;
  // The latest step changes height. Its place only grows, so that what is below it stays still.
  const [before, after] = [main, fresh].map((each) => each.querySelector("#batches"));
  const height = before?.offsetHeight;
  for (const opened of main.querySelectorAll("details[open]")) fresh.querySelector(`#${opened.id}`)?.toggleAttribute("open");
  const ids = (parent) => [...parent.children].map((child) => child.id).join();
  if (ids(main) !== ids(fresh)) main.replaceChildren(...fresh.children);
  else [...fresh.children].forEach((part, index) => part.isEqualNode(main.children[index]) || main.children[index].replaceWith(part));
  if (before && after) main.querySelector("#batches").style.minHeight = `${height}px`;
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  if (!new URLSearchParams(location.search).get("config")) stayOn(fresh);
}

async function fetchMain() {
  try {
    // Not location.href, which fetch refuses if it has a password in it.
    const address = location.origin + location.pathname + location.search;
    const response = await fetch(address, { headers: { "Slotwise-Refresh": "1" }, signal: AbortSignal.timeout(10000) });
    trouble = response.status === 401 ? "the token has changed; reload to give the new one" : `the sidecar answers ${response.status}`;
    const main = response.ok && new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
    if (main) trouble = "";
    return main;
  } catch {
    trouble = "no answer from the sidecar";
  }
}

// A page that holds still goes on asking, so that it can say when the sidecar has gone.
async function keepRefreshing() {
  const fresh = !document.hidden && (await fetchMain());
  setTimeout(keepRefreshing, 1500);
  if (fresh && !paused && getSelection().isCollapsed && performance.now() > pressedUntil) update(document.querySelector("main"), fresh);
  show();
}

addEventListener("pointerdown", () => (pressedUntil = performance.now() + 30000));
for (const name of ["pointerup", "pointercancel", "contextmenu"]) addEventListener(name, () => (pressedUntil = performance.now() + 300));
addEventListener("resize", () => document.getElementById("batches")?.style.removeProperty("min-height"));
document.addEventListener("selectionchange", show);
button.hidden = false;
button.addEventListener("click", () => {
  paused = !paused;
  button.textContent = paused ? "Resume" : "Pause";
  show();
});
stayOn(document.querySelector("main"));
show();
setTimeout(keepRefreshing, 1500);
