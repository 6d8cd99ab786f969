// The conversation. It lasts as long as the tab, so two tabs never overwrite each other's.
const SLOWEST_MARKDOWN_SECONDS = 2;

// A turn is a question and its reply: { position, question, images, content, reasoning, note, failed, isPlain }.
let turns = [];
let openRequest = null;
let pastedImages = []; // Data URLs, for the next question.

function tryToStore(chat) {
  try {
    sessionStorage.setItem("stoker.chat", JSON.stringify({ ...chat, draft: byId("message").value }));
    return true;
  } catch {
    return false;
  }
}

// One photo can fill the browser's storage, and must not take the text with it.
function saveChat() {
  const isWhole = tryToStore({ turns, pastedImages });
  if (!isWhole) tryToStore({ turns: turns.map((turn) => ({ ...turn, images: [] })) });
  byId("unsaved").hidden = isWhole;
}

async function copy(button, text) {
  if (isSecureContext) {
    await navigator.clipboard.writeText(text);
  } else {
    // Over plain HTTP from another machine, browsers offer only the older way.
    document.addEventListener("copy", (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    }, { once: true });
    document.execCommand("copy");
  }
  const label = (button.dataset.label ??= button.textContent);
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = label), 1500);
}

function sendOnEnter(box) {
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    box.form.requestSubmit();
  });
}

function setPastedImages(images) {
  pastedImages = images;
  byId("pasted").replaceChildren(...images.map((src, index) => {
    const button = fromTemplate("thumbnail").firstElementChild;
    button.querySelector("img").src = src;
    button.addEventListener("click", () => setPastedImages(images.toSpliced(index, 1)));
    return button;
  }));
  saveChat();
}

const readAsDataUrl = (file) => new Promise((resolve, reject) => {
  const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
  reader.readAsDataURL(file);
});

// Office programs put a picture of the copied text beside the text itself, and the text is what is meant.
async function takeImages(event, transfer) {
  const files = [...transfer.files].filter(({ type }) => type.startsWith("image/"));
  if (files.length === 0 || (transfer.types.includes("text/html") && transfer.getData("text/plain") && event.type === "paste")) return;
  event.preventDefault();
  const images = await Promise.all(files.map(readAsDataUrl));
  setPastedImages([...pastedImages, ...images]);
}

class TurnView {
  element = fromTemplate("turn").firstElementChild;
  awaitsDrawing = false;
  drawingSeconds = 0;

  constructor(turn) {
    this.turn = turn;
    this.part(".user .text").textContent = turn.question;
    this.part(".images").append(...turn.images.map((src) => Object.assign(new Image(), { src, alt: "Your image" })));
    this.onClick(".user .copy", (button) => copy(button, turn.question));
    this.onClick(".assistant .copy", (button) => copy(button, turn.content));
    this.onClick(".code button", (button) => copy(button, button.closest(".code").querySelector("pre").textContent));
    this.onClick(".retry", () => ask(turn.question, turn.images, turn.position));
    this.onClick(".edit", () => this.setEditing(true));
    this.part("form").addEventListener("reset", () => this.setEditing(false));
    this.part("form").addEventListener("submit", (event) => {
      event.preventDefault();
      if (ask(this.part("textarea").value, turn.images, turn.position)) this.setEditing(false);
    });
    sendOnEnter(this.part("textarea"));
    this.draw();
  }

  part(selector) {
    return this.element.querySelector(selector);
  }

  onClick(selector, act) {
    this.element.addEventListener("click", ({ target }) => target.matches(selector) && act(target));
  }

  setEditing(isEditing) {
    this.part("form").hidden = !isEditing;
    this.part(".user .text").hidden = this.part(".user > menu").hidden = isEditing;
    this.part("textarea").value = this.turn.question;
    this.part(isEditing ? "textarea" : ".edit").focus();
  }

  // Text that nests too deeply for the parser, or would stall the tab in it, stays plain from then on.
  drawContent() {
    const element = this.part(".assistant .text");
    const start = now();
    try {
      if (!this.turn.isPlain) showMarkdown(element, this.turn.content);
      this.turn.isPlain ||= now() - start > SLOWEST_MARKDOWN_SECONDS;
    } catch {
      this.turn.isPlain = true;
    }
    element.classList.toggle("plain", this.turn.isPlain);
    if (this.turn.isPlain) element.textContent = this.turn.content;
  }

  draw() {
    const { reasoning, note, failed } = this.turn;
    const thinking = this.part(".thinking");
    const newReasoning = reasoning.slice(thinking.textContent.length);
    if (newReasoning) thinking.append(newReasoning);
    this.part("details").hidden = !reasoning.trim();
    this.drawContent();
    this.part("footer").textContent = this.isStreaming ? "" : note;
    this.part(".assistant").classList.toggle("failed", failed);
  }

  get isStreaming() {
    return openRequest?.turn === this.turn;
  }

  // Follows a growing reply, unless the reader has scrolled up.
  drawInView() {
    const log = byId("turns");
    const start = now();
    const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    this.draw();
    if (wasAtEnd) log.scrollTop = log.scrollHeight;
    this.drawingSeconds = now() - start;
  }

  // Each drawing parses the whole reply. The pause grows with it, so that drawing takes a fifth of the time.
  drawSoon() {
    if (this.awaitsDrawing) return;
    this.awaitsDrawing = true;
    setTimeout(() => {
      this.awaitsDrawing = false;
      if (this.isStreaming) this.drawInView();
    }, Math.max(30, 4000 * this.drawingSeconds));
  }
}

const views = new WeakMap();

function showTurns() {
  for (const turn of turns) {
    if (!views.has(turn)) views.set(turn, new TurnView(turn));
  }
  byId("turns").replaceChildren(...turns.map((turn) => views.get(turn).element));
  byId("turns").scrollTop = byId("turns").scrollHeight;
}

// Fills `turn`, and returns the line for its footer.
async function streamReply(messages, turn, signal) {
  const body = JSON.stringify({ ...pickedModel(), ...requestFor(messages), stream: true, stream_options: { include_usage: true } });
  const notes = [];
  const sent = now();
  let firstText;
  for await (const event of readEvents(await call("v1/chat/completions", { method: "POST", body, signal }))) {
    if (event.error) throw new Error(event.error.message);
    const { content, reasoning } = event.choices[0]?.delta ?? {};
    if (content || reasoning) firstText ??= now();
    turn.content += content ?? "";
    turn.reasoning += reasoning ?? "";
    views.get(turn).drawSoon();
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
  byId("turns").setAttribute("aria-busy", Boolean(request));
}

function userMessage({ question, images }) {
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: question }];
  return { role: "user", content: images.length > 0 ? parts : question };
}

const messagesOf = (turn) => [
  userMessage(turn),
  { role: "assistant", content: turn.content, ...(turn.reasoning && { reasoning: turn.reasoning }) },
];

// Asks in place of the turns from `position` on. If that fails, they come back. The failed turn then stays
// below them until the next question, and is never sent as history.
async function takeTurn(question, images, position) {
  const before = turns.filter(({ failed }) => !failed);
  const history = before.slice(0, position);
  // The note is for a reply that is cut off, by the button or by a reload.
  const turn = { position: history.length, question, images, content: "", reasoning: "", note: "Stopped", failed: false, isPlain: false };
  const controller = new AbortController();
  if (byId("message").value === question) byId("message").value = "";
  if (pastedImages === images) setPastedImages([]);
  byId("message").focus();
  turns = [...history, turn];
  setOpenRequest({ controller, turn });
  showTurns();
  try {
    turn.note = await streamReply([...history.flatMap(messagesOf), userMessage(turn)], turn, controller.signal);
  } catch (error) {
    if (!controller.signal.aborted) Object.assign(turn, { failed: true, note: error.message });
  }
  setOpenRequest(null);
  views.get(turn).drawInView();
  if (turn.failed) {
    turns = [...before, turn];
    showTurns();
    if (history.length === before.length) byId("message").value ||= question;
    if (history.length === before.length && pastedImages.length === 0) setPastedImages(images);
  }
  saveChat();
}

function ask(question, images, position) {
  const canAsk = !openRequest && (question.trim() || images.length > 0) && checkSettings();
  if (canAsk) takeTurn(question, images, position);
  return canAsk;
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  ask(byId("message").value, pastedImages, turns.length);
});
sendOnEnter(byId("message"));
byId("message").addEventListener("paste", (event) => takeImages(event, event.clipboardData));
byId("message").addEventListener("drop", (event) => takeImages(event, event.dataTransfer));
byId("stop").addEventListener("click", () => openRequest?.controller.abort());
byId("clear").addEventListener("click", () => {
  openRequest?.controller.abort();
  turns = [];
  setPastedImages([]);
  showTurns();
  saveChat();
  byId("message").focus();
});
addEventListener("pagehide", saveChat);

const savedChat = JSON.parse(sessionStorage.getItem("stoker.chat"));
turns = (savedChat?.turns ?? []).map((turn) => ({ images: [], ...turn }));
byId("message").value = savedChat?.draft ?? "";
if (savedChat?.pastedImages) setPastedImages(savedChat.pastedImages);
showTurns();
