// Scales, which place values between 0 and 1 and choose the values to label.

/** @import { Scale } from "./types.d.ts" */
import { numberText } from "./text.js";

/** @param {number} low @param {number} high @param {boolean} isWhole Whether to label only whole numbers. */
export function linearScale(low, high, isWhole = false) {
  if (!(low < high)) {
    [low, high] = [low - (isWhole ? 1 : Math.abs(low) / 10 || 1), low + (isWhole ? 1 : Math.abs(low) / 10 || 1)];
  }
  const half = high / 2 - low / 2; // The whole span may overflow.
  return /** @type {Scale} */ ({
    low,
    high,
    place: (value) => (value / 2 - low / 2) / half,
    value: (place) => low * (1 - place) + high * place,
    ticks(count) {
      const rough = half / count * 2, power = 10 ** Math.floor(Math.log10(rough));
      const gap = Math.max(power * ([1, 2, 5].find((times) => times * power >= rough) ?? 10), isWhole ? 1 : 0);
      const all = Array.from(
        { length: count + 1 },
        (_, at) => Number(((Math.ceil(low / gap) + at) * gap).toPrecision(15)),
      );
      return [...new Set(all.filter((value) => low <= value && value <= high))];
    },
  });
}

/**
 * A logarithmic scale. One that has to hold zero or negative values is mirrored, and linear around zero.
 * @param {number} low @param {number} high @param {number} least The least size of a value other than zero.
 * @returns {Scale}
 */
export function logScale(low, high, least) {
  if (!(low < high) || !Number.isFinite(least)) return linearScale(low, high);
  const unit = Math.floor(Math.log10(least));
  const linearWithin = low > 0 ? undefined : Math.max(10 ** unit, Number.MIN_VALUE);
  const forth = (/** @type {number} */ value) => {
    if (!linearWithin) return Math.log10(Math.max(value, Number.MIN_VALUE));
    const size = Math.abs(value);
    return size <= linearWithin ? value / linearWithin : Math.sign(value) * (1 + Math.log10(size) - unit);
  };
  const back = (/** @type {number} */ at) => {
    if (!linearWithin) return 10 ** at;
    return Math.abs(at) <= 1 ? at * linearWithin : Math.sign(at) * 10 ** (Math.abs(at) - 1 + unit);
  };
  const inner = linearScale(forth(low), forth(high), true);
  return {
    low,
    high,
    linearWithin,
    place: (value) => inner.place(forth(value)),
    value: (place) => back(inner.value(place)),
    ticks(count) {
      const decades = inner.ticks(count).map((at) => Number(back(at).toPrecision(1)));
      if (decades.length > 2 || (linearWithin && decades.length > 1)) return decades;
      if (linearWithin || high < 5 * low) return linearScale(low, high).ticks(count);
      const near = [0, 1, 2].flatMap((up) =>
        [1, 2, 5].map((times) => Number(`${times}e${Math.floor(forth(low)) + up}`))
      );
      return near.filter((value) => low <= value && value <= high);
    },
  };
}

/** A short label that loses no digit. @param {number} value */
export function tickText(value) {
  const size = Math.abs(value);
  if (size >= 1e15 || (size && size < 1e-3)) return value.toExponential();
  for (const [suffix, unit] of Object.entries({ T: 1e12, G: 1e9, M: 1e6, k: 1e3 })) {
    if (size >= Math.max(unit, 1e4) && value % (unit / 100) === 0) return `${value / unit}${suffix}`;
  }
  return numberText(value, 15);
}

/** The index of the first of the ascending values that is at least `value`. @param {ArrayLike<number>} values @param {number} value */
export function firstFrom(values, value) {
  let low = 0, high = values.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** @param {ArrayLike<number>} values Ascending, and not empty. @param {number} value */
export function nearestIndex(values, value) {
  const after = Math.min(firstFrom(values, value), values.length - 1);
  return after && value - values[after - 1] < values[after] - value ? after - 1 : after;
}
