// The two pictures made of coloured cells: layers over time, and histograms over time.

/** @import { Curves, Frame, Histograms, Line, Picture, Scale } from "./types.d.ts" */
import { RED } from "./chart.js";
import { element, named } from "./dom.js";
import { linearScale, logScale, nearestIndex } from "./scales.js";
import { counted, digitsBetween, numberText } from "./text.js";
import { view } from "./view.js";

// Evenly spaced colours of Matplotlib's viridis.
const VIRIDIS = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
const SHADES = Array.from({ length: 256 }, (_, shade) => {
  const place = shade / 256 * (VIRIDIS.length - 1), at = Math.floor(place);
  return `rgb(${VIRIDIS[at].map((part, own) => Math.round(part + (VIRIDIS[at + 1][own] - part) * (place - at)))})`;
});
const shadeOf = (/** @type {number} */ place) => SHADES[Math.min(Math.max(Math.floor(place * 256), 0), 255)];

/**
 * From where to where a point's cell reaches: halfway to its neighbours, but not into steps that were not logged.
 * @param {Pick<Line, "x" | "spacing" | "stretch">} line @param {number} at
 */
function cellAround({ x, spacing, stretch = 0 }, at) {
  const reach = (/** @type {number} */ gap) => (gap <= 2 * Math.max(spacing, stretch) ? gap : spacing) / 2;
  return [x[at] - reach(x[at] - x[at - 1]), x[at] + reach(x[at + 1] - x[at])];
}

/** The index of the point whose cell holds `place`, if any. @param {Pick<Line, "x" | "spacing">} line @param {number} place @param {Frame} frame */
function cellAt(line, place, { across }) {
  const at = nearestIndex(line.x, place), [from, to] = cellAround(line, at).map(across);
  return from - 2 <= across(place) && across(place) <= to + 2 ? at : undefined;
}

/** The whole pixels that a cell covers inside the chart, at least one. @param {number[]} cell @param {Frame} frame */
function pixelsOf([from, to], { across, left, right }) {
  const start = Math.round(across(from));
  return [Math.max(start, Math.floor(left)), Math.min(Math.max(Math.round(across(to)), start + 1), Math.ceil(right))];
}

const notLogged = (/** @type {number} */ x, /** @type {number} */ y) => ({
  x,
  y,
  rows: [element("div", {}, "Not logged here")],
});

/**
 * @param {{ layer: number, key: string, curves: Curves }[]} layers Each has one line.
 * @param {(key: string) => void} onChoose
 * @returns {Picture}
 */
export function layersPicture(layers, onChoose) {
  const rows = layers.flatMap(({ curves: { lines: [line], digits }, ...rest }) =>
    line ? [{ line, digits, ...rest }] : []
  );
  const { xTitle, hasWholeSteps } = layers[0].curves;
  return {
    xTitle,
    hasWholeSteps,
    margin: 72,
    tracks: rows.map(({ line }) => line.x),
    vertical: () => linearScale(-0.5, Math.max(rows.length, 1) - 0.5, true),
    labelOf: (row) => String(rows[row]?.layer ?? ""),
    trackAt: (_, height, { top, bottom }) =>
      Math.min(Math.max(Math.floor((bottom - height) / (bottom - top) * rows.length), 0), rows.length - 1),
    choose: (track) => onChoose(rows[track].key),

    paint(frame) {
      if (!rows.length) return ["This run has none of these keys."];
      const { context, up, right, top, bottom } = frame, colours = colourScale(rows.map(({ line }) => line), frame.x);
      let hasBad = false;
      // Where layers or steps share a pixel, the most unusual value shows, so that no spike is painted over.
      /** @type {Map<number, { height: number, cells: number[] }>} */
      const strips = new Map();
      rows.forEach(({ line }, row) => {
        const start = Math.min(Math.round(up(row + 0.5)), bottom - 1);
        const strip = strips.get(start) ?? { height: Math.max(Math.round(up(row - 0.5)) - start, 1), cells: [] };
        strips.set(start, strip);
        const places = line.y.map((value) => Number.isFinite(value) ? colours.place(value) : Infinity);
        const usual = places.filter(Number.isFinite).sort(), middle = usual[usual.length >> 1] ?? 0;
        places.forEach((place, at) => {
          const [from, to] = pixelsOf(cellAround(line, at), frame);
          for (let pixel = from; pixel < to; pixel++) {
            if (!(Math.abs(strip.cells[pixel] - middle) >= Math.abs(place - middle))) strip.cells[pixel] = place;
          }
        });
      });
      for (const [start, { height, cells }] of strips) {
        cells.forEach((place, pixel) => {
          hasBad ||= place === Infinity;
          context.fillStyle = place === Infinity ? RED : shadeOf(place);
          context.fillRect(pixel, start, 1, height);
        });
      }
      for (let height = top; height < bottom; height++) {
        context.fillStyle = shadeOf((bottom - height) / (bottom - top));
        context.fillRect(right + 8, height, 8, 1);
      }
      Object.assign(context, { fillStyle: "#667085", textAlign: "left" });
      for (const place of [0, 0.5, 1]) {
        const text = numberText(colours.value(place), digitsBetween(colours.low, colours.high, 3));
        const sign = place === 0 && colours.hasLess ? "\u2264" : place === 1 && colours.hasMore ? "\u2265" : "";
        context.fillText(sign + text, right + 20, bottom - place * (bottom - top), 50);
      }
      return [...new Set(layers.flatMap(({ curves }) => curves.notes)), hasBad ? "Red: not finite." : ""];
    },

    read(track, x, frame) {
      const { line, key, digits } = rows[track], at = cellAt(line, x, frame);
      if (at === undefined) return notLogged(x, track);
      const value = element("div", {}, named(key), " ", element("b", {}, numberText(line.y[at], digits ?? 5)));
      return { x: line.x[at], y: track, rows: [element("div", {}, `${xTitle} ${numberText(line.x[at], 7)}`), value] };
    },
  };
}

/**
 * One value in a hundred at each end may lie beyond the scale, since a blow-up would leave one colour for the rest.
 * @param {Line[]} lines @param {Scale} x
 */
function colourScale(lines, x) {
  const inView = lines.flatMap((line) => [...line.y.filter((_, at) => x.low <= line.x[at] && line.x[at] <= x.high)]);
  const sorted = Float64Array.from(inView).filter(Number.isFinite).sort(), cut = Math.floor(sorted.length / 100);
  if (!sorted.length) return { ...linearScale(0, 1), hasLess: false, hasMore: false };
  let [low, high] = [sorted[cut], sorted[sorted.length - 1 - cut]];
  if (low === high) [low, high] = [sorted[0], sorted[sorted.length - 1]];
  const least = sorted.reduce((found, value) => value ? Math.min(found, Math.abs(value)) : found, Infinity);
  const scale = view.log || (low > 0 && high > 100 * low) ? logScale(low, high, least) : linearScale(low, high);
  return { ...scale, hasLess: sorted[0] < low, hasMore: sorted[sorted.length - 1] > high };
}

/** @param {Histograms} histograms @returns {Picture} */
export function histogramsPicture({ x, spacing, edges, shares, zeros, nonfinite, isLog, notes }) {
  const bins = edges.length - 1, line = { x, spacing };
  const y = isLog ? logScale(edges[0], edges[bins], edges[0]) : linearScale(edges[0], edges[bins]);
  const percent = (/** @type {number} */ share) => `${numberText(100 * share, 3)}%`;
  return {
    xTitle: "step",
    hasWholeSteps: true,
    tracks: Array(bins).fill(x),
    vertical: (_, zoom) =>
      !zoom.length ? y : isLog ? logScale(zoom[0], zoom[1], zoom[0]) : linearScale(zoom[0], zoom[1]),
    trackAt: (_, height, { up }) => Math.max(edges.subarray(0, bins).findLastIndex((edge) => up(edge) >= height), 0),

    paint(frame) {
      const { context, up, top, bottom } = frame;
      const heights = edges.map((edge) => Math.round(Math.min(Math.max(up(edge), top), bottom)));
      x.forEach((_, at) => {
        const [from, to] = pixelsOf(cellAround(line, at), frame), own = shares.subarray(at * bins, (at + 1) * bins);
        if (to <= from) return;
        const most = Math.max(...own);
        own.forEach((share, bin) => {
          // The root and the floor keep a thin tail visible.
          context.fillStyle = `rgb(0 80 160 / ${share && 0.08 + 0.92 * Math.sqrt(share / most)})`;
          context.fillRect(from, heights[bin + 1], to - from, heights[bin] - heights[bin + 1]);
        });
        context.fillStyle = RED;
        if (nonfinite[at]) context.fillRect(from, top - 6, to - from, 4);
      });
      return [...notes, nonfinite.some(Boolean) ? "Red: some values are not finite." : ""];
    },

    read(bin, place, frame) {
      const at = cellAt(line, place, frame), middle = edges[bin] / 2 + edges[bin + 1] / 2;
      if (at === undefined) return notLogged(place, middle);
      const [from, to] = [bin, bin + 1].map((edge) => numberText(edges[edge], digitsBetween(y.low, y.high, 4)));
      const texts = [
        `step ${x[at]}`,
        `${percent(shares[at * bins + bin])} from ${from} to ${to}`,
        zeros[at] ? counted(zeros[at], "zero") : "",
        nonfinite[at] ? `${numberText(nonfinite[at])} not finite` : "",
      ];
      return { x: x[at], y: middle, rows: texts.filter(Boolean).map((text) => element("div", {}, text)) };
    },
  };
}
