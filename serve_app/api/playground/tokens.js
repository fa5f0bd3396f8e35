// Draws generated tokens and their alternatives. Text enters the page only through textContent.
const tokensOf = new WeakMap();

function element(tag, text = "") {
  return Object.assign(document.createElement(tag), {textContent: text});
}

// Draws a reply's tokens as spans, shaded by surprise. Tokens that spell one character share a span.
class TokenSpans {
  pieces = [];
  drawn = 0;

  constructor(container, reply) {
    this.container = container;
    this.reply = reply;
    this.update();
  }

  update() {
    const {characters, tokens} = shownPart(this.reply);
    const unsettled = Math.max(this.pieces.length - 1, 0);
    for (const token of tokens.slice(this.drawn)) this.addToken(token);
    for (let n = unsettled; n < this.pieces.length; n++) {
      const {start, span} = this.pieces[n];
      span.textContent = characters.slice(start, this.pieces[n + 1]?.start).join("");
      span.classList.toggle("newline", /^[\r\n]+$/.test(span.textContent));
    }
  }

  addToken(token) {
    if (this.pieces.at(-1)?.start !== token.start) {
      const span = this.container.appendChild(element("span"));
      Object.assign(span, {className: "token", tabIndex: this.pieces.length ? -1 : 0});
      span.setAttribute("aria-describedby", "alternatives");
      tokensOf.set(span, []);
      this.pieces.push({start: token.start, span});
    }
    const {span} = this.pieces.at(-1), tokens = tokensOf.get(span);
    tokens.push(token);
    const surprise = -tokens.reduce((sum, {logprob}) => sum + logprob, 0);
    span.style.background = `rgb(var(--shade) / ${(0.6 * Math.min(surprise / 8, 1)).toFixed(3)})`;
    this.drawn += 1;
  }
}

function tokenName(name) {
  const bytes = name.match(/^bytes:((?:\\x[0-9a-f]{2})+)$/)?.[1];
  return bytes ? `part of a character:${bytes.replaceAll("\\x", " ").toUpperCase()}` : JSON.stringify(name);
}

const percentText = percent => percent < 0.01 ? "<0.01%" : `${percent.toFixed(2)}%`;

// A token's alternatives are either `top`, which maps names to log-probabilities, or `ranked` pairs.
function alternativeRows({name: chosen, top, ranked = Object.entries(top).sort((a, b) => b[1] - a[1])}) {
  return ranked.map(([name, logprob]) => {
    const percent = 100 * Math.exp(logprob), row = element("div");
    row.append(element("span", tokenName(name)), element("span", percentText(percent)));
    row.classList.toggle("chosen", name === chosen);
    row.style.background = `linear-gradient(to right, var(--line) ${percent}%, transparent 0)`;
    return row;
  });
}

function showAlternatives({target}) {
  const tokens = tokensOf.get(target), box = $("alternatives");
  box.hidden = !tokens;
  if (!tokens) return;
  box.replaceChildren(...tokens.flatMap(token => [element("hr"), ...alternativeRows(token)]).slice(1));
  const {left, top, bottom} = target.getBoundingClientRect();
  const below = bottom + 8 + box.offsetHeight < innerHeight;
  box.style.left = `${Math.max(8, Math.min(left, innerWidth - box.offsetWidth - 8))}px`;
  box.style.top = `${below ? bottom + 8 : Math.max(8, top - 8 - box.offsetHeight)}px`;
}

// Moves the focus among a reply's tokens with the arrow keys. Only one token is a tab stop.
function moveAmongTokens(event) {
  const from = event.target;
  if (!from.matches(".token")) return;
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
