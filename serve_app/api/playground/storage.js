// Keeps the form and both views in sessionStorage, so that they outlast a reload of this tab.
// The API key is never stored.
const remembered = [$("prompt"), $("system"), $("message"), $("strength"), ...options];

// Returns false if the browser refuses: it may forbid storage, and allows only a few megabytes.
function store(name, value) {
  try {
    sessionStorage.setItem(name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

function stored(name) {
  try {
    return JSON.parse(sessionStorage.getItem(name));
  } catch {
    return null;
  }
}

function saveForm() {
  const values = Object.fromEntries(remembered.map(control => [control.name || control.id, control.value]));
  store("form", {values, view: viewName()});
}

// Versions share most of their turns, so each turn is stored once.
function packed(versions, place) {
  const turns = [...new Set(versions.flat())];
  return {turns, place, versions: versions.map(version => version.map(turn => turns.indexOf(turn)))};
}

function saveViews() {
  const all = Object.entries(views);
  if (all.every(([name, view]) => store(name, packed(view.versions, view.place)))) return;
  // With no room for the undo history, keep what is on the page.
  for (const [name] of all) store(name, null);
  for (const [name, view] of all) store(name, packed([view.turns], 0));
}

function restoreForm() {
  const saved = stored("form");
  if (!saved) return;
  // The server may want a key before it lists its adapters, soft prompts and vectors.
  for (const select of document.querySelectorAll("select")) {
    const chosen = saved.values[select.name];
    if (chosen) setChoices(select, new Map([[chosen, chosen]]));
  }
  for (const control of remembered) control.value = saved.values[control.name || control.id] ?? control.value;
  $(`${saved.view}View`).checked = true;
}

function restoreViews() {
  for (const [name, view] of Object.entries(views)) {
    const saved = stored(name) ?? packed([[]], 0);
    view.versions = saved.versions.map(version => version.map(index => saved.turns[index]));
    view.goTo(saved.place);
  }
}
