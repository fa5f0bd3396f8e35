// The form: the request that it stands for, its errors, and what outlasts a reload.
const options = [...document.querySelectorAll("aside [name]")];
const remembered = [$("prompt"), $("system"), $("message"), ...options];
const chatting = () => $("chatView").checked;
let conversation = [];
let softPrompt = "";
// While the seed is blank, each generation gets a new one, and the curl command has that too.
let drawn = {seed: drawSeed(), used: false};

function drawSeed() {
  return crypto.getRandomValues(new Uint32Array(1))[0];
}

function optionValue({name, type, value}) {
  if (name === "stop") return value.replaceAll("\\n", "\n");
  if (name !== "response_format") return type === "number" || type === "range" ? Number(value) : value;
  try {
    return {type: "json_schema", json_schema: {name: "output", schema: JSON.parse(value)}};
  } catch (error) {
    throw failure(`${name}: is not valid JSON (${error.message})`, name);
  }
}

// With no new message, the last one is asked again.
function turns() {
  const content = $("message").value;
  if (content) return [...conversation, {role: "user", content}];
  if (!conversation.length) throw failure("messages: is empty", "messages");
  return conversation.slice(0, conversation.findLastIndex(({role}) => role === "user") + 1);
}

function request() {
  const system = $("system").value ? [{role: "system", content: $("system").value}] : [];
  const body = chatting() ? {messages: [...system, ...turns()]} : {prompt: $("prompt").value};
  body.seed = drawn.seed;
  for (const control of options) {
    if (control.validity.badInput) throw failure(`${control.name}: is not a number`, control.name);
    if (control.name === "stop" ? control.value : control.value.trim()) body[control.name] = optionValue(control);
  }
  return {path: chatting() ? "v1/chat/completions" : "v1/completions", body};
}

function showError({message, field}) {
  const special = {key: $("key"), prompt: $("prompt"), messages: $("message")};
  const control = special[field] ?? options.find(({name}) => name === field);
  const label = control?.getAttribute("aria-label") ?? control?.labels[0].textContent.trim();
  $("error").textContent = control ? message.replace(`${field}:`, `${label}:`) : message;
  $("error").hidden = false;
  control?.focus({preventScroll: true});
  $("error").scrollIntoView({block: "nearest"});
}

function showValues() {
  for (const shown of $("form").querySelectorAll("output")) shown.value = shown.nextElementSibling.value;
  for (const part of document.querySelectorAll("[data-view]")) {
    part.hidden = (part.dataset.view === "chat") !== chatting();
  }
  $("curl").hidden = true;
}

// For this tab alone, and never the key. A browser may refuse storage altogether.
function remember() {
  if (!$("soft").hidden) softPrompt = $("soft").querySelector("select").value;
  const values = Object.fromEntries(remembered.map(control => [control.name || control.id, control.value]));
  try {
    sessionStorage.playground = JSON.stringify({values, conversation, softPrompt, chat: chatting()});
  } catch {}
}

function recall() {
  try {
    const saved = JSON.parse(sessionStorage.playground);
    for (const control of remembered) control.value = saved.values[control.name || control.id] ?? control.value;
    ({conversation, softPrompt} = saved);
    $(saved.chat ? "chatView" : "textView").checked = true;
  } catch {}
}

async function showModel() {
  try {
    const {data: [model]} = await (await call("v1/models")).json();
    const select = $("soft").querySelector("select");
    $("model").textContent = model.id;
    $("soft").hidden = !model.soft_prompts.length;
    select.length = 1;
    for (const {name} of model.soft_prompts) select.add(new Option(name, name, false, name === softPrompt));
  } catch (error) {
    const keyFault = $("key").value.trim() ? "wrong API key" : "API key needed";
    $("model").textContent = error.field === "key" ? keyFault : "model unavailable";
  }
}

async function copyAsCurl() {
  const quoted = text => `'${text.replaceAll("'", "'\\''")}'`;
  const {path, body} = request();
  const command = [
    `curl ${quoted(new URL(path, location.href).href)}`,
    "-H 'Content-Type: application/json'",
    ...($("key").value ? ['-H "Authorization: Bearer $GPTJ_API_KEY"'] : []),
    `-d ${quoted(JSON.stringify(body))}`,
  ].join(" \\\n  ");
  $("curl").textContent = command;
  $("curl").hidden = false;
  try {
    await navigator.clipboard.writeText(command);
    $("copy").textContent = "Copied";
    setTimeout(() => $("copy").textContent = "Copy as curl", 1500);
  } catch {
    // Browsers keep the clipboard from pages served over plain HTTP.
    getSelection().selectAllChildren($("curl"));
  }
}
