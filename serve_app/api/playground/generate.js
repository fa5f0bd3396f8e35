// Runs a generation and shows it.
const SILENCE_MS = 3000;
let running = null;

function setRunning(controller) {
  running = controller;
  $("run").disabled = $("clear").disabled = Boolean(running);
  $("halt").disabled = !running;
}

function addTurn({role, content}) {
  const turn = $("transcript").appendChild(element("div", content));
  turn.dataset.role = role;
  return turn;
}

function showConversation() {
  $("transcript").replaceChildren();
  conversation.forEach(addTurn);
}

// Only once the server has answered, so that a refusal leaves the last result in place.
function beginOutput({prompt, messages, seed}) {
  $("usedSeed").textContent = seed;
  $("rate").textContent = "–";
  if (!messages) {
    $("echo").textContent = prompt;
    $("output").replaceChildren();
    return new CompletionOutput($("output"));
  }
  conversation = messages.filter(({role}) => role !== "system");
  if ($("message").value === conversation.at(-1).content) $("message").value = "";
  showConversation();
  conversation.push({role: "assistant", content: ""});
  return new ChatOutput(addTurn(conversation.at(-1)));
}

// The box follows the new text, unless its reader has scrolled back.
function show(output, choice) {
  const box = output.container.closest("[data-view]"), fresh = !output.tokens;
  const following = fresh || box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  output.read(choice);
  if (following) box.scrollTop = box.scrollHeight;
  if (following && box.getBoundingClientRect().bottom > innerHeight && (fresh || !box.scrollTop)) {
    $("result").scrollIntoView({block: "nearest"});
  }
  if (choice.delta) conversation.at(-1).content = output.text;
  $("count").textContent = output.tokens;
}

async function stream(heard) {
  if (drawn.used) drawn = {seed: drawSeed()};
  const {path, body} = request(), started = performance.now();
  const scores = body.messages ? {logprobs: true, top_logprobs: 5} : {logprobs: 5};
  const sent = {method: "POST", body: JSON.stringify({...body, ...scores, stream: true})};
  let output = null, first = null, ending = null;
  for await (const {model, choices: [choice]} of events(await call(path, {...sent, signal: running.signal}))) {
    heard();
    drawn.used = true;
    show(output ??= beginOutput(body), choice);
    const now = performance.now();
    first ??= {at: now, tokens: output.tokens};
    $("model").textContent = model;
    $("first").textContent = `${Math.round(first.at - started)} ms`;
    if (now > first.at) {
      $("rate").textContent = (1000 * (output.tokens - first.tokens) / (now - first.at)).toFixed(1);
    }
    ending = choice.finish_reason;
  }
  return ending === "length" ? "token limit" : "finished";
}

async function generate() {
  let silence = null;
  function heard() {
    clearTimeout(silence);
    $("status").textContent = "running";
    silence = setTimeout(() => $("status").textContent = "waiting for the server", SILENCE_MS);
  }
  setRunning(new AbortController());
  $("error").hidden = $("curl").hidden = true;
  heard();
  try {
    $("status").textContent = await stream(heard);
  } catch (error) {
    $("status").textContent = running.signal.aborted ? "stopped" : "failed";
    if (!running.signal.aborted) showError(error);
  }
  clearTimeout(silence);
  setRunning(null);
  remember();
}

$("form").addEventListener("submit", event => {
  event.preventDefault();
  if (!running) generate();
});
$("halt").addEventListener("click", () => running?.abort());
$("copy").addEventListener("click", () => copyAsCurl().catch(showError));
$("clear").addEventListener("click", () => {
  conversation = [];
  showConversation();
  remember();
});
$("key").addEventListener("change", showModel);
addEventListener("input", () => {
  showValues();
  remember();
});
addEventListener("keydown", event => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("form").requestSubmit();
  if (event.key === "Escape" && $("alternatives").hidden) running?.abort();
  if (event.key === "Escape") $("alternatives").hidden = true;
});
// A browser puts the controls' values back only after the scripts have run.
addEventListener("pageshow", () => setTimeout(showValues));
recall();
showValues();
showConversation();
showModel();
