// Numbers and lists as text, and the globs that users type.

/** So many significant digits, and all those of a whole number. @param {number} value */
export function numberText(value, digits = 5) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "inf" : "-inf";
  const size = Math.abs(value);
  if (Number.isSafeInteger(value) || (size >= 10 ** digits && size < 1e12)) return value.toFixed(0);
  const rounded = Number(value.toPrecision(digits));
  return size < 1e-4 || size >= 1e12 ? rounded.toExponential() : String(rounded);
}

/** The digits that tell apart values between these two. @param {number} low @param {number} high */
export function digitsBetween(low, high, least = 5) {
  const shared = Math.log10(Math.max(Math.abs(low), Math.abs(high)) / (high - low));
  return Number.isFinite(shared) ? Math.min(least + Math.max(0, Math.floor(shared)), 17) : 7;
}

/** @param {number} count @param {string} noun */
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** @param {string[]} texts */
export const listed = (texts, most = 3) =>
  texts.slice(0, most).join(", ") + (texts.length > most ? ` and ${texts.length - most} more` : "");

/** As Python's `fnmatch` reads a glob. A text also matches itself. @param {string} glob */
export function globTest(glob) {
  const source = glob.replace(/\[(!?)(\]?[^\]]*)\]|[^\w\s]/gu, (all, not, set) => {
    if (set) return `[${not ? "^" : ""}${set.replace(/[\\\]^[]/g, "\\$&")}]`;
    return all === "*" ? ".*" : all === "?" ? "." : all.replace(/[$()+.[\\\]^{|}]/g, "\\$&");
  });
  try {
    const pattern = new RegExp(`^${source}$`, "su");
    return (/** @type {string} */ text) => text === glob || pattern.test(text);
  } catch { // A range such as [z-a] matches nothing.
    return (/** @type {string} */ text) => text === glob;
  }
}

/** A word with * or ? is a glob, and any other a part of the text. Case does not matter. @param {string} word */
export function wordTest(word) {
  const lower = word.toLowerCase(), isGlob = globTest(lower);
  return (/** @type {string} */ text) => text.toLowerCase().includes(lower) || isGlob(text.toLowerCase());
}

/** Which keys the Keys box asks for: those that any of its words does. @param {string} typed */
export function keyTest(typed) {
  const tests = (typed.match(/\S+/g) ?? []).map(wordTest);
  return (/** @type {string} */ key) => !tests.length || tests.some((test) => test(key));
}
