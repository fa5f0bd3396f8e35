// What the buttons, fields and keys do, and the page's start.
function offerSoftPrompts(names) {
  const select = $("softPrompt"), chosen = select.value;
  select.length = 1;
  for (const name of names) select.add(new Option(name, name, false, name === chosen));
  $("soft").hidden = !names.length;
}

async function showModel() {
  try {
    const {data: [model]} = await (await call("v1/models")).json();
    $("model").textContent = model.id;
    offerSoftPrompts(model.soft_prompts.map(({name}) => name));
  } catch (error) {
    const keyFault = $("key").value.trim() ? "wrong API key" : "API key needed";
    $("model").textContent = error.field === "key" ? keyFault : "model unavailable";
  }
}

async function copyAsCurl({reply}) {
  $("curl").textContent = curlCommand(reply);
  $("curl").hidden = false;
  try {
    await navigator.clipboard.writeText($("curl").textContent);
    $("copy").textContent = "Copied";
    setTimeout(() => $("copy").textContent = "Copy as curl", 1500);
  } catch {
    // Browsers keep the clipboard from pages served over plain HTTP.
    getSelection().selectAllChildren($("curl"));
  }
}

function removeTurn(view, button) {
  const place = [...view.box.children].indexOf(button.parentNode), {scrollTop} = view.box;
  view.change(view.turns.filter((_, index) => index !== place));
  view.box.scrollTop = scrollTop;
  $("undo").focus({preventScroll: true});
}

const ACTIONS = {
  run(view) {
    if (view === views.chat) view.input.focus({preventScroll: true});
    generate(view, () => answer(view, view.nextTurns()));
  },
  halt: view => view.running.abort(),
  copy: copyAsCurl,
  resume: view => generate(view, () => continueReply(view)),
  retry: view => generate(view, () => answer(view, view.turns.slice(0, -1))),
  clear(view) {
    view.change([]);
    view.input.focus();
  },
  undo: view => view.goTo(view.place - 1),
  redo: view => view.goTo(view.place + 1),
  remove: removeTurn,
};

function showLatestTurn() {
  const {box} = currentView();
  showView();
  box.scrollTop = box.scrollHeight;
}

addEventListener("click", ({target}) => {
  if (!target.matches("button") || target.ariaDisabled === "true") return;
  $("curl").hidden = true;
  ACTIONS[target.id || target.className](currentView(), target);
  showView();
  saveViews();
});
addEventListener("keydown", event => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    $("run").click();
  }
  if (event.key === "Escape" && $("alternatives").hidden) $("halt").click();
  if (event.key === "Escape") $("alternatives").hidden = true;
});
addEventListener("input", () => {
  showView();
  saveForm();
});
$("views").addEventListener("change", () => {
  $("curl").hidden = true;
  showLatestTurn();
});
$("key").addEventListener("change", showModel);
addEventListener("pagehide", saveViews);
// A browser puts the controls' values back only after the scripts have run.
addEventListener("pageshow", () => setTimeout(showView));

restoreForm();
restoreViews();
showLatestTurn();
showModel();
