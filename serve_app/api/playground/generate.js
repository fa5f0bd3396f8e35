// Runs a generation and shows it. A view changes only once the server has answered, so that a
// refusal leaves everything in place.
const SILENCE_MS = 3000;

// Draws the new tokens and scrolls to them, unless the reader has scrolled back.
function showNewTokens({box, spans}, first) {
  const following = first || box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  spans.update();
  if (!following) return;
  box.scrollTop = box.scrollHeight;
  const {top, bottom} = box.getBoundingClientRect();
  const outOfSight = first ? top < 0 || bottom > innerHeight : bottom > innerHeight && !box.scrollTop;
  if (outOfSight) $("result").scrollIntoView({block: "nearest"});
}

// Sends a request, with the `extra` fields, and adds its events to the view's last turn. `begin` is
// called at the first event, and must make that turn.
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

// Focuses the text box if a redraw has removed the token or button that had the focus.
function keepFocus() {
  if (document.activeElement === document.body) currentView().input.focus({preventScroll: true});
}

// Generates a new reply to `turns`.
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
    throw view === views.chat && error.isTooLong ? await chatTooLong(error, turns, request) : error;
  }
}

async function countTokens(prompt) {
  return (await callJson("tokenize", {method: "POST", body: JSON.stringify({prompt})})).count;
}

// Returns an error that names the largest part of a chat that does not fit: the last message, the
// system message, the earlier turns or the reply. The server knows only their sum.
async function chatTooLong(error, turns, {allowance}) {
  const texts = [turns.at(-1).text, $("system").value, turns.slice(0, -1).map(turnText).join("\n")];
  const [message, system, earlier] = await Promise.all(texts.map(countTokens));
  const promptFits = error.field === "max_tokens", figures = `(${problemOf(error)})`;
  const largest = Math.max(message, system, earlier);
  if (promptFits && Number(allowance) >= largest) return error;
  const orElse = promptFits ? ", or lower Most new tokens" : "";
  if (largest === message) return failure(`Your message is too long: shorten it${orElse}. ${figures}`, "message");
  if (largest === system) return failure(`The system message is too long: shorten it${orElse}. ${figures}`, "system");
  return failure(`The conversation is ${promptFits ? "nearly full" : "full"}: remove a turn${orElse || ", or start a new chat"}. ${figures}`);
}

// Returns the control at fault, and the error's message with its label in place of the API's name.
function labelled(error) {
  const {message, field} = error, problem = problemOf(error);
  const control = $("form").elements.namedItem(field ?? "");
  const label = control?.ariaLabel ?? control?.labels[0].textContent ?? (field === "messages" && "The conversation");
  return {control, message: label && problem !== message ? `${label}: ${problem}` : message};
}

// Shows an error, and brings the control at fault into sight.
function showError(view, error) {
  const {control, message} = labelled(error);
  view.error = {field: error.field, message};
  if (view !== currentView()) return;
  showView();
  control?.focus({preventScroll: true});
  if (control && !isUncovered(control)) control.scrollIntoView({block: "center"});
  $("error").scrollIntoView({block: "nearest"});
}

// Returns whether a control is on the screen from top to bottom, and not under the row of buttons.
function isUncovered(control) {
  const {x, y, width, height} = control.getBoundingClientRect();
  return [y + 1, y + height - 1].every(edge => document.elementFromPoint(x + width / 2, edge) === control);
}

// Runs `work` as the view's generation, and shows how it ended.
async function generate(view, work) {
  view.running = new AbortController();
  view.error = null;
  view.status = "running";
  showView();
  try {
    await work();
    view.status = null;
    if (!servedModel) refreshModel();
  } catch (error) {
    view.status = view.running.signal.aborted ? "stopped" : "failed";
    if (!view.running.signal.aborted) showError(view, error);
    if (error.field === "connection" && view.error) reconnectLater();
  }
  view.running = null;
  showView();
  if (view === currentView()) $("cutOff").scrollIntoView({block: "nearest"});
  saveViews();
}
