// The source of `jaxlog report`, which finds its answers in the page, or works them out from the rows there.

/** @import { Catalog, Curves, Member, Questions, ReportKey, ReportRuns, Source } from "./types.d.ts" */
import { matching } from "./matching.js";
import { unpack } from "./packets.js";
import { cellOf, lineOf } from "./regrouping.js";
import { counted } from "./text.js";

const embedded = new Map([...document.querySelectorAll("script[data-question]")].map((node) => [
  JSON.stringify(JSON.parse(node.getAttribute("data-question") ?? "")),
  node,
]));
const decoded = new Map();

export const isReport = embedded.size > 0;

/** @param {...unknown} question */
function embeddedAnswer(...question) {
  const name = JSON.stringify(question);
  if (!decoded.has(name)) decoded.set(name, decode(embedded.get(name)));
  return decoded.get(name);
}

/** @param {Element | undefined} node */
async function decode(node) {
  if (!node) throw new Error("This has no room in the report. See it with jaxlog serve, or choose fewer runs or keys.");
  const text = atob(node.textContent ?? ""), bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const inflated = new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate")));
  const answer = unpack(new Uint8Array(await inflated.arrayBuffer()));
  if (answer.error) throw new Error(answer.error);
  return answer;
}

/** The runs of some groups, the rows of some keys and of those that judge the runs, and the estimator. @param {number[][]} groups @param {string[]} wanted */
async function gather(groups, wanted) {
  /** @type {[Catalog, ReportRuns]} */
  const [catalog, { runs, quantiles }] = await Promise.all([embeddedAnswer("catalog"), embeddedAnswer("runs")]);
  /** @type {Member[]} */
  const all = catalog.runs.map((run) => ({ ...run, ...runs[run.id] }));
  const byId = new Map(all.map((run) => [run.id, run])),
    members = groups.map((ids) => ids.flatMap((id) => byId.get(id) ?? []));
  const names = [...new Set([...wanted, ...members.flat().flatMap((run) => run.telling)])].filter(Boolean);
  /** @type {ReportKey[]} */
  const rows = await Promise.all(names.map((name) => embeddedAnswer("key", name)));
  const keys = new Map(names.map((name, at) => [name, rows[at]]));
  return { all, members, keys, estimator: { ...catalog.estimator, quantiles }, startX: catalog.start.x };
}

const groupName = (/** @type {Member[]} */ runs) => runs.map((run) => run.id).sort((a, b) => a - b).join();

/** @param {Questions["cells"][0]} question */
async function reportCells({ groups, keys: wanted, stat }) {
  const { members, keys, estimator } = await gather(groups, wanted);
  return wanted.map((key) =>
    members.map((runs) => keys.get(key)?.cells?.[stat]?.[groupName(runs)] ?? cellOf(runs, key, stat, keys, estimator))
  );
}

/** @param {Questions["curves"][0]} question @returns {Promise<Curves[]>} */
async function reportCurves({ groups, keys: wanted, x, smooth }) {
  const { members, keys, estimator, startX } = await gather(groups, [...wanted, x]);
  const stepTitle = [...new Set(members.flat().map((run) => run.stepTitle))].join(" / ") || "step";
  return wanted.map((key) => {
    const stored = keys.get(key), notes = new Set(), sample = stored?.sample;
    const lines = members.map((runs) => {
      const ready = !smooth && x === startX && stored?.groups[groupName(runs)], isGroup = runs.length > 1;
      if (!ready && isGroup && estimator.band === "bootstrap") {
        notes.add("A report has bootstrap bands only for the groups that it opens with.");
      }
      if (!ready && sample && (isGroup || smooth)) {
        notes.add(
          `${isGroup ? "Groups are" : "Smoothing is"} based on ${
            counted(sample.length, "even step")
          } here, so spikes may be missing.`,
        );
      }
      try {
        return ready || lineOf(runs, key, x, smooth, keys, estimator);
      } catch (error) {
        notes.add(error instanceof Error ? error.message : "");
        return null;
      }
    });
    const lacking = members.flat().filter((run) => x && x !== "wall_time" && !keys.get(x)?.runs[run.id]).length;
    if (lacking) notes.add(`Runs without this x axis, which are left out: ${lacking}.`);
    const longest = members.flat().flatMap((run) => stored?.runs[run.id] ?? []).sort((a, b) => b.rows - a.rows)[0];
    const thinned = longest?.stretch &&
      `Thinned to about ${Number(longest.y.length.toPrecision(2))} of ${
        counted(longest.rows, "row")
      } a run, with the extremes kept; jaxlog serve shows all.`;
    const xTitle = x === "wall_time" ? "seconds since the first row" : x || stepTitle;
    return {
      lines,
      notes: [thinned || "", ...[...notes].slice(-3), notes.size > 3 ? `And ${notes.size - 3} more such notes.` : ""]
        .filter(Boolean),
      xTitle,
      hasWholeSteps: !x,
      digits: stored?.digits,
    };
  });
}

/** @type {{ [Name in keyof Questions]: (question: Questions[Name][0]) => Promise<Questions[Name][1]> }} */
const reportAnswers = {
  catalog: () => embeddedAnswer("catalog"),
  matching: async ({ conditions }) => matching((await gather([], [])).all, conditions),
  cells: reportCells,
  curves: reportCurves,
  details: ({ run }) => embeddedAnswer("details", run),
  diagnosis: ({ run }) => embeddedAnswer("diagnosis", run),
  incident: ({ run, index }) => embeddedAnswer("incident", run, index),
  steps: ({ run, key }) => embeddedAnswer("steps", run, key),
  medium: ({ run, key, step }) => embeddedAnswer("medium", run, key, step),
  histograms: ({ run, key }) => embeddedAnswer("histograms", run, key),
};

/** @type {Source} */
export const askReport = (name, question) => reportAnswers[name](question);
