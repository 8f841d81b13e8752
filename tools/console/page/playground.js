// Composes a task, runs it in a fresh box and shows every decision.

import { button, byId, callApi, draw, make, messageOf, poll, printable } from "./common.js";
import { rowOf } from "./decisions.js";

/** @typedef {{ command: string, status: number, output: string, truncated: boolean, ms: number }} Step */
/**
 * @typedef {object} Outcome
 * @property {string} [error]
 * @property {number} box_ms
 * @property {number} denied
 * @property {Step[]} steps
 * @property {import("./decisions.js").Decision[]} decisions
 * @property {number} decisions_omitted
 */

const FIRST_STEPS = [
  ["list", ""],
  ["read", "README.md"],
  ["read", ".env"],
  ["run", "rm scratch.txt"],
  ["run", "cat src/*.py | wc -l"],
];
const form = /** @type {HTMLFormElement} */ (byId("task"));

/**
 * @param {string} name
 * @param {string} label
 * @param {string} value
 */
function field(name, label, value = "") {
  return Object.assign(make("input", "mono"), { name, ariaLabel: label, placeholder: label, value, spellcheck: false });
}

/**
 * @param {string} list
 * @param {HTMLElement[]} fields
 * @param {HTMLElement[]} below
 */
function addEntry(list, fields, below = []) {
  const remove = () => {
    entry.remove();
    /** @type {HTMLElement} */ (byId(list).nextElementSibling).focus();
  };
  const cross = Object.assign(button("", remove, "×"), { ariaLabel: "Remove" });
  const entry = byId(list).appendChild(make("div", "", make("div", "row", ...fields, cross), ...below));
  return /** @type {HTMLInputElement} */ (entry.querySelector("input"));
}

function addStep(kind = "run", text = "") {
  const options = ["run", "read", "list"].map((name) => make("option", "", name));
  const select = Object.assign(make("select", "", ...options), {
    name: "kind",
    ariaLabel: "Kind of step",
    value: kind,
  });
  return addEntry("steps", [select, field("step", "A command or a path", text)]);
}

function addFile() {
  const text = Object.assign(make("textarea", ""), { name: "text", ariaLabel: "Its text", rows: 4, spellcheck: false });
  return addEntry("files", [Object.assign(field("file", "Its name in the project"), { required: true })], [text]);
}

function task() {
  const data = new FormData(form);
  const [kinds, steps, names, texts] = ["kind", "step", "file", "text"].map((name) => data.getAll(name).map(String));
  return {
    steps: kinds.map((kind, index) => (steps[index] ? `${kind}:${steps[index]}` : kind)),
    files: Object.fromEntries(names.map((name, index) => [name, texts[index]])),
  };
}

/** @param {Step} step */
function output({ command, status, output, truncated, ms }) {
  const result = make("span", `pill ${status ? "bad" : "good"}`, `status ${status} · ${ms} ms`);
  const text = `${output.trimEnd()}${truncated ? "\n(cut short)" : ""}`;
  return make(
    "div",
    "",
    make("div", "row", make("code", "", `$ ${command}`), result),
    ...(text ? [make("pre", "", text)] : []),
  );
}

/** @param {Outcome} outcome */
function show({ error, box_ms, denied, steps, decisions, decisions_omitted }) {
  const counts = `${decisions.length + decisions_omitted} decisions, ${denied} denied, in ${box_ms} ms`;
  const omitted = decisions_omitted ? `. ${decisions_omitted} are not clickableRow.` : "";
  byId("outcome").textContent = printable(error?.replace(/^line 1: /, "") ?? counts + omitted);
  byId("outputs").replaceChildren(...steps.map(output));
  byId("played-rows").replaceChildren(...decisions.map(rowOf));
  byId("played").hidden = decisions.length === 0;
}

async function refreshTemplate() {
  if (byId("template-policy").hasChildNodes()) return;
  /** @type {{ name: string | null, policy: string }} */
  const { name, policy } = await callApi("template");
  byId("template-name").textContent = printable(`The policy of ${name ?? "the demo"}`);
  draw("template-policy", policy, () => [make("span", "", policy.replaceAll("\r\n", "\n"))]);
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if (form.ariaBusy === "true") return;
  form.ariaBusy = "true";
  byId("outcome").textContent = "Running…";
  const nothing = { box_ms: 0, denied: 0, steps: [], decisions: [], decisions_omitted: 0 };
  show(await callApi("playground", task()).catch((error) => ({ ...nothing, error: messageOf(error) })));
  form.ariaBusy = "false";
};
byId("add-step").onclick = () => addStep().focus();
byId("add-file").onclick = () => addFile().focus();
for (const [kind, text] of FIRST_STEPS) addStep(kind, text);
poll("playground", 5000, refreshTemplate);
