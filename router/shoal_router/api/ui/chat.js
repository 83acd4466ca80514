// Text from the user, the model or the server enters the page only as text nodes.
// Paths are relative, so that the page also works under a proxy's prefix.

const LOAD_INTERVAL_MS = 2000;
const DOUBLE_CLICK_MS = 400;
const ENDINGS = { length: "reached the token limit", stopped: "stopped", interrupted: "interrupted" };
const UNAVAILABLE_STATUSES = [502, 503, 504];
const $ = (selector, root = document) => root.querySelector(selector);

let turns = [];
// The AbortController of the answer that is being written.
let running = null;
// Whether the server has been unavailable since the last successful health check.
let isDisconnected = false;
let lastSendClickMs = -Infinity;

class UnavailableError extends Error {}

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    lock(true);
    throw new Error(key ? "The server refused that key." : "This server needs its API key.");
  }
  const { error } = await response.json().catch(() => ({}));
  const ErrorType = UNAVAILABLE_STATUSES.includes(response.status) ? UnavailableError : Error;
  throw new ErrorType(error?.message ?? error ?? `The server answered with status ${response.status}.`);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      const ErrorType = event.error_type === "incomplete_generation" ? UnavailableError : Error;
      if (event.error) throw new ErrorType(event.error.message);
      yield event;
    }
  }
  throw new UnavailableError("The connection ended before the answer did.");
}

function complain(error) {
  // fetch has no other way to say that the network failed.
  $("#problem").textContent = error instanceof TypeError ? "The server cannot be reached." : (error?.message ?? "");
  isDisconnected = error instanceof TypeError || error instanceof UnavailableError;
}

function lock(isLocked) {
  const isChanged = $("#unlock").hidden === isLocked;
  $("#unlock").hidden = !isLocked;
  $("#composer").hidden = isLocked;
  if (isChanged) $(isLocked ? "#key" : "#message").focus();
}

function showSettings(isShown) {
  $("#settings").hidden = !isShown;
  $("#toggle").setAttribute("aria-expanded", isShown);
}

function requestBody(question) {
  const { system, ...numbers } = Object.fromEntries(new FormData($("#settings")));
  const given = Object.entries(numbers).filter(([, text]) => text !== "");
  const history = turns.flatMap((turn) => [
    { role: "user", content: turn.question },
    { role: "assistant", content: turn.answer },
  ]);
  return JSON.stringify({
    messages: [...(system ? [{ role: "system", content: system }] : []), ...history, { role: "user", content: question }],
    ...Object.fromEntries(given.map(([name, text]) => [name, Number(text)])),
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  });
}

class Turn {
  #startMs = performance.now();
  #first = null;
  #last = null;

  // Takes the question of a new turn, or all that `toJSON` saved. `ending` is null until the answer is over.
  constructor({ question, reasoning = "", answer = "", figures = [], ending = null }) {
    Object.assign(this, { question, reasoning: "", answer: "", figures, ending });
    this.element = $("#turn").content.firstElementChild.cloneNode(true);
    this.element.setAttribute("aria-busy", true);
    $(".question", this.element).textContent = question;
    this.#appendText(reasoning, answer);
    $("#log").append(this.element);
  }

  toJSON() {
    const { question, reasoning, answer, figures, ending } = this;
    return { question, reasoning, answer, figures, ending };
  }

  add({ choices: [choice], usage }) {
    const log = $("#log");
    // A reader who has scrolled up is left in peace.
    const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    this.#appendText(choice?.delta.reasoning_content, choice?.delta.content);
    if (usage?.completion_tokens > (this.#last?.tokens ?? 0)) this.#updateFigures(usage.completion_tokens);
    this.ending = choice?.finish_reason ?? this.ending;
    this.#showFigures();
    if (follows) scrollToEnd();
  }

  // `defaultEnding` applies if the server sent no finish reason. With no output either, the turn is withdrawn.
  finish(defaultEnding) {
    if (!(this.ending || this.reasoning || this.answer)) {
      this.element.remove();
      turns = turns.filter((turn) => turn !== this);
      prependToDraft(this.question);
      return;
    }
    this.ending ??= defaultEnding;
    this.element.setAttribute("aria-busy", false);
    this.element.classList.toggle("interrupted", this.ending === "interrupted");
    this.element.normalize();
    this.#showFigures();
  }

  #appendText(reasoning, answer) {
    if (reasoning) {
      this.reasoning += reasoning;
      $(".reasoning", this.element).hidden = false;
      $(".reasoning p", this.element).append(reasoning);
    }
    if (answer) {
      if (!this.answer) $(".reasoning", this.element).open = false;
      this.answer += answer;
      $(".answer", this.element).append(answer);
    }
  }

  #updateFigures(tokenCount) {
    const last = (this.#last = { tokens: tokenCount, ms: performance.now() });
    const first = (this.#first ??= last);
    this.figures = [
      `${last.tokens} ${last.tokens === 1 ? "token" : "tokens"}`,
      last.ms > first.ms && `${((1000 * (last.tokens - first.tokens)) / (last.ms - first.ms)).toFixed(1)} tokens/s`,
      `first token in ${Math.round(first.ms - this.#startMs)} ms`,
    ];
  }

  #showFigures() {
    $(".figures", this.element).textContent = [...this.figures, ENDINGS[this.ending]].filter(Boolean).join(" · ");
  }
}

function scrollToEnd() {
  $("#log").scrollTop = $("#log").scrollHeight;
}

// Keeps what has been typed since, and the cursor's position in it.
function prependToDraft(text) {
  const message = $("#message");
  const prefix = message.value ? `${text}\n\n` : text;
  const [start, end] = [message.selectionStart, message.selectionEnd];
  message.value = prefix + message.value;
  message.setSelectionRange(start + prefix.length, end + prefix.length);
}

// Session storage survives a reload, and is separate for each tab.
function saveState() {
  const state = { draft: $("#message").value, settings: Object.fromEntries(new FormData($("#settings"))), turns };
  try {
    sessionStorage.setItem("state", JSON.stringify(state));
    return true;
  } catch {
    return false; // The storage quota is exceeded.
  }
}

function restoreState() {
  const { draft = "", settings = {}, turns: savedTurns = [] } = JSON.parse(sessionStorage.getItem("state")) ?? {};
  $("#message").value = draft;
  for (const field of $("#settings").elements) field.value = settings[field.name] ?? "";
  turns = savedTurns.map((saved) => new Turn(saved));
  for (const turn of turns) turn.finish("interrupted");
  scrollToEnd();
}

async function ask(question) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: requestBody(question) };
  const turn = new Turn({ question });
  turns.push(turn);
  scrollToEnd();
  saveState();
  running = new AbortController();
  $("#send").textContent = "Stop";
  complain(null);
  try {
    const response = await call("v1/chat/completions", { ...request, signal: running.signal });
    for await (const event of events(response)) turn.add(event);
  } catch (error) {
    if (!running.signal.aborted) complain(error);
  }
  // New chat may have removed the turn.
  if (turns.includes(turn)) turn.finish(running.signal.aborted ? "stopped" : "interrupted");
  running = null;
  $("#send").textContent = "Send";
  saveState();
}

function send() {
  const question = $("#message").value;
  if (running || !question.trim()) return;
  if (!$("#settings").checkValidity()) {
    showSettings(true);
    $("#settings").reportValidity();
    return;
  }
  $("#message").value = "";
  ask(question);
}

async function describeServer() {
  const info = await (await call("info")).json();
  $("#model").textContent = info.served_model_name ?? info.model_id;
  for (const [name, value] of Object.entries(info.generation_defaults ?? {})) {
    $("#settings").elements[name]?.setAttribute("placeholder", value);
  }
  lock(false);
  complain(null);
  if (info.task !== "generate") {
    $("#composer").hidden = true;
    throw new Error(`This model cannot chat: its task is to ${info.task}.`);
  }
}

async function watchLoad() {
  if (!document.hidden) {
    try {
      const text = await (await call("metrics")).text();
      const gauge = (name) => Number(text.match(new RegExp(`^${name} (.+)$`, "m"))[1]);
      const cache = Math.ceil((100 * gauge("shoal_kv_pages_used")) / (gauge("shoal_kv_pages") || 1));
      const [active, waiting] = ["tgi_batch_current_size", "tgi_queue_size"].map(gauge);
      $("#load").textContent = `${active} running · ${waiting} waiting · cache ${cache}%`;
      if (isDisconnected) await call("health").then(describeServer).catch(complain);
    } catch {
      isDisconnected = true;
      $("#load").textContent = "server unreachable";
    }
  }
  setTimeout(watchLoad, LOAD_INTERVAL_MS);
}

document.addEventListener("submit", (event) => event.preventDefault());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
});
$("#send").addEventListener("click", (event) => {
  // The button toggles, so the second click of a double click would undo the first. Touch screens may not count taps.
  if (event.detail > 1 || event.timeStamp - lastSendClickMs < DOUBLE_CLICK_MS) return;
  lastSendClickMs = event.timeStamp;
  if (running) running.abort();
  else send();
});
document.addEventListener("input", saveState);
document.addEventListener("visibilitychange", saveState);
window.addEventListener("beforeunload", (event) => {
  if (!saveState()) event.preventDefault(); // The browser then asks for confirmation.
});
$("#message").addEventListener("keydown", (event) => {
  // A phone's keyboard has no Shift+Enter, so there Enter starts a new line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  send();
});
$("#unlock").addEventListener("submit", () => {
  sessionStorage.setItem("key", $("#key").value.trim());
  $("#key").value = "";
  describeServer().catch(complain);
});
$("#toggle").addEventListener("click", () => showSettings($("#settings").hidden));
$("#clear").addEventListener("click", () => {
  running?.abort();
  turns = [];
  $("#log").replaceChildren();
  saveState();
  $("#message").focus();
});

restoreState();
describeServer().catch(complain);
watchLoad();
