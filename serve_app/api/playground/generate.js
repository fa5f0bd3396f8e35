// Runs a generation and shows it. A view changes only once the server has answered, so that a
// refusal leaves everything in place.
const SILENCE_MS = 3000;
const TOO_LONG = /the limit (is|of) \d|KV cache/;

// The box follows the new text, unless its reader has scrolled back.
function showNewTokens({box, spans}, first) {
  const following = first || box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  spans.update();
  if (!following) return;
  box.scrollTop = box.scrollHeight;
  const {top, bottom} = box.getBoundingClientRect();
  const outOfSight = first ? top < 0 || bottom > innerHeight : bottom > innerHeight && !box.scrollTop;
  if (outOfSight) $("result").scrollIntoView({block: "nearest"});
}

// `begin` is called at the first event, and makes the reply to be written the view's last turn.
async function stream(view, request, extra, begin) {
  const body = requestBody(request, {...view.scoring, stream: true, return_token_ids: true, ...extra});
  const started = performance.now();
  let first = null, silence = null;
  function heard() {
    clearTimeout(silence);
    setStatus(view, "running");
    silence = setTimeout(setStatus, SILENCE_MS, view, "waiting for the server");
  }
  heard();
  try {
    for await (const event of events(await call(request.path, {method: "POST", body, signal: view.running.signal}))) {
      const now = performance.now(), isFirst = !first;
      if (isFirst) begin();
      const {reply} = view;
      addEvent(reply, event);
      first ??= {at: now, tokens: reply.ids.length};
      reply.firstTokenMs = first.at - started;
      reply.rate = now > first.at ? 1000 * (reply.ids.length - first.tokens) / (now - first.at) : null;
      if (isFirst) redraw(view);
      showNewTokens(view, isFirst);
      setText("model", event.model);
      heard();
    }
  } finally {
    clearTimeout(silence);
  }
}

function setStatus(view, status) {
  view.status = status;
  showFigures();
}

function redraw(view) {
  view.draw();
  showButtons();
  keepFocus();
}

// Redrawing removes the token or button that had the focus.
function keepFocus() {
  if (document.activeElement === document.body) currentView().input.focus({preventScroll: true});
}

async function answer(view, turns) {
  const request = view.request(turns), asked = turns.at(-1);
  const isNewMessage = view === views.chat && !view.turns.includes(asked);
  try {
    await stream(view, request, {}, () => {
      if (isNewMessage && view.input.value === asked.text) view.input.value = "";
      view.change([...turns, newReply(request)]);
      saveForm();
    });
  } catch (error) {
    throw view === views.chat ? chatFailure(error, turns) : error;
  }
}

// The server knows only that `messages` or `max_tokens` does not fit, and not what a person can do.
function chatFailure(error, turns) {
  const {field, message} = error, isFull = turns.length > 1 && TOO_LONG.test(message);
  const cause = message.replace(`${field}: `, "");
  if (isFull && field === "messages") {
    return failure(`The conversation is full: remove a turn, or start a new chat. (${cause})`);
  }
  if (isFull && field === "max_tokens") {
    return failure(`The conversation is nearly full: remove a turn, or lower Most new tokens. (${cause})`);
  }
  if (field !== "messages") return error;
  const isAlone = turns.length === 1 && !$("system").value.trim();
  return failure(`${isAlone ? "Your message" : "The conversation"}: ${cause}`, "message");
}

// The same request goes on from its tokens, so a schema still holds and one command gives it all.
async function continueReply(view) {
  const {reply} = view, count = reply.ids.length;
  const request = {...reply.request, fields: {...reply.request.fields}};
  if (reply.ending === "length") {
    const more = Number(optionField($("form").elements.max_tokens) ?? count);
    if (more < 1) throw failure("max_tokens: must be at least 1 to continue", "max_tokens");
    request.fields.max_tokens = String(count + more);
  }
  // At a limit the server let go of text that may yet prove to be a stop string, so take it afresh.
  const resume = {system_fingerprint: reply.fingerprint, token_ids: [reply.ids], repeat_text: true};
  try {
    await stream(view, request, {resume}, () => Object.assign(reply, {request, text: ""}));
  } catch (error) {
    const cause = error.message.replace(`${error.field}: `, "");
    if (error.field === "resume") throw failure(`This reply cannot be continued: ${cause}`);
    if (error.field !== "max_tokens" || !TOO_LONG.test(cause)) throw error;
    throw failure(`max_tokens: there is no room for so many after this reply's ${count}. (${cause})`, error.field);
  }
}

function showError(view, {message, field}) {
  const control = $("form").elements.namedItem(field ?? "");
  const label = control?.ariaLabel ?? control?.labels[0].textContent.trim();
  view.error = control ? message.replace(`${field}:`, `${label}:`) : message;
  if (view !== currentView()) return;
  showView();
  control?.focus({preventScroll: true});
  $("error").scrollIntoView({block: "nearest"});
}

async function generate(view, work) {
  view.running = new AbortController();
  view.error = null;
  showView();
  try {
    await work();
    view.status = null;
  } catch (error) {
    view.status = view.running.signal.aborted ? "stopped" : "failed";
    if (!view.running.signal.aborted) showError(view, error);
  }
  view.running = null;
  showView();
  if (view === currentView()) $("cutOff").scrollIntoView({block: "nearest"});
  saveViews();
}
