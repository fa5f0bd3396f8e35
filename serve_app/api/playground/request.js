// Builds requests from the form, and writes them as a body or as a curl command. A request has:
//   path, fields  Its route and body. Each field is JSON text, since JavaScript's own values would
//                 round large integers and reorder numeric keys.
//   keyed         Whether an API key was sent.
//   allowance     The value of Most new tokens. Continue raises `fields.max_tokens` above it.
//   branch        If Continue changed an option, the fields that resume the reply at that point.
const options = [...document.querySelectorAll("aside [name]")];
const hasSchema = () => Boolean($("schema").value.trim());

// Returns the seed in the form, or null if that is blank or -1, which both ask for a random seed.
function typedSeed() {
  const {value} = $("form").elements.seed;
  if (!/^(-?\d+)?$/.test(value)) throw failure("seed: must be a whole number, in digits", "seed");
  return value && BigInt(value) !== -1n ? String(BigInt(value)) : null;
}

// The page draws random seeds itself, because the server does not report the seed that it drew.
const randomSeed = () => String(crypto.getRandomValues(new Uint32Array(1))[0]);

function schemaField({name, value}) {
  try {
    JSON.parse(value);
  } catch (error) {
    throw failure(`${name}: is not valid JSON (${error.message})`, name);
  }
  return `{"type":"json_schema","json_schema":{"name":"output","schema":${value}}}`;
}

// Returns a control's value as JSON text, or null if the request should leave the option out.
function optionField(control) {
  const {name, type, value, validity} = control;
  if (validity.badInput) throw failure(`${name}: is not a number`, name);
  if (name === "seed") return typedSeed() ?? randomSeed();
  if (name === "response_format") return hasSchema() ? schemaField(control) : null;
  if (!value) return null;
  if (name === "interventions") return JSON.stringify([{add: value, scale: Number($("strength").value)}]);
  if (name === "stop") return hasSchema() ? null : JSON.stringify(value.replaceAll("\\n", "\n"));
  return JSON.stringify(type === "number" || type === "range" ? Number(value) : value);
}

function formRequest(path, input) {
  const fields = jsonFields(input);
  for (const control of options) {
    const field = optionField(control);
    if (field !== null) fields[control.name] = field;
  }
  return {path, fields, keyed: Boolean($("key").value.trim()), allowance: fields.max_tokens};
}

function jsonFields(values) {
  return Object.fromEntries(Object.entries(values).map(([name, value]) => [name, JSON.stringify(value)]));
}

function requestBody(request, overrides) {
  const fields = Object.entries({...request.fields, ...jsonFields(overrides)});
  return `{${fields.map(([name, json]) => `"${name}":${json}`).join(",")}}`;
}

// Returns a command that reproduces a reply, whatever the form holds now. The server takes `resume`
// only in a stream, so the command for a reply whose options changed midway prints events.
function curlCommand(reply) {
  const quoted = text => `'${text.replaceAll("'", "'\\''")}'`;
  const {branch} = reply.request, resumed = branch?.resume.token_ids[0].length ?? -1;
  const length = reply.ending ? {} : {max_tokens: Math.max(shownPart(reply).tokens.length, resumed + 1)};
  const overrides = {...length, ...(branch && {...branch, stream: true})};
  return [
    `curl ${quoted(new URL(reply.request.path, location.href).href)}`,
    "-H 'Content-Type: application/json'",
    ...(reply.request.keyed ? ['-H "Authorization: Bearer $GPTJ_API_KEY"'] : []),
    `-d ${quoted(requestBody(reply.request, overrides))}`,
  ].join(" \\\n  ");
}
