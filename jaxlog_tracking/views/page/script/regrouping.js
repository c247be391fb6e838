// The cells and lines of any group of a report's runs. A report has no server to ask, so this follows `analysis`:
// `standing.py`, `bands.py`, `listing.py`, `curves.py` and `forks.py`, which give the reasons for each rule.

/** @import { Catalog, Cell, Line, Member, ReportKey } from "./types.d.ts" */
/** @typedef {Catalog["estimator"] & { quantiles: Float64Array }} Estimator */
/** @typedef {{ run: Member, steps: Float64Array, places: Float64Array, at: Float64Array, values: Float64Array }} Track */
import { firstFrom } from "./scales.js";

const BLOW_UP = 1e6;

const isUnfinished = (/** @type {Member} */ run) => run.status === "running" || run.status === "failed";
const sumOf = (/** @type {number[]} */ values) => values.reduce((sum, value) => sum + value, 0);
const lastOf = (/** @type {Float64Array} */ values) => values[values.length - 1];

/** @param {Float64Array} gaps */
export function stepsOf(gaps) {
  let step = 0;
  return gaps.map((gap) => step += gap);
}

/** The runs that diverged in a key. @param {Member[]} runs @param {string} key @param {Map<string, ReportKey>} keys */
function divergedIn(runs, key, keys) {
  /** @type {Map<string, number>} */
  const usual = new Map();
  const extremesOf = (
    /** @type {Member} */ run,
    /** @type {string} */ name,
  ) => [...keys.get(name)?.runs[run.id]?.extremes ?? []];
  const endsBadly = (/** @type {Member} */ run, /** @type {string} */ name) => {
    const [last, , , start] = extremesOf(run, name);
    if (last === undefined) return false;
    if (!usual.has(name)) {
      const peaks = runs.map((each) =>
        Math.max(0, ...extremesOf(each, name).slice(0, 3).filter(Number.isFinite).map(Math.abs))
      );
      const sorted = peaks.filter(Boolean).sort((a, b) => a - b);
      const isLoss = /loss/i.test(name) && !/scale/i.test(name);
      usual.set(name, Math.min(Math.max(sorted[(sorted.length - 1) >> 1] ?? 0, 1), isLoss ? BLOW_UP : Infinity));
    }
    return !Number.isFinite(last) || Math.abs(last) > BLOW_UP * Math.max(usual.get(name) ?? 0, start);
  };
  return runs.filter((run) => {
    const bad = run.telling.filter((name) => endsBadly(run, name));
    return endsBadly(run, key) || run.hasFailedAtNaN || (bad.length > 0 && bad.length === run.telling.length) ||
      bad.some((name) => extremesOf(run, name).slice(0, 3).some(Number.isFinite));
  });
}

/** The runs whose values may be averaged as final. @param {Member[]} runs */
function atTheEnd(runs) {
  const finished = runs.filter((run) => !isUnfinished(run));
  const end = Math.max(...(finished.length ? finished : runs).map((run) => run.step ?? 0));
  return runs.filter((run) => !isUnfinished(run) || run.step === end);
}

/** The centre and the edges of the band. A bootstrap needs NumPy's random numbers, and has none here. @param {number[]} values @param {Estimator} estimator */
function estimate(values, { center: kind, band, quantiles }) {
  const ordered = values.toSorted((a, b) => a - b), count = ordered.length;
  const cut = kind === "iqm" ? count >> 2 : kind === "median" ? (count - 1) >> 1 : 0;
  const center = sumOf(ordered.slice(cut, count - cut)) / (count - 2 * cut);
  const squares = (/** @type {number[]} */ own) => {
    const mean = sumOf(own) / count;
    return sumOf(own.map((value) => (value - mean) ** 2));
  };
  const edges = () => {
    if (count < 2 || band === "bootstrap") return [NaN, NaN];
    if (band === "range") return [ordered[0], ordered[count - 1]];
    if (band === "ci" && kind === "median") {
      return quantiles[count] ? [ordered[quantiles[count] - 1], ordered[count - quantiles[count]]] : [NaN, NaN];
    }
    const clipped = ordered.map((value) => Math.min(Math.max(value, ordered[cut]), ordered[count - 1 - cut]));
    const error = Math.sqrt(squares(clipped) / (count - 1) / count) / (kind === "iqm" ? 0.5 : 1);
    const reach = band === "std"
      ? Math.sqrt(squares(ordered) / count)
      : band === "ci"
      ? error * quantiles[count - 2 * cut - 1]
      : error;
    return [center - reach, center + reach];
  };
  return [center, ...edges()].map((value) =>
    ordered[0] === ordered[count - 1] && !Number.isNaN(value) ? ordered[0] : value
  );
}

/**
 * @param {Member[]} runs @param {string} key @param {string} stat
 * @param {Map<string, ReportKey>} keys This key, and the telling keys of the runs.
 * @param {Estimator} estimator
 * @returns {Cell | null}
 */
export function cellOf(runs, key, stat, keys, estimator) {
  const values = keys.get(key)?.values[stat] ?? {}, having = runs.filter((run) => run.id in values);
  if (!having.length) return null;
  const diverged = divergedIn(runs, key, keys), ended = atTheEnd(having.filter((run) => !diverged.includes(run)));
  const final = (ended.length ? ended : having).filter((run, _, all) => {
    const [value, settled] = values[run.id];
    if (settled === undefined) return true;
    const alike = all.filter(({ id }) => values[id][0] === value);
    return !(settled <= sharedUntil(alike)[alike.indexOf(run)]);
  });
  const counted = final.filter((run) => Number.isFinite(values[run.id][0]));
  const numbers = counted.length
    ? estimate(counted.map((run) => values[run.id][0]), estimator)
    : [values[final[0].id][0], NaN, NaN];
  return {
    values: Float64Array.from(numbers),
    count: counted.length,
    diverged: diverged.map((run) => run.name),
    unfinished: runs.filter((run) => isUnfinished(run) && !diverged.includes(run)).map((run) => run.name),
    isSound: !diverged.length && counted.length === final.length && counted.some((run) => run.status !== "failed"),
  };
}

/** As `numpy.interp`. @param {number} x @param {Float64Array} known @param {Float64Array} values */
function interpolated(x, known, values) {
  const at = firstFrom(known, x);
  if (!at || at === known.length || known[at] === x) return values[Math.min(at, known.length - 1)];
  if (values[at] === values[at - 1]) return values[at];
  return (values[at] - values[at - 1]) / (known[at] - known[at - 1]) * (x - known[at - 1]) + values[at - 1];
}

/**
 * @param {Member} run @param {ReportKey} key @param {string} x @param {ReportKey | undefined} axis
 * @param {Float64Array | null} sample Steps that are to stand for all, as the extremes of thinned rows would mislead.
 * @returns {Track[]} None if the run has no value.
 */
function trackOf(run, key, x, axis, sample) {
  const series = key.runs[run.id], along = axis?.runs[run.id];
  if (!series || (x && !along)) return [];
  let rows = stepsOf(run.gaps), steps = stepsOf(series.gaps), values = series.y;
  if (sample && series.stretch) {
    const kept = new Set(
      [...sample].flatMap((step) =>
        steps[firstFrom(steps, step)] === step
          ? firstFrom(steps, step)
          : [firstFrom(steps, step) - 1, firstFrom(steps, step)]
      ),
    );
    [steps, values] = [steps, values].map((own) =>
      own.filter((_, at) => kept.has(at) || at === 0 || at === own.length - 1)
    );
  }
  if (!along) return [{ run, steps: rows, places: rows, at: steps, values }];

  const known = stepsOf(along.gaps).filter((_, at) => Number.isFinite(along.y[at]));
  let places = along.y.filter(Number.isFinite);
  if (x === "wall_time") {
    for (let at = places.length - 2; at >= 0; at--) places[at] = Math.min(places[at], places[at + 1]);
    places = places.map((time, _, all) => time - all[0]);
  }
  const fall = places.findIndex((place, at) => place < places[at - 1]);
  if (fall > 0) {
    throw new Error(`The x axis takes a key that never falls, and '${x}' falls at step ${known[fall]} of ${run.name}.`);
  }
  const isInside = (/** @type {number} */ step) => known[0] <= step && step <= lastOf(known);
  /** @type {Map<number, number[]>} */
  const byPlace = new Map();
  steps.forEach((step, at) => {
    const place = interpolated(step, known, places);
    if (isInside(step)) byPlace.get(place)?.push(values[at]) ?? byPlace.set(place, [values[at]]);
  });
  rows = rows.filter(isInside);
  const means = Float64Array.from(byPlace.values(), (own) => sumOf(own) / own.length);
  const track = {
    run,
    steps: rows,
    places: rows.map((step) => interpolated(step, known, places)),
    at: Float64Array.from(byPlace.keys()),
    values: means,
  };
  return means.length ? [track] : [];
}

const placeOf = (/** @type {Track} */ { steps, places }, /** @type {number} */ step) =>
  step < steps[0] ? -Infinity : interpolated(step, steps, places);

/** The places at which to read all runs. @param {Track[]} tracks @param {Track[]} sound @param {Float64Array | null} sample */
function gridOf(tracks, sound, sample) {
  const [first, ...others] = tracks.toSorted((a, b) => lastOf(b.at) - lastOf(a.at) || b.at.length - a.at.length);
  const rows = new Set(others.length ? first.places : []), all = new Set(sample ?? first.at);
  let start = first.at[0];
  for (const { at } of others) {
    for (const place of sample ? [] : at) if (place < start || rows.has(place)) all.add(place);
    start = Math.min(start, at[0]);
  }
  const grid = Float64Array.from(all).sort().filter((place) => start <= place && place <= lastOf(first.at));
  const late = sound.filter(({ places, at }) => places[0] < at[0] && at[0] <= grid[grid.length >> 1]);
  return grid.filter((place) => !late.some(({ places, at }) => places[0] <= place && place < at[0]));
}

/** For each run, the step up to which another stands for its rows. @param {Member[]} runs @param {Member[]} shunned */
function sharedUntil(runs, shunned = []) {
  const order = runs.toSorted((a, b) =>
    Number(shunned.includes(a)) - Number(shunned.includes(b)) || (a.branch ?? -Infinity) - (b.branch ?? -Infinity) || 0
  );
  return runs.map((run) =>
    Math.max(...order.slice(0, order.indexOf(run)).map(({ id }) => run.shared[id] ?? -Infinity))
  );
}

/** @param {Float64Array} values @param {boolean[]} covered @param {number} weight */
function smoothed(values, covered, weight) {
  let level = 0, mass = 0;
  return values.map((value, at) => {
    if (!covered[at] || !Number.isFinite(value)) return value;
    mass = mass * weight + 1;
    return level += value / mass - level / mass;
  });
}

/**
 * @param {Member[]} runs @param {string} key @param {string} x @param {number} smooth
 * @param {Map<string, ReportKey>} keys This key, `x`, and the telling keys of the runs.
 * @param {Estimator} estimator
 * @returns {Line | null}
 */
export function lineOf(runs, key, x, smooth, keys, estimator) {
  const stored = keys.get(key), isGroup = runs.length > 1;
  if (!stored) return null;
  const sample = isGroup || smooth ? stored.sample : null;
  const tracks = runs.flatMap((run) => trackOf(run, stored, x, x ? keys.get(x) : undefined, sample));
  if (!tracks.length) return null;
  const diverged = isGroup ? divergedIn(runs, key, keys) : [],
    unbroken = tracks.filter(({ run }) => !diverged.includes(run));
  const sound = unbroken.length ? unbroken : tracks,
    shared = sharedUntil(tracks.map(({ run }) => run), unbroken.length ? diverged : []);
  const grid = gridOf(tracks, sound, isGroup && !x ? sample : null);
  const rows = tracks.map((track, row) => {
    const until = Number.isFinite(shared[row]) ? placeOf(track, shared[row]) : -Infinity;
    const end = lastOf(diverged.includes(track.run) ? track.at : track.places);
    const raw = grid.map((place) => interpolated(place, track.at, track.values));
    const covered = Array.from(grid, (place) => track.at[0] <= place && place <= end && place > until);
    // One point of a sample stands for several rows.
    const weight = smooth ** (sample ? Math.max(stored.runs[track.run.id].rows / grid.length, 1) : 1);
    return { raw, covered, values: smooth ? smoothed(raw, covered, weight) : raw, counts: sound.includes(track) };
  });

  const gaps = grid.subarray(1).map((place, at) => place - grid[at]).sort(),
    spacing = gaps[(grid.length >> 1) - 1] ?? 1;
  const places = tracks.flatMap((track) => track.run.branch === null ? [] : placeOf(track, track.run.branch));
  const branches = [...new Set(places)].filter(Number.isFinite).sort((a, b) => a - b);
  if (!isGroup) {
    const own = stored.runs[runs[0].id],
      thinned = own.stretch && !x && !smooth ? { spacing: own.spacing, stretch: own.stretch } : {};
    return { x: grid, y: rows[0].values, raw: smooth ? rows[0].raw : undefined, spacing, branches, ...thinned };
  }
  const columns = Array.from(
    grid,
    (_, at) =>
      rows.filter(({ raw, covered, counts }) => counts && covered[at] && Number.isFinite(raw[at])).map(({ values }) =>
        values[at]
      ),
  );
  const bands = columns.map((values) => estimate(values, estimator));
  const [y, low, high] = [0, 1, 2].map((part) => Float64Array.from(bands, (band) => band[part]));
  const isBad = Array.from(grid, (_, at) => rows.some(({ raw, covered }) => covered[at] && !Number.isFinite(raw[at])));
  const final = atTheEnd(unbroken.map(({ run }) => run));
  return {
    ...{ x: grid, y, low, high, spacing, branches },
    runs: Float64Array.from(columns, (values) => values.length),
    bad: grid.filter((_, at) => isBad[at] && !isBad[at - 1]),
    leftOut: diverged.filter((run) => !sound.some((track) => track.run === run)).map((run) => run.name),
    unfinished: runs.filter((run) => isUnfinished(run) && !diverged.includes(run) && !final.includes(run)).map((run) =>
      run.name
    ),
  };
}
