// Shows what /v1/models says of the served model: its name, tasks, adapters, soft prompts and vectors.
const RECONNECT_MS = 5000;
const OTHER_TASKS = {classify: "classify at /classify", embed: "embed at /v1/embeddings"};

// The base model's entry in /v1/models, or null if the last attempt to read it failed.
let servedModel = null;
let modelRequests = 0, reconnectTimer = null;

const canGenerate = () => servedModel?.supported_tasks.includes("generate") ?? true;

// Fills a <select> from a Map of values to labels. A chosen value that the server no longer lists
// stays chosen, so that the next request is refused rather than quietly sent without it.
function setChoices(select, labels) {
  const chosen = select.value;
  if (chosen && !labels.has(chosen)) labels.set(chosen, `${chosen} (no longer served)`);
  select.length = 1;
  for (const [value, label] of labels) select.add(new Option(label, value, false, value === chosen));
  select.parentNode.hidden = !labels.size;
}

function showModel(models) {
  const [model] = models, adapters = models.filter(({parent}) => parent);
  if (model.internals !== servedModel?.internals) scheduleLens(0);
  servedModel = model;
  setText("model", model.id);
  setChoices($("adapter"), new Map(adapters.map(({id, version, error}) => [id, error && !version ? `${id} (broken)` : id])));
  setChoices($("softPrompt"), new Map(model.soft_prompts.map(({name}) => [name, name])));
  setChoices($("vector"), new Map(model.vectors.map(({name, layer}) => [name, `${name} (layer ${layer})`])));
  const tasks = model.supported_tasks.map(task => OTHER_TASKS[task]).join(", and ");
  $("cannotGenerate").hidden = canGenerate();
  setText("cannotGenerate", `This model has no LM head, so it cannot generate text.${tasks && ` It can ${tasks}.`}`);
  for (const view of Object.values(views)) {
    if (["key", "connection"].includes(view.error?.field)) view.dismissError();
  }
}

async function refreshModel() {
  const number = ++modelRequests;
  clearTimeout(reconnectTimer);
  const {data, error} = await callJson("v1/models").catch(error => ({error}));
  if (number !== modelRequests) return;
  if (data) {
    showModel(data);
  } else if (error.field === "key") {
    servedModel = null;
    setText("model", $("key").value.trim() ? "wrong API key" : "API key needed");
  } else {
    reconnectLater();
  }
  showView();
}

function reconnectLater() {
  servedModel = null;
  setText("model", "model unavailable");
  clearTimeout(reconnectTimer);
  reconnectTimer = setTimeout(refreshModel, RECONNECT_MS);
}
