// The picture of one key: a line for each run or group, with its band and its marks.

/** @import { Curves, Frame, Line, Picture, Scale } from "./types.d.ts" */
import { RED } from "./chart.js";
import { element, named, swatch } from "./dom.js";
import { firstFrom, linearScale, logScale, nearestIndex } from "./scales.js";
import { counted, digitsBetween, listed, numberText } from "./text.js";
import { view } from "./view.js";

const READ_AT_ONCE = 6;
const POINTS_WITH_DOTS = 40;

/**
 * @param {Curves} curves
 * @param {{ label: string, colour: string }[]} legend One for each line.
 * @returns {Picture}
 */
export function linesPicture({ lines, notes, xTitle, hasWholeSteps, digits: rightDigits }, legend) {
  const drawn = lines.flatMap((line, track) => line ? [{ line, track, ...legend[track] }] : []);
  /** The lines that reach `x`, each with its point there, and those nearest to a height first. */
  const near = (/** @type {number} */ x, /** @type {number} */ height, /** @type {Frame} */ frame) =>
    drawn.filter(({ line }) => line.x.length).map((each) => {
      const at = nearestIndex(each.line.x, x), value = each.line.y[at];
      const up = Number.isFinite(value) ? Math.max(frame.up(value), frame.top) : frame.top;
      const aside = Math.max(0, each.line.x[0] - x, x - each.line.x[each.line.x.length - 1]);
      const outside = frame.across(x + aside) - frame.across(x);
      return { ...each, at, up, outside, distance: Math.hypot(up - height, outside) };
    }).sort((a, b) => a.distance - b.distance);

  return {
    xTitle,
    hasWholeSteps,
    tracks: lines.map((line) => line?.x ?? []),
    vertical: (x, zoom) => valueScale(drawn.map(({ line }) => line), x, zoom),
    trackAt: (x, height, frame) => near(x, height, frame)[0]?.track ?? 0,

    paint(frame) {
      const { context, left, right, top, bottom, y } = frame;
      context.save();
      context.beginPath();
      context.rect(left - 3, top - 3, right - left + 6, bottom - top + 6);
      context.clip();
      for (const { line, colour } of drawn) paintBand(frame, line, colour);
      for (const { line, colour } of drawn) paintLine(frame, line, colour, drawn.length > 20 ? 1 : 1.5);
      context.restore();
      const marks = new Set(drawn.flatMap(({ line, colour }) => paintMarks(frame, line, colour)));
      const bent = y.linearWithin && `Log scale, mirrored, and linear within \u00b1${numberText(y.linearWithin)}.`;
      const names = (/** @type {string} */ title, /** @type {"leftOut" | "unfinished"} */ field) => {
        const found = drawn.flatMap(({ line }) => line[field] ?? []);
        return found.length ? `${title}: ${listed(found.map((name) => `\u2068${name}\u2069`))}.` : "";
      };
      const groups = [names("Diverged, and left out", "leftOut"), names("Stopping short", "unfinished")];
      return [
        drawn.length || notes.length ? "" : "No chosen run has this key.",
        ...marks,
        ...groups,
        bent || "",
        ...notes,
      ];
    },

    read(track, x, frame) {
      const line = lines[track];
      if (!line) return undefined;
      const at = nearestIndex(line.x, x), place = line.x[at], finite = line.y.filter(Number.isFinite).sort();
      const digits = rightDigits
        ? digitsBetween(finite[0], finite[finite.length - 1], rightDigits)
        : digitsBetween(frame.y.low, frame.y.high);
      const others = near(place, frame.up(line.y[at]) || 0, frame).filter((each) =>
        each.track !== track && !each.outside
      );
      const rows = [{ line, at, ...legend[track] }, ...others.slice(0, READ_AT_ONCE - 1)].map((each) => {
        const { x, y, low, high, raw, runs } = each.line,
          text = (/** @type {number} */ value) => numberText(value, digits);
        const more = [
          low && high && !Number.isNaN(low[each.at]) && `${text(low[each.at])} to ${text(high[each.at])}`,
          runs && counted(runs[each.at], "run"),
          raw && `unsmoothed ${text(raw[each.at])}`,
          x[each.at] !== place && `at ${numberText(x[each.at], 7)}`,
        ].filter(Boolean).join(", ");
        const value = element("b", {}, text(y[each.at]));
        return element("div", {}, swatch(each.colour), named(each.label), " ", value, more ? ` (${more})` : "");
      });
      const rest = others.length - READ_AT_ONCE + 1;
      if (rest > 0) rows.push(element("div", {}, `and ${rest} more`));
      return { x: place, y: line.y[at], rows: [element("div", {}, `${xTitle} ${numberText(place, 7)}`), ...rows] };
    },
  };
}

/** The indices from and before which a line's points are in view. @param {Line} line @param {Scale} x */
function pointsInView(line, x) {
  const after = firstFrom(line.x, x.high);
  return [firstFrom(line.x, x.low), line.x[after] === x.high ? after + 1 : after];
}

/**
 * A scale for all values in view. A blow-up at the end of a line would flatten all else, and is left out.
 * @param {Line[]} lines @param {Scale} x @param {number[]} zoom
 */
function valueScale(lines, x, zoom) {
  let low = Infinity, high = -Infinity, least = Infinity;
  /** @type {number[]} */
  const all = [];
  const take = (/** @type {number} */ value) => {
    if (!Number.isFinite(value)) return;
    low = Math.min(low, value);
    high = Math.max(high, value);
    if (value) least = Math.min(least, Math.abs(value));
    if (!view.outliers) all.push(value);
  };
  for (const isLastResort of [false, true]) {
    for (const line of low <= high ? [] : lines) {
      let [from, to] = pointsInView(line, x);
      if (isLastResort) [from, to] = [Math.max(from - 1, 0), to + 1];
      else if (!view.log) to = Math.min(to, blowUpOf(line));
      for (const values of [line.y, line.raw]) values?.subarray(from, Math.max(from, to)).forEach(take);
      // On a log scale, a band that reaches below zero would bend the scale for positive lines.
      for (const edge of view.log ? [line.high] : [line.low, line.high]) {
        edge?.subarray(from, Math.max(from, to)).forEach(take);
      }
    }
  }
  if (all.length) {
    const sorted = Float64Array.from(all).sort(), cut = Math.floor(sorted.length / 20);
    [low, high] = [sorted[cut], sorted[sorted.length - 1 - cut]];
  }
  if (zoom.length) [low, high] = zoom;
  if (!(low <= high)) return linearScale(0, 1);
  return view.log ? logScale(low, high, least) : linearScale(low, high);
}

/** The index from which a line stays far beyond its usual size, or is not finite. @param {Line} line */
function blowUpOf({ y }) {
  const sizes = y.map(Math.abs).filter((size) => size > 0 && size < Infinity), last = Math.abs(y[y.length - 1]);
  if (last <= 1000 * sizes[0]) return y.length;
  const limit = 1000 * Math.max(sizes[0], sizes.sort()[(sizes.length - 1) >> 1]);
  return y.findLastIndex((value) => Math.abs(value) <= limit) + 1;
}

/** @param {Frame} frame @param {Line} line @param {string} colour */
function paintBand({ context, across, up }, { x, low, high }, colour) {
  if (!low || !high) return;
  context.beginPath();
  for (let from = 0, to = 0; from < x.length; from = ++to) {
    while (Number.isFinite(low[to]) && Number.isFinite(high[to])) to++;
    if (to > from) context.moveTo(across(x[from]), up(low[from]));
    for (let at = from; at < to; at++) context.lineTo(across(x[at]), up(high[at]));
    for (let at = to - 1; at >= from; at--) context.lineTo(across(x[at]), up(low[at]));
  }
  Object.assign(context, { fillStyle: colour, globalAlpha: 0.16 });
  context.fill();
}

/** @param {Frame} frame @param {Line} line @param {string} colour @param {number} width */
function paintLine(frame, line, colour, width) {
  const { context, across, up } = frame, [from, to] = pointsInView(line, frame.x);
  for (const values of [line.raw, line.y]) {
    if (!values) continue;
    const isFaint = values === line.raw;
    Object.assign(context, { strokeStyle: colour, fillStyle: colour, globalAlpha: isFaint ? 0.22 : 1 });
    Object.assign(context, { lineWidth: isFaint ? 1 : width, lineJoin: "bevel" });
    context.beginPath();
    for (let at = Math.max(from - 1, 0); at <= to; at++) {
      if (!Number.isFinite(values[at])) continue;
      const x = across(line.x[at]), y = up(values[at]), isJoined = at >= from && Number.isFinite(values[at - 1]);
      if (isJoined) context.lineTo(x, y);
      else context.moveTo(x, y);
      const isAlone = !isJoined && !Number.isFinite(values[at + 1]);
      if (isAlone || (to - from <= POINTS_WITH_DOTS && !isFaint)) context.fillRect(x - 1.75, y - 1.75, 3.5, 3.5);
    }
    context.stroke();
  }
}

/**
 * Mark where a line stops being finite, leaves the chart, or branches off. Returns what those marks mean.
 * @param {Frame} frame @param {Line} line @param {string} colour
 */
function paintMarks(frame, line, colour) {
  const { context, across, up, top, bottom, x, y } = frame, [from, to] = pointsInView(line, x), meanings = [];
  const mark = (/** @type {string} */ sign, /** @type {number} */ place, /** @type {number} */ height) => {
    context.fillStyle = colour;
    context.fillText(sign, across(place), height);
  };
  const values = line.raw ?? line.y;
  const side = (/** @type {number} */ at) =>
    !Number.isFinite(values[at]) ? "\u00d7" : values[at] > y.high ? "\u25b4" : values[at] < y.low ? "\u25be" : "";
  for (let at = from, before = ""; at < to; at++) {
    const sign = side(at);
    if (sign && sign !== before) {
      mark(sign, line.x[at], sign === "\u25be" ? bottom - 3 : top - 6);
      meanings.push(sign === "\u00d7" ? "\u00d7 Not finite." : `${sign} Off the chart.`);
    }
    before = sign;
  }
  for (const place of line.bad ?? []) {
    if (place < x.low || place > x.high) continue;
    mark("\u00d7", place, top - 6);
    meanings.push("\u00d7 Not finite.");
  }
  if (line.incident !== undefined && x.low <= line.incident && line.incident <= x.high) {
    context.fillStyle = `${RED}66`;
    context.fillRect(across(line.incident) - 0.5, top, 1, bottom - top);
  }
  for (const branch of line.branches ?? []) {
    if (branch < x.low || branch > x.high) continue;
    mark("\u25c6", branch, up(line.y[nearestIndex(line.x, branch)]));
    meanings.push("\u25c6 Forked here.");
  }
  return meanings;
}
