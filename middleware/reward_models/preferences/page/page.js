"use strict";

const POLL_MS = 700;
const SETTLE_MS = 400; // the second half of a double press must not answer a pair that nobody has seen

const element = (id) => document.getElementById(id);
const buttons = [...document.querySelectorAll("button")];
const number = (value) => value.toLocaleString("en");

let state = null;
let shown = null; // the pair whose clips are on the page, or on their way
let isSettled = true;
let isSending = false;
let isConnected = true;
let presses = 0; // a poll that began before a press may be out of date

function say(text, isProblem = false) {
  element("notice").textContent = text;
  element("notice").classList.toggle("problem", isProblem);
}

function enableButtons() {
  for (const button of buttons) {
    const pair = button.dataset.answer === "undo" ? state?.last : state?.pair;
    button.disabled = !(pair && isSettled && isConnected) || isSending;
  }
}

async function showPair(pair) {
  shown = pair;
  isSettled = false;
  const clips = ["left", "right"].map(element);
  for (const clip of clips) {
    clip.hidden = true;
    if (pair) clip.src = `pairs/${pair}/${clip.id}.webp`;
  }
  const loads = pair ? await Promise.allSettled(clips.map((clip) => clip.decode())) : [];
  if (shown !== pair) return;
  if (loads.some((load) => load.status === "rejected")) say("A clip did not load. Reload the page, or skip this pair.", true);
  for (const clip of clips) clip.hidden = !pair;
  await new Promise((resolve) => setTimeout(resolve, SETTLE_MS));
  isSettled ||= shown === pair;
  enableButtons();
}

function show(next) {
  if (next.filmed_at !== null && next.filmed_at !== state?.filmed_at) {
    Object.assign(element("latest"), { src: `latest.webp?step=${next.filmed_at}`, hidden: false });
    element("filmed").textContent = `The latest behaviour, at step ${number(next.filmed_at)}`;
  }
  state = next;
  const steps = `step ${number(state.env_step)} of ${number(state.env_steps)}`;
  const idle = state.labels >= state.budget ? "That was the last pair" : "The next pair is on its way";
  element("question").textContent = state.pair ? "Which is better?" : idle;
  element("run").textContent = state.run;
  element("labels").textContent = `${state.labels} of ${state.budget}`;
  Object.assign(element("spent"), { max: state.budget || 1, value: state.labels });
  element("accuracy").textContent = state.accuracy === null ? "Not yet known" : `${Math.round(100 * state.accuracy)}%`;
  element("training").textContent = state.is_waiting ? `Waiting for you at ${steps}` : `Running, at ${steps}`;
  if (state.pair !== shown) showPair(state.pair);
  enableButtons();
}

function disconnect() {
  isConnected = false;
  element("question").textContent = "The run has ended or stopped";
  element("training").textContent = "Not running";
  say("Every label that is counted here is saved. If you resume the run, it prints a new link.");
  enableButtons();
}

async function send(answer) {
  const pair = answer === "undo" ? state.last : state.pair;
  isSending = true;
  presses += 1;
  enableButtons();
  try {
    const response = await fetch(`pairs/${pair}/${answer}`, { method: "POST" });
    if (response.ok) say(answer === "undo" ? `Took back the answer to pair ${pair}.` : `Saved pair ${pair}: ${answer}.`);
    else if (response.status === 409) say(`Another tab was first with pair ${pair}, so this press did not count.`, true);
    else return say(`That was not saved. ${await response.text()}`, true);
    show(await response.json());
  } catch {
    disconnect();
  } finally {
    isSending = false;
    presses += 1;
    enableButtons();
  }
}

async function poll() {
  const before = presses;
  try {
    const next = await (await fetch("state")).json();
    if (!isConnected) say("");
    isConnected = true;
    if (presses === before && !isSending) show(next);
  } catch {
    disconnect();
  }
  setTimeout(poll, POLL_MS);
}

for (const button of buttons) button.addEventListener("click", () => send(button.dataset.answer));

document.addEventListener("keydown", (event) => {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const button = buttons.find((each) => each.dataset.keys.split(" ").includes(key));
  if (!button || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  if (!event.repeat) button.click(); // which does nothing while it is disabled
});

poll();
