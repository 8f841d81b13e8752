// The policy with its errors, and the fleet.

import { byId, callApi, draw, gauge, make, poll, printable } from "./common.js";

/** @typedef {{ severity: string, line: number | null, message: string, fix: string }} Finding */
/** @typedef {{ id: string, state: string, tasks: string, total: number, done: number, errors: number, denied: number }} Job */
/** @typedef {{ name: string, in_flight: number, capacity: number, done: number, uptime_seconds: number, draining: boolean }} Worker */

/** @param {Finding} finding */
function note({ severity, message, fix }) {
  return make(
    "div",
    `finding ${severity === "error" ? "bad" : "wait"}`,
    make("div", "", `${severity}: ${message}`),
    make("div", "dim", `fix: ${fix}`),
  );
}

async function refreshPolicy() {
  /** @type {{ text: string, check: { file: string, loads: boolean, findings: Finding[] } }} */
  const { text, check } = await callApi("policy");
  const state = check.loads ? "loads" : "does not load";
  byId("policy-state").textContent = printable(`${check.file} ${state}. Errors and warnings: ${check.findings.length}`);
  /** @param {number | null} number */
  const notes = (number) => check.findings.filter((finding) => finding.line === number).map(note);
  draw("policy-lines", [text, check], () => [
    ...notes(null),
    ...text
      .trimEnd()
      .split(/\r?\n/)
      .flatMap((line, index) => [
        make(
          "div",
          "line",
          make("span", "mono", `${index + 1}`),
          make("pre", /^\s*\/\//.test(line) ? "dim" : "", line),
        ),
        ...notes(index + 1),
      ]),
  ]);
}

/**
 * @param {string[]} headings
 * @param {import("./common.js").Child[][]} rows
 */
function table(headings, rows) {
  const head = make("tr", "", ...headings.map((heading) => make("th", "", heading)));
  const body = rows.map((cells) => make("tr", "", ...cells.map((cell) => make("td", "", cell))));
  return rows.length ? [make("table", "", make("thead", "", head), make("tbody", "", ...body))] : [];
}

/** @param {Job} job */
function jobCells({ id, state, tasks, total, done, errors, denied }) {
  const tone = state === "interrupted" ? "wait" : errors ? "bad" : "good";
  const progress = gauge(`Job ${id}`, done, total, tone);
  return [
    make("code", "", id),
    tasks,
    make("span", `pill ${tone}`, state),
    progress,
    make("span", "", done, " of ", total),
    errors,
    denied,
  ];
}

/** @param {Worker} worker */
function workerCells({ name, in_flight, capacity, done, uptime_seconds, draining }) {
  const state = make("span", `pill ${draining ? "wait" : "good"}`, draining ? "draining" : "working");
  return [make("code", "", name), state, `${in_flight} of ${capacity}`, done, `${Math.floor(uptime_seconds / 60)} min`];
}

async function refreshFleet() {
  /** @type {{ jobs: Job[], queued: number | null, workers: Worker[] | null }} */
  const { jobs, queued, workers } = await callApi("fleet");
  const headings = ["Job", "Tasks", "State", "Progress", "Done", "Errors", "Denials"];
  draw("jobs", jobs, () => table(headings, jobs.map(jobCells)), "Start one with: bulkhead fleet run TASKS.jsonl");
  const rows = () => [
    ...table(["Worker", "State", "In flight", "Done", "Up"], (workers ?? []).map(workerCells)),
    make("p", "dim", `Workers: ${workers?.length}. Tasks in the queue: ${queued ?? "not known"}.`),
  ];
  draw("workers", [workers, queued], () => (workers ? rows() : []), "Start the console with --nats URL to see them.");
}

poll("policy", 2000, refreshPolicy);
poll("fleet", 1000, refreshFleet);
