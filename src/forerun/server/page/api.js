// The page's requests. Their addresses are relative, so that the page works under a proxy's prefix too.

/** Fetches a route. While the server wants a key, `askForKey(wasWrong)` supplies one, which is kept for this tab. */
async function request(route, options, askForKey) {
  for (;;) {
    const key = sessionStorage.getItem("key");
    const headers = { "Content-Type": "application/json", ...(key && { "x-api-key": key }) };
    const response = await fetch(route, { ...options, headers });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Error(body?.error?.message ?? `The server answered with HTTP ${response.status}.`);
    }
    sessionStorage.setItem("key", await askForKey(key !== null));
  }
}

/** The names of the models that write text. One whose kind is unknown is listed, so that asking it shows its fault. */
export async function chatModels(askForKey) {
  const { data } = await (await request("v1/models", {}, askForKey)).json();
  return data.filter((model) => (model.kind ?? "generate") === "generate").map((model) => model.id);
}

/** Yields the choice of each chunk of a chat completion. */
export async function* streamChat(fields, signal, askForKey) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_drafters: true } });
  const response = await request("v1/chat/completions", { method: "POST", body, signal }, askForKey);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield* chunk.choices;
    }
  }
  throw new Error("The server ended the answer half way.");
}
