// Builds replies from a stream's events. A reply is plain data, so that it can be stored: its
// request, text, tokens and `ending`, which is the finish reason. Each token has its `name`,
// `logprob`, `top` alternatives, and the index of the character at which it starts.
function newReply(request) {
  return {role: "assistant", request, text: "", tokens: [], ids: [], ending: null};
}

function completionTokens({logprobs: table}) {
  return table.tokens.map((name, n) => ({
    name, logprob: table.token_logprobs[n], top: table.top_logprobs[n], start: table.text_offset[n],
  }));
}

// Works out where each token starts from its bytes, since the chat route gives no offsets. That
// route may also trim the space before a reply.
function chatTokens({logprobs}, reply) {
  const decoder = new TextDecoder(), trimmed = !/^\s/.test(reply.text);
  const decode = bytes => decoder.decode(new Uint8Array(bytes), {stream: true});
  let spelt = decode(reply.tokens.flatMap(token => token.bytes));
  return logprobs.content.map(({token: name, logprob, bytes, top_logprobs}) => {
    const start = [...(trimmed ? spelt.trimStart() : spelt)].length;
    spelt += decode(bytes);
    const top = Object.fromEntries(top_logprobs.map(other => [other.token, other.logprob]));
    return {name, logprob, bytes, start, top: {...top, [name]: logprob}};
  });
}

function addEvent(reply, {system_fingerprint, choices: [choice]}) {
  reply.text += choice.delta ? choice.delta.content : choice.text;
  reply.tokens.push(...(choice.delta ? chatTokens(choice, reply) : completionTokens(choice)));
  reply.ids.push(...choice.token_ids);
  reply.ending = choice.finish_reason;
  reply.fingerprint = system_fingerprint;
}

// Returns the characters and tokens of a reply that the page shows. The server holds back text
// that may begin a stop string, so until the reply ends only tokens whose text has all come are
// shown. A request for that many tokens then gives exactly the text on the page.
function shownPart({text, tokens, ending}) {
  const characters = [...text], last = tokens.at(-1);
  if (ending || !last) return {characters, tokens};
  const tail = characters.slice(last.start).join("");
  if (tail && (last.name.endsWith(tail) || last.name.startsWith("bytes:"))) return {characters, tokens};
  const count = tokens.findLastIndex(({start}) => start <= characters.length);
  return {characters: characters.slice(0, tokens[count].start), tokens: tokens.slice(0, count)};
}

function turnText(turn) {
  return turn.role === "user" ? turn.text : shownPart(turn).characters.join("");
}

function isCutOffJson(reply) {
  if (!reply.request.fields.response_format || reply.ending === "stop") return false;
  const text = turnText(reply);
  try {
    // A number may have more digits to come. Anything else that parses lacks only its end token.
    return typeof JSON.parse(text) === "number";
  } catch {
    return true;
  }
}
