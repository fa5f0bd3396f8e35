// Connects the buttons, fields and keys to their actions, and starts the page.
async function copyAsCurl({reply}) {
  $("curl").textContent = curlCommand(reply);
  $("curl").hidden = false;
  try {
    await navigator.clipboard.writeText($("curl").textContent);
    $("copy").textContent = "Copied";
    setTimeout(() => $("copy").textContent = "Copy as curl", 1500);
  } catch {
    // A page served over plain HTTP gets no clipboard, so select the command for the user to copy.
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
addEventListener("input", ({target}) => {
  // Any edit of the form may have removed an error's cause. The options belong to both views.
  const owner = target.closest("[data-view]")?.dataset.view;
  if (target.form) for (const name of owner ? [owner] : Object.keys(views)) views[name].dismissError();
  showView();
  saveForm();
});
$("views").addEventListener("change", () => {
  $("curl").hidden = true;
  showLatestTurn();
});
$("key").addEventListener("change", refreshModel);
// Adapters may have come or gone while the user was in another window.
addEventListener("focus", refreshModel);
addEventListener("pagehide", saveViews);
// A browser puts the controls' values back only after the scripts have run.
addEventListener("pageshow", () => setTimeout(showView));

restoreForm();
restoreViews();
showLatestTurn();
refreshModel();
