// `--where` for a report, which has no server to ask. It follows `analysis/choosing.py`.

/** @import { Member } from "./types.d.ts" */
import { globTest } from "./text.js";

/** @type {Record<string, unknown>} */
const PYTHON_WORDS = { True: true, False: false, None: null };

/** @param {Member[]} runs @param {string[]} conditions */
export function matching(runs, conditions) {
  /** @type {Map<string, { valuesOf: (run: Member) => unknown[], texts: string[] }>} */
  const wanted = new Map();
  for (const condition of conditions) {
    const [, name, text] = condition.match(/^(.*?)=(.*)$/s) ?? [];
    if (name === undefined) throw new Error(`Write FIELD=VALUE, such as lr=0.01, and not ${condition}.`);
    const isOwn = name === "name" || name === "status" || name === "tag";
    const field = isOwn
      ? name
      : [name, name.replace(/^config\//, "")].find((each) => runs.some((run) => fieldValue(run, each) !== undefined));
    if (field === undefined) throw new Error(`No run has the config field '${name}'.`);
    const valuesOf = (/** @type {Member} */ run) =>
      name === "name" || name === "status" ? [run[name]] : [fieldValue(run, field), ...(isOwn ? run.tags : [])];
    wanted.set(`${isOwn} ${field}`, { valuesOf, texts: [...wanted.get(`${isOwn} ${field}`)?.texts ?? [], text] });
  }
  return runs.filter((run) =>
    [...wanted.values()].every(({ valuesOf, texts }) =>
      valuesOf(run).some((value) => texts.some((text) => isWanted(value, text)))
    )
  ).map((run) => run.id);
}

/** A field, or an item in it such as `sizes.0`. @param {Member} run @param {string} field */
function fieldValue({ config }, field) {
  if (Object.hasOwn(config, field)) return parsedValue(config[field]);
  const { index } =
    [...field.matchAll(/\.\d|\[\d/g)].find((found) => Object.hasOwn(config, field.slice(0, found.index))) ?? {};
  if (index === undefined) return undefined;
  const path = field.slice(index).match(/[^.[\]]+/g) ?? [];
  return path.reduce(
    (/** @type {unknown} */ value, part) => value instanceof Object ? Reflect.get(value, part) : undefined,
    parsedValue(config[field.slice(0, index)]),
  );
}

/** @param {string} text @returns {unknown} */
function parsedValue(text) {
  if (Object.hasOwn(PYTHON_WORDS, text)) return PYTHON_WORDS[text];
  try {
    return JSON.parse(text);
  } catch {
    const number = text.replace(/inf(inity)?$/i, "Infinity").replace(/(?<=\d)_(?=\d)/g, "");
    return /^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|infinity|nan)$/i.test(number) ? Number(number) : text;
  }
}

/** @param {unknown} value @param {string} text */
function isWanted(value, text) {
  if (typeof value === "string") return globTest(text)(value);
  return value !== undefined && isSameValue(value, parsedValue(text));
}

/** A fraction that has passed through an array is only as exact as float32. @param {unknown} a @param {unknown} b @returns {boolean} */
function isSameValue(a, b) {
  if (typeof a === "number" && typeof b === "number") {
    return Object.is(a + 0, b + 0) ||
      (!Number.isInteger(a) && Math.abs(a - b) <= 2 ** -23 * Math.min(Math.abs(a), Math.abs(b)));
  }
  if (!(a instanceof Object && b instanceof Object)) return a === b;
  const entries = Object.entries(a);
  return a.constructor === b.constructor && entries.length === Object.keys(b).length &&
    entries.every(([name, own]) => isSameValue(own, Reflect.get(b, name)));
}
