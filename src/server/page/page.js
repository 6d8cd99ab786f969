// All text from the server reaches the page as text nodes. The page's policy forbids parsing it as HTML.
const POLL_SECONDS = 1;
const PLOT_SECONDS = 120;

const byId = (id) => document.getElementById(id);
const fromTemplate = (id) => byId(id).content.cloneNode(true);
const now = () => performance.now() / 1000;
const rounded = (number) => number.toLocaleString("en", { maximumFractionDigits: number < 10 ? 1 : 0 });

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// Paths are relative, so that the page also works below a proxy's prefix. The key lasts as long as the tab.
async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error?.message ?? `The server answered ${response.status}.`);
}

// Plots

function formatSize(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${rounded(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return power * [1, 2, 5, 10].find((step) => step * power >= value);
}

class Plot {
  history = [];

  constructor(id, fixedTop) {
    this.figure = byId(id);
    this.figure.append(fromTemplate("plot"));
    this.fixedTop = fixedTop;
  }

  // Each of `series` has a name and a value, and may have a text to show in place of that value.
  add(time, series) {
    this.history = [...this.history.filter((old) => old.time >= time - PLOT_SECONDS), { time, series }];
    const values = this.history.flatMap((entry) => entry.series.map(({ value }) => value));
    const top = this.fixedTop ?? roundUp(Math.max(...values));
    const lines = series.map((_, index) => {
      const line = document.createElementNS("http://www.w3.org/2000/svg", "polyline");
      const points = this.history
        .filter((entry) => !Number.isNaN(entry.series[index].value))
        .map((entry) => [1 - (time - entry.time) / PLOT_SECONDS, 1 - entry.series[index].value / top]);
      line.setAttribute("points", points.join(" "));
      return line;
    });
    const legend = series.map(({ name, value, text }) =>
      Object.assign(document.createElement("li"), { textContent: `${name} ${text ?? rounded(value)}` }));
    this.figure.querySelector(".top").textContent = rounded(top);
    this.figure.querySelector("svg").replaceChildren(...lines);
    this.figure.querySelector("ul").replaceChildren(...legend);
  }
}

const plots = { requests: new Plot("requests"), output: new Plot("output"), input: new Plot("input"), cache: new Plot("cache", 100) };

// A metric with a tier is found under "NAME TIER".
async function readMetrics() {
  const text = await (await call("metrics")).text();
  const values = new Map();
  for (const [, name, tier, value] of text.matchAll(/^([\w:]+)\{(?:tier="(\w+)")?[^\n]*\} (\S+)$/gm)) {
    values.set(tier ? `${name} ${tier}` : name, Number(value));
  }
  return { time: now(), values };
}

function plotMetrics({ time, values }, before) {
  // Counters fall only when the server restarts.
  const rate = (name) => (before ? Math.max(0, values.get(name) - before.values.get(name)) / (time - before.time) : 0);
  const tier = (name, label) => {
    const bytes = values.get(`stoker:cache_bytes ${label}`);
    const capacity = values.get(`stoker:cache_capacity_bytes ${label}`);
    const text = capacity > 0 ? `${formatSize(bytes)} of ${formatSize(capacity)}` : "off";
    return { name, value: (100 * bytes) / capacity, text };
  };
  plots.requests.add(time, [
    { name: "Running", value: values.get("vllm:num_requests_running") },
    { name: "Waiting", value: values.get("vllm:num_requests_waiting") },
  ]);
  plots.output.add(time, [{ name: "Generated", value: rate("vllm:generation_tokens_total") }]);
  plots.input.add(time, [
    { name: "All", value: rate("vllm:prompt_tokens_total") },
    { name: "From the cache", value: rate("vllm:prefix_cache_hits_total") },
  ]);
  plots.cache.add(time, [tier("Pool", "pool"), tier("RAM", "ram"), tier("Disk", "disk")]);
}

function showStatus(text) {
  if (byId("status").textContent !== text) byId("status").textContent = text;
  byId("status").classList.toggle("ready", text === "Ready");
}

function describeTrouble(error) {
  if (error.status === 401) return sessionStorage.getItem("key") ? "Wrong key" : "Needs a key";
  return error instanceof Refusal ? error.message : "No connection";
}

async function watch() {
  let before = null;
  for (;;) {
    try {
      const health = await (await call("health")).json();
      if (!before) byId("model").textContent = (await (await call("v1/models")).json()).data[0].id;
      const metrics = await readMetrics();
      plotMetrics(metrics, before);
      before = metrics;
      byId("unlock").hidden = true;
      showStatus(health.load_error ?? (health.load_stage ? `Partly loaded: stage ${health.load_stage}` : "Ready"));
    } catch (error) {
      before = null;
      if (error.status === 401) byId("unlock").hidden = false;
      showStatus(describeTrouble(error));
    }
    await new Promise((resolve) => setTimeout(resolve, 1000 * POLL_SECONDS));
  }
}

// Chat

let messages = [];
let openRequest = null;
let awaitsFrame = false;

function addTurn(role, text) {
  const turn = fromTemplate("turn").firstElementChild;
  turn.className = role;
  turn.querySelector(".text").append(text);
  byId("turns").append(turn);
  byId("turns").scrollTop = byId("turns").scrollHeight;
  return turn;
}

// Follows a growing reply, unless the reader has scrolled up. Measuring lays out the whole reply, so it is
// done once for a frame and not for every token.
function keepInView(change) {
  const turns = byId("turns");
  if (!awaitsFrame) {
    const wasAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
    awaitsFrame = true;
    requestAnimationFrame(() => {
      awaitsFrame = false;
      turns.normalize();
      if (wasAtEnd) turns.scrollTop = turns.scrollHeight;
    });
  }
  change();
}

async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("The connection closed before the reply was complete.");
}

// Returns the line for the turn's footer.
async function streamReply(conversation, turn, signal) {
  const body = JSON.stringify({ messages: conversation, stream: true, stream_options: { include_usage: true } });
  const notes = [];
  const sent = now();
  let firstText;
  for await (const event of readEvents(await call("v1/chat/completions", { method: "POST", body, signal }))) {
    if (event.error) throw new Error(event.error.message);
    const { content, reasoning } = event.choices[0]?.delta ?? {};
    if (content || reasoning) firstText ??= now();
    keepInView(() => {
      if (content) turn.querySelector(".text").append(content);
      if (reasoning) turn.querySelector(".thinking").append(reasoning);
      if (reasoning) turn.querySelector("details").hidden = false;
    });
    if (event.choices[0]?.finish_reason === "length") notes.push("Cut at the length limit");
    if (!event.usage) continue;
    const { prompt_tokens: prompt, completion_tokens: output, prompt_tokens_details: details } = event.usage;
    if (event.load_stage) notes.push("Layers were still loading");
    notes.push(`${rounded(prompt)} tokens in (${rounded(details.cached_tokens)} cached), ${rounded(output)} out`);
    if (firstText) notes.push(`first after ${rounded(1000 * (firstText - sent))} ms`);
    if (output > 1 && now() > firstText) notes.push(`${rounded((output - 1) / (now() - firstText))} tok/s`);
  }
  return notes.join(" · ");
}

function setOpenRequest(request) {
  openRequest = request;
  byId("send").hidden = Boolean(request);
  byId("stop").hidden = !request;
}

// A turn that fails is left out of the conversation, and its text goes back into the box.
async function takeTurn(content) {
  const conversation = messages;
  const question = { role: "user", content };
  addTurn("user", content);
  const turn = addTurn("assistant", "");
  let note = "Stopped";
  let failed = false;
  setOpenRequest(new AbortController());
  try {
    note = await streamReply([...conversation, question], turn, openRequest.signal);
  } catch (error) {
    failed = !openRequest.signal.aborted;
    if (failed) note = error.message;
  }
  setOpenRequest(null);
  turn.classList.toggle("failed", failed);
  keepInView(() => turn.querySelector("footer").append(note));
  if (failed) byId("message").value ||= content;
  else conversation.push(question, { role: "assistant", content: turn.querySelector(".text").textContent });
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = byId("message").value;
  if (openRequest || !content.trim()) return;
  byId("message").value = "";
  byId("message").focus();
  takeTurn(content);
});
byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
byId("stop").addEventListener("click", () => openRequest?.abort());
byId("clear").addEventListener("click", () => {
  openRequest?.abort();
  messages = [];
  byId("turns").replaceChildren();
  byId("message").focus();
});
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header holds bytes, and the server compares them with the key's UTF-8.
  const bytes = new TextEncoder().encode(byId("key").value.trim());
  sessionStorage.setItem("key", String.fromCharCode(...bytes));
  byId("key").value = "";
});

watch();
