"use strict";
// Calls to the server, with failures in words for a person. `field` names what was refused.
const $ = id => document.getElementById(id);

function failure(message, field = null) {
  return Object.assign(new Error(message), {field});
}

function refusal(error, reply = null) {
  if (reply?.status === 401) {
    const wrong = "The server does not accept this API key.";
    return failure($("key").value.trim() ? wrong : "This server needs an API key.", "key");
  }
  if (reply?.status === 429) {
    return failure(`The server is busy. Try again in ${reply.headers.get("Retry-After") ?? 1} s.`);
  }
  return failure(error?.message ?? `The server answered ${reply?.status}.`, error?.param);
}

async function call(path, options = {}) {
  const key = $("key").value.trim();
  if (/[^!-~]/.test(key)) throw failure("An API key has only plain ASCII, and no spaces.", "key");
  const headers = {"Content-Type": "application/json"};
  if (key) headers.Authorization = `Bearer ${key}`;
  const reply = await fetch(path, {...options, headers}).catch(() => {
    throw failure("The server cannot be reached. Is it still running?");
  });
  if (reply.ok) return reply;
  throw refusal((await reply.json().catch(() => null))?.error, reply);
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
