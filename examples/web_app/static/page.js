const { search, chat } = document.forms;
const results = document.querySelector("#results");
const conversation = document.querySelector("#conversation");
const messages = [];

// Everything is shown through textContent: a model's text is never parsed as HTML.
function element(tag, className, textContent) {
  return Object.assign(document.createElement(tag), { className, textContent });
}

async function request(url, options) {
  const response = await fetch(url, options);
  if (response.ok) return response;
  const { detail } = await response.json();
  throw new Error(typeof detail === "string" ? detail : response.statusText);
}

// EventSource can't send a POST, so this reads the events itself.
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const blocks = (unread + chunk.value).split("\n\n");
    unread = blocks.pop();
    for (const block of blocks) {
      const [, name, data] = block.match(/^(?:event: (\w+)\n)?data: (.*)$/s);
      if (name === "end") return;
      if (name === "error") throw new Error(JSON.parse(data).detail);
      yield JSON.parse(data);
    }
  }
  throw new Error("The answer was cut short.");
}

let searching;
search.onsubmit = async (event) => {
  event.preventDefault();
  searching?.abort();
  const { signal } = (searching = new AbortController());
  try {
    const response = await request(`search?${new URLSearchParams({ q: search.q.value })}`, { signal });
    const hits = await response.json();
    results.replaceChildren(...hits.map((hit) => element("li", "", `${hit.text} (${hit.cosine.toFixed(2)})`)));
  } catch (error) {
    if (!signal.aborted) results.replaceChildren(element("li", "error", error.message));
  }
};

chat.onsubmit = async (event) => {
  event.preventDefault();
  const question = { role: "user", content: chat.content.value };
  const answer = element("p", "assistant", "");
  conversation.append(element("p", "user", question.content), answer);
  chat.reset();
  const controller = new AbortController();
  chat.stop.onclick = () => controller.abort();
  [chat.send.disabled, chat.stop.disabled] = [true, false];
  try {
    const response = await request("chat", {
      method: "POST",
      headers: { "content-type": "application/json" },
      body: JSON.stringify({ messages: [...messages, question] }),
      signal: controller.signal,
    });
    for await (const { text } of events(response)) answer.textContent += text;
  } catch (error) {
    if (!controller.signal.aborted) conversation.append(element("p", "error", error.message));
  }
  if (answer.textContent) messages.push(question, { role: "assistant", content: answer.textContent });
  else answer.remove();
  [chat.send.disabled, chat.stop.disabled] = [false, true];
};
