// Requests: from the form, as a body, and as a curl command. Each of a request's `fields` is JSON
// text, since JavaScript's own values would round large integers and reorder numeric keys.
const options = [...document.querySelectorAll("aside [name]")];
const hasSchema = () => Boolean($("schema").value.trim());

// The page draws a random seed itself, because the server does not say which one it drew.
function seedField({value}) {
  if (!/^(-?\d+)?$/.test(value)) throw failure("seed: must be a whole number, in digits", "seed");
  if (value && BigInt(value) !== -1n) return String(BigInt(value));
  return String(crypto.getRandomValues(new Uint32Array(1))[0]);
}

function schemaField({name, value}) {
  try {
    JSON.parse(value);
  } catch (error) {
    throw failure(`${name}: is not valid JSON (${error.message})`, name);
  }
  return `{"type":"json_schema","json_schema":{"name":"output","schema":${value}}}`;
}

// Null leaves the option out.
function optionField(control) {
  const {name, type, value, validity} = control;
  if (validity.badInput) throw failure(`${name}: is not a number`, name);
  if (name === "seed") return seedField(control);
  if (name === "response_format") return hasSchema() ? schemaField(control) : null;
  if (!value) return null;
  if (name === "stop") return hasSchema() ? null : JSON.stringify(value.replaceAll("\\n", "\n"));
  return JSON.stringify(type === "number" || type === "range" ? Number(value) : value);
}

function formRequest(path, input) {
  const fields = jsonFields(input);
  for (const control of options) {
    const field = optionField(control);
    if (field !== null) fields[control.name] = field;
  }
  return {path, fields, keyed: Boolean($("key").value.trim())};
}

function jsonFields(values) {
  return Object.fromEntries(Object.entries(values).map(([name, value]) => [name, JSON.stringify(value)]));
}

function requestBody(request, overrides) {
  const fields = Object.entries({...request.fields, ...jsonFields(overrides)});
  return `{${fields.map(([name, json]) => `"${name}":${json}`).join(",")}}`;
}

// From the request that made the reply, whatever the form holds now.
function curlCommand(reply) {
  const quoted = text => `'${text.replaceAll("'", "'\\''")}'`;
  const length = reply.ending ? {} : {max_tokens: shownPart(reply).tokens.length};
  return [
    `curl ${quoted(new URL(reply.request.path, location.href).href)}`,
    "-H 'Content-Type: application/json'",
    ...(reply.request.keyed ? ['-H "Authorization: Bearer $GPTJ_API_KEY"'] : []),
    `-d ${quoted(requestBody(reply.request, length))}`,
  ].join(" \\\n  ");
}
