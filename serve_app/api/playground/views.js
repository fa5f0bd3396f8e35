// The Text and Chat views. Each has its own turns, undo history, generation, status and error.
const UNDO_STEPS = 20;
const HINT = "Point at a generated token to see its alternatives, or reach it with Tab and the arrow keys.";

class View {
  // Each version is a list of turns, and `place` is the index of the version on the page.
  versions = [[]];
  place = 0;
  // The AbortController of the generation in progress.
  running = null;
  // The text of the Status figure, or null to show how the last reply ended.
  status = null;
  // The `message` and `field` of the error on show.
  error = null;
  // The last reply's TokenSpans.
  spans = null;

  get turns() {
    return this.versions[this.place];
  }

  get reply() {
    const last = this.turns.at(-1);
    return last?.role === "assistant" ? last : null;
  }

  // Shows new turns as a step that Undo can take back.
  change(turns) {
    this.versions = [...this.versions.slice(0, this.place + 1).slice(-UNDO_STEPS), turns];
    this.goTo(this.versions.length - 1);
  }

  goTo(place) {
    this.place = place;
    this.status = this.error = null;
    this.draw();
  }

  dismissError() {
    if (this.error) this.status = this.error = null;
  }
}

class TextView extends View {
  input = $("prompt");
  box = $("text");
  scoring = {logprobs: 5};

  request([prompt]) {
    return formRequest("v1/completions", {prompt: prompt.text});
  }

  nextTurns() {
    if (!this.input.value.trim()) throw failure("Type a prompt first.", "prompt");
    return [{role: "user", text: this.input.value}];
  }

  draw() {
    $("echo").textContent = this.turns[0]?.text ?? HINT;
    $("output").replaceChildren();
    this.spans = this.reply && new TokenSpans($("output"), this.reply);
  }
}

class ChatView extends View {
  input = $("message");
  box = $("transcript");
  scoring = {logprobs: true, top_logprobs: 5};

  request(turns) {
    const messages = turns.map(turn => ({role: turn.role, content: turnText(turn)}));
    if ($("system").value.trim()) messages.unshift({role: "system", content: $("system").value});
    return formRequest("v1/chat/completions", {messages});
  }

  // If the message box is empty, the last message is answered, provided that it has no reply.
  nextTurns() {
    if (this.input.value.trim()) return [...this.turns, {role: "user", text: this.input.value}];
    if (this.turns.at(-1)?.role === "user") return this.turns;
    throw failure("Type a message first.", "message");
  }

  draw() {
    this.box.replaceChildren();
    for (const turn of this.turns) {
      const bubble = this.box.appendChild(element("div"));
      bubble.dataset.role = turn.role;
      const words = bubble.appendChild(element("span"));
      if (turn.role === "user") words.textContent = turn.text;
      else this.spans = new TokenSpans(words, turn);
      const remove = bubble.appendChild(element("button"));
      Object.assign(remove, {type: "button", className: "remove", ariaLabel: "Remove this turn"});
    }
  }
}

const views = {text: new TextView(), chat: new ChatView()};
const viewName = () => $("chatView").checked ? "chat" : "text";
const currentView = () => views[viewName()];

function replyStatus(reply) {
  if (!reply) return "–";
  return {stop: "finished", length: "token limit"}[reply.ending] ?? "stopped";
}

// Writes only if the text differs, since a screen reader announces every write to a live region.
function setText(id, text) {
  if ($(id).textContent !== String(text)) $(id).textContent = text;
}

function showFigures() {
  const {reply, status} = currentView();
  setText("first", reply ? `${Math.round(reply.firstTokenMs)} ms` : "–");
  setText("rate", reply?.rate?.toFixed(1) ?? "–");
  setText("count", reply ? shownPart(reply).tokens.length : "–");
  setText("usedSeed", reply?.request.fields.seed ?? "–");
  const adapter = reply?.request.fields.adapter;
  setText("usedAdapter", adapter ? JSON.parse(adapter) : "–");
  $("usedAdapter").parentNode.hidden = !adapter && $("adapter").parentNode.hidden;
  setText("status", status ?? replyStatus(reply));
}

// Buttons are marked with aria-disabled, because `disabled` would drop the keyboard's focus.
function showButtons() {
  const {running, reply, turns, place, versions} = currentView();
  const canAskAgain = canGenerate() && reply && turns.length > 1;
  const enabledWhenIdle = {
    run: canGenerate(),
    copy: reply,
    resume: canAskAgain && reply.ending !== "stop",
    retry: canAskAgain,
    clear: turns.length,
    undo: place > 0,
    redo: place < versions.length - 1,
  };
  for (const [id, enabled] of Object.entries(enabledWhenIdle)) $(id).ariaDisabled = Boolean(running || !enabled);
  for (const button of document.querySelectorAll(".remove")) button.ariaDisabled = Boolean(running);
  $("halt").ariaDisabled = !running;
}

function showView() {
  const {running, reply, error} = currentView();
  for (const part of document.querySelectorAll("[data-view]")) part.hidden = part.dataset.view !== viewName();
  for (const shown of $("form").querySelectorAll("output")) shown.value = shown.nextElementSibling.value;
  $("strength").parentNode.hidden = !$("vector").value;
  $("stopUnused").hidden = !hasSchema();
  $("cutOff").hidden = Boolean(running) || !reply || !isCutOffJson(reply);
  $("error").hidden = !error;
  setText("error", error?.message ?? "");
  showFigures();
  showButtons();
}
