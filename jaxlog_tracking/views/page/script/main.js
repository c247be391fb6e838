// The page's start. It asks a source for the catalog of runs, and shows the sections again whenever the view or the
// catalog changes. `types.d.ts` lists the questions that a source answers.

/** @import { Catalog } from "./types.d.ts" */
import { showControls, showHeader } from "./controls.js";
import { showCurves, showLayers } from "./curves.js";
import { showDiagnoses } from "./diagnosis.js";
import { busy, messageOf, part } from "./dom.js";
import { askReport, isReport } from "./report.js";
import { showMedia } from "./media.js";
import { sceneOf } from "./scene.js";
import { askServer } from "./server.js";
import { showTable } from "./table.js";
import { setStart, watchView } from "./view.js";

const POLL_MILLISECONDS = 500;
const source = isReport ? askReport : askServer, trouble = part("trouble", HTMLElement);
/** @type {Catalog | undefined} */
let catalog;
let isShowing = false, isStale = false;

/** Changes that come while the page is being updated are taken in together afterwards. */
async function show() {
  isStale = true;
  if (isShowing) return;
  for (isShowing = true; catalog && isStale;) {
    isStale = false;
    try {
      const scene = await sceneOf(source, catalog);
      for (const section of [showControls, showCurves, showLayers, showMedia, showDiagnoses, showHeader]) {
        section(scene);
      }
      await showTable(scene);
      trouble.textContent = "";
    } catch (error) {
      trouble.textContent = messageOf(error);
    }
  }
  isShowing = false;
}

async function poll(wasLost = false) {
  let isLost = false;
  try {
    const news = document.hidden && catalog
      ? null
      : await source("catalog", { version: wasLost ? "" : catalog?.version ?? "" });
    if (news) {
      // What failed to load while the server was away is asked for again.
      if (wasLost) dispatchEvent(new Event("online"));
      setStart(news.start);
      catalog = news;
      busy(show());
    }
    isLost = wasLost && !news;
  } catch (error) {
    isLost = true;
    trouble.textContent = `${messageOf(error)} What is shown may be out of date.`;
  }
  if (!isReport) setTimeout(poll, POLL_MILLISECONDS, isLost);
}

watchView(() => busy(show()));
busy(poll());
