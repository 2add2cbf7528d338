// One answer on the page. All that the model wrote goes in as text nodes, never as HTML.

const NAMES = { model: "draft model", grammar: "forced tokens" };

export function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

export class Answer {
  /** As it goes back to the model in later turns. */
  message = { role: "assistant", content: "" };
  node = document.getElementById("answer").content.firstElementChild.cloneNode(true);
  #drafters = new Set();
  #first = null;

  constructor(model) {
    this.#part(".speed").textContent = `Waiting for ${model}…`;
  }

  get isEmpty() {
    return !this.message.content && !this.message.reasoning_content;
  }

  add({ delta, drafters = [], progress, finish_reason }) {
    for (const [field, place] of [["reasoning_content", ".thoughts"], ["content", ".text"]]) {
      if (!delta[field]) continue;
      this.message[field] = (this.message[field] ?? "") + delta[field];
      this.#part(place).append(...drafters.map((run) => this.#coloured(run)));
    }
    this.#part("details").hidden = !this.message.reasoning_content;
    if (progress) this.#showSpeed(progress);
    if (finish_reason === "length") this.note("Cut short by the limit on tokens, or by the end of the context.");
  }

  note(text) {
    this.node.append(element("p", "note", text));
  }

  #coloured({ text, drafter }) {
    if (drafter === null) return text;
    const name = NAMES[drafter] ?? drafter;
    const span = element("span", "", text);
    span.dataset.drafter = drafter;
    if (!this.#drafters.has(drafter)) {
      this.#drafters.add(drafter);
      this.#part(".legend").append(Object.assign(span.cloneNode(), { textContent: name }));
    }
    span.title = `Foreseen by: ${name}`;
    return span;
  }

  /** Both rates count from the first chunk, since the wait for it is the prompt's. */
  #showSpeed({ tokens, passes }) {
    const time = performance.now();
    const first = (this.#first ??= { tokens, passes, time });
    const later = tokens - first.tokens;
    const figures = [[tokens, tokens === 1 ? "token" : "tokens"]];
    if (later && time > first.time) figures.push([((1000 * later) / (time - first.time)).toFixed(1), "tokens a second"]);
    if (passes > first.passes) figures.push([(later / (passes - first.passes)).toFixed(2), "tokens a pass"]);
    this.#part(".speed").replaceChildren(...figures.flatMap(([value, unit]) => [element("b", "", value), ` ${unit} `]));
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }
}
