"use strict";
// Calls the server, and turns its failures into errors that the page can show.
const $ = id => document.getElementById(id);

// `field` is the request field or the control at fault, or "connection" if the server is unreachable.
function failure(message, field = null) {
  return Object.assign(new Error(message), {field});
}

// Returns an error's message without the field name that it starts with.
function problemOf({message, field}) {
  return message.startsWith(`${field}: `) ? message.slice(field.length + 2) : message;
}

function refusal(error, reply = null) {
  if (reply?.status === 401) {
    $("keySection").hidden = false;
    const wrong = "The server does not accept this API key.";
    return failure($("key").value.trim() ? wrong : "This server needs an API key.", "key");
  }
  if (reply?.status === 429) {
    return failure(`The server is busy. Try again in ${reply.headers.get("Retry-After") ?? 1} s.`);
  }
  const refused = failure(error?.message ?? `The server answered ${reply?.status}.`, error?.param);
  return Object.assign(refused, {isTooLong: error?.code === "context_length_exceeded"});
}

async function call(path, options = {}) {
  const key = $("key").value.trim();
  if (/[^!-~]/.test(key)) throw failure("An API key has only plain ASCII, and no spaces.", "key");
  const headers = {"Content-Type": "application/json"};
  if (key) headers.Authorization = `Bearer ${key}`;
  // After Back, a browser would otherwise answer from its cache, with a stale list of models.
  const reply = await fetch(path, {...options, headers, cache: "no-store"}).catch(() => {
    throw failure("The server cannot be reached. Is it still running?", "connection");
  });
  if (reply.ok) return reply;
  throw refusal((await reply.json().catch(() => null))?.error, reply);
}

async function callJson(path, options) {
  return (await call(path, options)).json();
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ;) {
    const {value, done} = await reader.read().catch(() => ({done: true}));
    if (done) throw failure("The connection to the server was lost before the reply ended.");
    const blocks = (pending + value).split("\n\n");
    pending = blocks.pop();
    for (const block of blocks) {
      if (block === "data: [DONE]") return;
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw refusal(event.error);
      yield event;
    }
  }
}
