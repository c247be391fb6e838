// The source of `jaxlog serve`, which sends each question to the server.

/** @import { Curves, Questions, Source } from "./types.d.ts" */
import { unpack } from "./packets.js";

/** @param {string} name @param {unknown} question */
async function post(name, question) {
  // The address is relative and carries the token along, so the page works behind a tunnel on any port.
  const response = await fetch(`${name}${location.search}`, { method: "POST", body: JSON.stringify(question) })
    .catch(() => Promise.reject(new Error("The server does not answer.")));
  if (!response.ok) throw new Error(await response.text());
  return unpack(new Uint8Array(await response.arrayBuffer()));
}

/** @type {Map<string, { keys: string[], answer: Promise<Curves[]> }>} */
const batches = new Map();

/** Charts that come into view together ask together, so that the server reads each run once. @param {Questions["curves"][0]} question */
async function postCurves({ keys, ...rest }) {
  const name = JSON.stringify(rest);
  const batch = batches.get(name) ?? {
    keys: /** @type {string[]} */ ([]),
    answer: Promise.resolve().then(/** @returns {Promise<Curves[]>} */ () => {
      batches.delete(name);
      return post("curves", { ...rest, keys: batch.keys });
    }),
  };
  batches.set(name, batch);
  const end = batch.keys.push(...keys);
  return (await batch.answer).slice(end - keys.length, end);
}

/** @type {Source} */
export const askServer = (name, question) =>
  name === "curves" ? postCurves(/** @type {Questions["curves"][0]} */ (question)) : post(name, question);
