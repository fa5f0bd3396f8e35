// The logit lens: a grid of each layer's likeliest next token, at each of the prompt's last tokens.
// While it is open, it follows the prompt and the options that change how a prompt is computed.
const LENS_TOKENS = 32, LENS_ALTERNATIVES = 5, LENS_PAUSE_MS = 300;
const LENS_OPTIONS = ["adapter", "soft_prompt", "interventions"];
const LENS_OFF = "This server keeps the model's internals to itself. Its operator can offer the lens with the setting internals=true.";

let lensTimer = null, lensRunning = null;

function lensFields() {
  const fields = LENS_OPTIONS.map(name => [name, optionField($("form").elements[name])]);
  return Object.fromEntries(fields.filter(([, field]) => field !== null));
}

async function fetchLens(prompt, signal) {
  const post = (path, body) => callJson(path, {method: "POST", body, signal});
  const {tokens} = await post("tokenize", JSON.stringify({prompt}));
  const positions = [...tokens.keys()].slice(-LENS_TOKENS);
  const body = requestBody({fields: lensFields()}, {prompt: tokens, positions, top: LENS_ALTERNATIVES});
  return (await post("lens", body)).results[0];
}

// Returns a token's text with its white space made visible, short enough for a cell.
function cellText(name) {
  return name.startsWith("bytes:") ? "�" : name.replaceAll(" ", "·").replaceAll("\t", "→").replace(/[\r\n]/g, "↵");
}

function headerCell(scope, text, label) {
  return Object.assign(element("th", text), {scope, ariaLabel: label});
}

function lensCell(names, logprobs, place) {
  const cell = element("td", cellText(names[0])), probability = Math.exp(logprobs[0]);
  cell.tabIndex = -1;
  cell.ariaLabel = `${tokenName(names[0])}, ${percentText(100 * probability)}, ${place}`;
  cell.setAttribute("aria-describedby", "alternatives");
  cell.style.setProperty("--probability", probability);
  tokensOf.set(cell, [{name: names[0], ranked: names.map((name, n) => [name, logprobs[n]])}]);
  return cell;
}

function drawLens({tokens, positions, layers, top_tokens, logprobs}) {
  const grid = $("lensGrid"), read = positions.map(position => tokens[position]);
  const stop = grid.querySelector("[tabindex='0']"), hadFocus = stop === document.activeElement;
  const isSameShape = grid.rows[0]?.cells.length === read.length + 1;
  const [row, column] = isSameShape ? [stop.parentNode.rowIndex, stop.cellIndex] : [layers.length, read.length];
  grid.replaceChildren();
  const heads = read.map(name => headerCell("col", cellText(name), tokenName(name)));
  grid.createTHead().insertRow().append(headerCell("col", "Layer", "Layer"), ...heads);
  const body = grid.createTBody();
  for (const [n, layer] of layers.entries()) {
    const cells = read.map((name, at) => {
      return lensCell(top_tokens[n][at], logprobs[n][at], `at layer ${layer} after ${tokenName(name)}`);
    });
    body.insertRow().append(headerCell("row", layer, `Layer ${layer}`), ...cells);
  }
  grid.parentNode.hidden = false;
  const cell = grid.rows[row].cells[column];
  cell.tabIndex = 0;
  if (!isSameShape) grid.parentNode.scrollLeft = grid.parentNode.scrollWidth;
  if (hadFocus) cell.focus({preventScroll: true});
  const shown = read.length < tokens.length ? `These are the last ${read.length} of the prompt's ${tokens.length} tokens. ` : "";
  const scrolls = grid.offsetWidth > grid.parentNode.clientWidth ? "The grid scrolls sideways. " : "";
  setText("lensNote", `${shown}${scrolls}Point at a cell to see its alternatives, or reach it with Tab and the arrow keys.`);
}

function clearLens(note) {
  $("lensGrid").replaceChildren();
  $("lensGrid").parentNode.hidden = true;
  setText("lensNote", note);
}

async function refreshLens(signal) {
  const prompt = $("prompt").value;
  if (servedModel && !servedModel.internals) return clearLens(LENS_OFF);
  if (!prompt) return clearLens("Type a prompt first.");
  try {
    drawLens(await fetchLens(prompt, signal));
  } catch (error) {
    if (!signal.aborted) clearLens(labelled(error).message);
  }
}

// Abandons any request in progress, and refreshes an open lens once the form has been still for `pause`.
function scheduleLens(pause) {
  clearTimeout(lensTimer);
  lensRunning?.abort();
  const {signal} = lensRunning = new AbortController();
  $("lensGrid").ariaBusy = $("lens").open;
  if (!$("lens").open) return;
  lensTimer = setTimeout(async () => {
    await refreshLens(signal);
    if (!signal.aborted) $("lensGrid").ariaBusy = false;
  }, pause);
}

// Moves the focus among the cells with the keys of an ARIA grid. Only one cell is a tab stop.
function moveAmongCells(event) {
  const from = event.target, {rows} = $("lensGrid");
  if (!from.matches("td") || event.altKey) return;
  const row = from.parentNode.rowIndex, column = from.cellIndex;
  const lastRow = rows.length - 1, lastColumn = rows[0].cells.length - 1;
  const move = {
    ArrowLeft: [row, column - 1], ArrowRight: [row, column + 1],
    ArrowUp: [row - 1, column], ArrowDown: [row + 1, column],
    PageUp: [1, column], PageDown: [lastRow, column],
    Home: [event.ctrlKey ? 1 : row, 1], End: [event.ctrlKey ? lastRow : row, lastColumn],
  }[event.key];
  if (!move) return;
  event.preventDefault();
  const to = rows[move[0]]?.cells[move[1]];
  if (!to?.matches("td")) return;
  // The alternatives are placed when the focus arrives, so the cell must already be in sight.
  to.scrollIntoView({block: "nearest", inline: "nearest"});
  to.focus({preventScroll: true});
}

$("lensGrid").addEventListener("keydown", moveAmongCells);
$("lensGrid").addEventListener("focusin", ({target}) => {
  if (!target.matches("td")) return;
  $("lensGrid").querySelector("[tabindex='0']").tabIndex = -1;
  target.tabIndex = 0;
});
$("lens").addEventListener("toggle", () => scheduleLens(0));
addEventListener("input", ({target}) => {
  if (["prompt", "strength", ...LENS_OPTIONS].includes(target.name || target.id)) scheduleLens(LENS_PAUSE_MS);
});
