// Generated tokens and their alternatives. Text enters the page only through textContent.
const scoresOf = new WeakMap();

function element(tag, text = "") {
  return Object.assign(document.createElement(tag), {textContent: text});
}

// Text can lag behind its tokens (a possible stop string), and one character can take several.
class Output {
  characters = [];
  pieces = [];
  settled = 0;
  tokens = 0;

  constructor(container) {
    this.container = container;
  }

  get text() {
    return this.characters.join("");
  }

  // Each score has its token, logprob, top alternatives, and the character at which it starts.
  add(text, scores) {
    for (const character of text) this.characters.push(character);
    for (const score of scores) this.addToken(score);
    for (let n = this.settled; n < this.pieces.length; n++) {
      const {start, span} = this.pieces[n], end = this.pieces[n + 1]?.start;
      span.textContent = this.characters.slice(start, end).join("");
      span.classList.toggle("newline", /^[\r\n]+$/.test(span.textContent));
      if (end <= this.characters.length) this.settled = n + 1;
    }
  }

  addToken(score) {
    if (this.pieces.at(-1)?.start !== score.start) {
      const span = this.container.appendChild(element("span"));
      Object.assign(span, {className: "token", tabIndex: this.pieces.length ? -1 : 0});
      span.setAttribute("aria-describedby", "alternatives");
      scoresOf.set(span, []);
      this.pieces.push({start: score.start, span});
    }
    const {span} = this.pieces.at(-1), scores = scoresOf.get(span);
    scores.push(score);
    const surprise = -scores.reduce((sum, {logprob}) => sum + logprob, 0);
    span.style.background = `rgb(var(--shade) / ${(0.6 * Math.min(surprise / 8, 1)).toFixed(3)})`;
    this.tokens += 1;
  }
}

class CompletionOutput extends Output {
  read({text, logprobs: table}) {
    this.add(text, table.tokens.map((token, n) => ({
      token, logprob: table.token_logprobs[n], top: table.top_logprobs[n], start: table.text_offset[n],
    })));
  }
}

// Chat gives each token's bytes and no offset, and may leave out the space before a reply.
class ChatOutput extends Output {
  decoder = new TextDecoder();
  spelt = "";

  read({delta, logprobs}) {
    const trimmed = !/^\s/.test(this.text + delta.content);
    this.add(delta.content, logprobs.content.map(({token, logprob, bytes, top_logprobs}) => {
      const start = [...(trimmed ? this.spelt.trimStart() : this.spelt)].length;
      this.spelt += this.decoder.decode(new Uint8Array(bytes), {stream: true});
      const top = Object.fromEntries(top_logprobs.map(other => [other.token, other.logprob]));
      return {token, logprob, start, top: {...top, [token]: logprob}};
    }));
  }
}

function tokenName(name) {
  const bytes = name.match(/^bytes:((?:\\x[0-9a-f]{2})+)$/)?.[1];
  return bytes ? `part of a character:${bytes.replaceAll("\\x", " ").toUpperCase()}` : JSON.stringify(name);
}

function alternativeRows({token, top}) {
  return Object.entries(top).sort((a, b) => b[1] - a[1]).map(([name, logprob]) => {
    const percent = 100 * Math.exp(logprob), row = element("div");
    row.append(
      element("span", tokenName(name)),
      element("span", percent < 0.01 ? "<0.01%" : `${percent.toFixed(2)}%`),
    );
    row.classList.toggle("chosen", name === token);
    row.style.background = `linear-gradient(to right, var(--line) ${percent}%, transparent 0)`;
    return row;
  });
}

function showAlternatives({target}) {
  const scores = scoresOf.get(target), box = $("alternatives");
  box.hidden = !scores;
  if (!scores) return;
  box.replaceChildren(...scores.flatMap(score => [element("hr"), ...alternativeRows(score)]).slice(1));
  const {left, top, bottom} = target.getBoundingClientRect();
  const below = bottom + 8 + box.offsetHeight < innerHeight;
  box.style.left = `${Math.max(8, Math.min(left, innerWidth - box.offsetWidth - 8))}px`;
  box.style.top = `${below ? bottom + 8 : Math.max(8, top - 8 - box.offsetHeight)}px`;
}

// One token of a text is a tab stop, and the arrow keys move among the rest.
function moveAmongTokens(event) {
  const from = event.target;
  if (!scoresOf.has(from)) return;
  const tokens = [...from.parentNode.children].filter(span => span.textContent || span === from);
  const place = tokens.indexOf(from);
  const to = tokens[{ArrowLeft: place - 1, ArrowRight: place + 1, Home: 0, End: tokens.length - 1}[event.key]];
  if (!to) return;
  event.preventDefault();
  from.tabIndex = -1;
  to.tabIndex = 0;
  to.focus();
}

addEventListener("pointerover", showAlternatives);
addEventListener("focusin", showAlternatives);
addEventListener("keydown", moveAmongTokens);
