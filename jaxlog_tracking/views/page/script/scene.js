// From the view to the scene: which runs are chosen, how they are grouped, and what each line is called.

/** @import { Catalog, Group, Run, Scene, Source } from "./types.d.ts" */
import { messageOf } from "./dom.js";
import { wordTest } from "./text.js";
import { view } from "./view.js";

/** In `view.group`, all fields that differ but seeds. */
export const SETTINGS = "*";

/** @param {Source} source @param {Catalog} catalog @returns {Promise<Scene>} */
export async function sceneOf(source, catalog) {
  const fields = catalog.fields.filter(({ name, isSetting }) =>
    view.group.includes(name) || (isSetting && view.group.includes(SETTINGS))
  ).sort((a, b) => view.group.indexOf(a.name) - view.group.indexOf(b.name));
  const isGrouped = fields.length > 0 || view.group.includes(SETTINGS);
  const all = isGrouped ? partition(catalog, fields) : catalog.runs.map((run) => [run]);
  const labelOf = (/** @type {Run} */ run) =>
    isGrouped ? fields.map((field) => field.labels[run.values[field.index]]).join(", ") || "all runs" : run.name;

  let chosen = new Set(catalog.runs), error = "";
  try {
    chosen = new Set(await choose(source, catalog, labelOf));
  } catch (reason) {
    error = `${messageOf(reason)} All runs are shown.`;
  }
  const unticked = new Set(view.unticked);
  /** @type {Group[]} */
  const groups = all.map((members, index) => {
    const runs = members.filter((run) => chosen.has(run));
    return {
      label: labelOf(members[0]),
      colour: colourOf(catalog.colours, isGrouped ? index : members[0].id),
      runs,
      ticked: runs.filter((run) => !unticked.has(run.name)),
    };
  }).filter(({ runs }) => runs.length);
  return {
    source,
    catalog,
    keys: keysOf(catalog, [...chosen]),
    isGrouped,
    groupedBy: fields,
    groups,
    drawn: groups.filter(({ ticked }) => ticked.length),
    error,
  };
}

/**
 * The runs that agree in these fields, in the order of their values. `analysis` has numbered each field's values.
 * @param {Catalog} catalog @param {Catalog["fields"]} fields
 */
function partition({ runs }, fields) {
  const order = (/** @type {Run} */ a, /** @type {Run} */ b) =>
    fields.reduce((found, { index }) => found || a.values[index] - b.values[index], 0);
  /** @type {Run[][]} */
  const groups = [];
  for (const run of runs.toSorted(order)) {
    const last = groups.at(-1);
    if (last && !order(last[0], run)) last.push(run);
    else groups.push([run]);
  }
  return groups;
}

/**
 * The runs that the Runs box asks for: those with any of the names in it, that meet its conditions as for `--where`.
 * @param {Source} source @param {Catalog} catalog @param {(run: Run) => string} labelOf
 */
async function choose(source, catalog, labelOf) {
  const typed = view.runs.trim().replace(/\s+/g, " "), { runs } = catalog;
  if (!typed) return runs;
  const textsOf = (
    /** @type {Run} */ run,
  ) => [run.name, labelOf(run), differences(catalog, run), `${run.name} ${differences(catalog, run)}`];
  const exact = runs.filter((run) => textsOf(run).includes(typed));
  if (exact.length) return exact;

  const names = new Set(runs.map((run) => run.name)), conditions = [];
  /** @type {((name: string) => boolean)[]} */
  const tests = [];
  const words = typed.replace(/ ?(!=|[<>]=?|=) ?/g, "$1").match(/(?:"[^"]*"|\[[^\]]*\]|\S)+/g) ?? [];
  for (const word of words.map((each) => names.has(each) ? each : each.replace(/,$/, ""))) {
    if (names.has(word)) tests.push((name) => name === word);
    // Hydra puts conditions into names.
    else if (/[=<>]/.test(word) && !(/,.*=/.test(word) && runs.some((run) => run.name.includes(word)))) {
      conditions.push(word);
    } else if (word) tests.push(wordTest(word));
  }
  const meeting = conditions.length ? new Set(await source("matching", { conditions })) : undefined;
  return runs.filter((run) =>
    (!meeting || meeting.has(run.id)) && (!tests.length || tests.some((test) => test(run.name)))
  );
}

/** The config fields in which a run differs from others, and that its name does not tell. @param {Catalog} catalog @param {Run} run */
export function differences({ fields }, run) {
  return fields.filter(({ isConfig, index, texts }) => isConfig && texts[run.values[index]] !== null)
    .map(({ labels, index }) => labels[run.values[index]])
    .filter((label) => !run.name.includes(label) && !label.endsWith(`=${run.name}`) && !label.endsWith(`/${run.name}`))
    .join(", ");
}

/** After the fixed colours, hues are a golden angle apart. @param {string[]} colours @param {number} index */
const colourOf = (colours, index) => colours[index] ?? `hsl(${(index * 137.5) % 360} 62% ${[32, 42, 52][index % 3]}%)`;

/** The keys that any of these runs has, in the catalog's order. @param {Catalog} catalog @param {Run[]} runs */
export function keysOf({ keys, keySets }, runs) {
  const logged = new Set([...new Set(runs.map((run) => run.keySet))].flatMap((set) => keySets[set]));
  return keys.filter((_, at) => logged.has(at));
}

/** The ids of each group's ticked runs. @param {Group[]} groups */
export const membersOf = (groups) => groups.map(({ ticked }) => ticked.map((run) => run.id));

/** A number that grows when any of the groups' ticked runs changes on disk. @param {Group[]} groups */
export const versionOf = (groups) =>
  groups.reduce((most, { ticked }) => ticked.reduce((own, run) => Math.max(own, run.version), most), 0);
