// The conversation, and the controls around it.

import { Answer, element } from "./answer.js";
import { chatModels, streamChat } from "./api.js";

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
// Requests of one user may be guessed from that user's earlier answers.
const user = (localStorage.user ??= crypto.getRandomValues(new Uint32Array(4)).join("-"));
let history = [];
let running = null;

function askForKey(wasWrong) {
  ui.why.textContent = wasWrong ? "That key is wrong. Enter the server's API key." : "Enter the server's API key.";
  ui.key.value = "";
  ui.login.showModal();
  return new Promise((resolve) => ui.login.addEventListener("close", () => resolve(ui.key.value), { once: true }));
}

function showError(message) {
  ui.error.textContent = message;
  ui.error.hidden = !message;
}

function setRunning(controller) {
  running = controller;
  ui.send.hidden = Boolean(running);
  ui.stop.hidden = !running;
}

/** Makes a change, and follows the end of the conversation unless the reader has scrolled away from it. */
function following(change) {
  const { scrollHeight, scrollTop, clientHeight } = ui.scroller;
  change();
  if (scrollHeight - scrollTop - clientHeight < 40) ui.scroller.scrollTop = ui.scroller.scrollHeight;
}

async function ask(text) {
  const conversation = history; // "New chat" replaces `history`, and this exchange must not reach the new one.
  const question = { role: "user", content: text };
  const system = ui.system.value.trim() ? [{ role: "system", content: ui.system.value }] : [];
  const fields = { model: ui.model.value, messages: [...system, ...conversation, question], user };
  if (ui.temperature.value) fields.temperature = ui.temperature.valueAsNumber;

  const asked = Object.assign(element("p", "question", text), { dir: "auto" });
  const answer = new Answer(ui.model.value);
  ui.messages.append(asked, answer.node);
  ui.scroller.scrollTop = ui.scroller.scrollHeight;
  showError("");
  setRunning(new AbortController());
  try {
    for await (const choice of streamChat(fields, running.signal, askForKey)) following(() => answer.add(choice));
  } catch (error) {
    if (running.signal.aborted) answer.note("Stopped.");
    else showError(error instanceof TypeError ? "The server does not answer." : error.message);
    if (answer.isEmpty) {
      asked.remove();
      answer.node.remove();
      ui.message.value ||= text;
      return;
    }
  } finally {
    setRunning(null);
  }
  conversation.push(question, answer.message);
}

ui.composer.addEventListener("submit", (event) => {
  event.preventDefault();
  const text = ui.message.value;
  if (running || !text.trim()) return;
  ui.message.value = "";
  ask(text);
});
ui.message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ui.composer.requestSubmit();
});
ui.stop.addEventListener("click", () => running?.abort());
ui.reset.addEventListener("click", () => {
  running?.abort();
  history = [];
  ui.messages.replaceChildren();
  showError("");
  ui.message.focus();
});

try {
  const names = await chatModels(askForKey);
  ui.model.append(...names.map((name) => new Option(name, name)));
  if (!names.length) showError("This server has no model that writes text.");
} catch (error) {
  showError(error.message);
}
