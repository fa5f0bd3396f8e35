// The Continue button. It sends the reply's token ids back in `resume`, with the options that the
// form holds now, so the text is not tokenised again and a JSON schema carries on where it was.
const VERSION_LENGTH = 8;

// Returns the `max_tokens` of the whole reply. A stopped reply runs on to its old limit unless
// Most new tokens has changed. Otherwise it gains that many tokens.
function continuedLimit(reply, {allowance}, count) {
  if (!reply.ending && allowance === reply.request.allowance) return reply.request.fields.max_tokens;
  const more = Number(allowance ?? count);
  if (more < 1) throw failure("max_tokens: must be at least 1 to continue", "max_tokens");
  return String(count + more);
}

// A fingerprint is the base model's, followed by the adapter's version. Swapping only the version
// lets the adapter change, while the server still refuses tokens that came from another model.
async function continuedFingerprint({fingerprint, request: before}, {fields: {adapter}}) {
  if (adapter === before.fields.adapter) return fingerprint;
  const base = before.fields.adapter ? fingerprint.slice(0, -VERSION_LENGTH) : fingerprint;
  if (!adapter) return base;
  const {version} = await callJson(`v1/models/${encodeURIComponent(JSON.parse(adapter))}`);
  return base + (version ?? "");
}

function differsBeyondLength(before, after) {
  const names = Object.keys({...before.fields, ...after.fields});
  return names.some(name => name !== "max_tokens" && before.fields[name] !== after.fields[name]);
}

async function continueReply(view) {
  const {reply} = view, before = reply.request, turns = view.turns.slice(0, -1);
  const {tokens} = shownPart(reply), ids = reply.ids.slice(0, tokens.length);
  const request = view.request(turns), {fields} = request;
  if (fields.response_format && fields.response_format !== before.fields.response_format) {
    const problem = "did not begin this reply, so it cannot continue it. Restore or empty it, or generate again.";
    throw failure(`response_format: ${problem}`, "response_format");
  }
  if (!typedSeed()) fields.seed = before.fields.seed;
  const limit = continuedLimit(reply, request, ids.length);
  if (limit) fields.max_tokens = limit;

  // At a token limit the server releases text that may yet begin a stop string, so the reply's
  // text is taken afresh with `repeat_text`.
  const resume = {system_fingerprint: await continuedFingerprint(reply, request), token_ids: [ids], repeat_text: true};
  // `min_tokens` keeps a new stop string from matching the text that is already there.
  request.branch = differsBeyondLength(before, request)
    ? {resume, ...(fields.stop && {min_tokens: ids.length})}
    : before.branch;
  try {
    await stream(view, request, {...request.branch, resume}, () => {
      view.change([...turns, {...newReply(request), tokens: [...tokens], ids: [...ids]}]);
    });
  } catch (error) {
    if (error.field === "resume") throw failure(`This reply cannot be continued: ${problemOf(error)}`);
    if (error.field !== "max_tokens" || !error.isTooLong) throw error;
    throw failure(`max_tokens: there is no room for so many after this reply's ${ids.length}. (${problemOf(error)})`, error.field);
  }
}
