// Keeps the panels on our nodes true. Each is drawn from the server's forecast for the prompt that would be queued,
// and from its node's last result in this workflow. Events never write to a panel: they only make a refresh due.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { queuedPrompt, usesOfNodes } from "./graphs.js";
import { blocksFor } from "./panel/blocks.js";
import { forecastsFor } from "./panel/forecasts.js";
import { activeWorkflow, adoptOutputs, followRuns, resultsOf } from "./panel/runs.js";
import { addPanel, hasPanel, show, showWaiting } from "./panel/view.js";

const TICK = 200; // milliseconds, in which changes gather
const FILES_MAY_CHANGE = 3000; // after this long

// The page tells of no change that is made in a Vue node or the Parameters panel, so any of these may be one.
const USER_EVENTS = ["click", "pointerup", "keyup", "change"];
const PAGE_EVENTS = ["graphChanged", "promptQueued"];

let isEdited = true;
let shown = {}; // the `workflow`, `prompt` and `forecasts` of the last refresh
let askedAt = -Infinity;

const noteEdit = () => (isEdited = true);
const askAgain = () => (askedAt = -Infinity);
const isTimeToAsk = () => performance.now() - askedAt > FILES_MAY_CHANGE;

// Until a load ends, older front ends have the new graph under the old workflow's name.
const isLoading = (workflow) => workflow.changeTracker?.constructor.isLoadingGraph;

function draw({ workflow, forecasts }, uses) {
  const results = resultsOf(workflow);
  const known = uses.map((use) => ({ ...use, forecast: forecasts[use.id], result: results.get(use.id) }));
  known.sort((a, b) => a.id.localeCompare(b.id, "en", { numeric: true })); // the graph's order changes with a click
  for (const node of new Set(uses.map(({ node }) => node))) {
    show(node, blocksFor(known.filter((use) => use.node === node)));
  }
}

async function refresh(workflow) {
  const mustRead = isEdited || workflow !== shown.workflow;
  isEdited = false;
  const uses = usesOfNodes(app.rootGraph).filter(({ node }) => hasPanel(node));
  let { prompt, forecasts } = shown;
  if (mustRead) prompt = uses.length ? await queuedPrompt(app.rootGraph) : {};

  const isNew = JSON.stringify(prompt) !== JSON.stringify(shown.prompt);
  if (isNew) for (const { node } of uses) showWaiting(node);
  if (isNew || isTimeToAsk()) {
    askedAt = performance.now();
    forecasts = prompt && (uses.length ? await forecastsFor(prompt) : {});
  }
  shown = { workflow, prompt, forecasts };
  if (forecasts) draw(shown, uses);
  else for (const { node } of uses) showWaiting(node);
}

async function keepFresh() {
  const workflow = activeWorkflow();
  const canRefresh = workflow && !isLoading(workflow) && !document.hidden && api.socket?.readyState === WebSocket.OPEN;
  try {
    if (canRefresh && (isEdited || isTimeToAsk() || workflow !== shown.workflow)) await refresh(workflow);
  } finally {
    setTimeout(keepFresh, TICK);
  }
}

followRuns(askAgain); // now, to listen before the page itself does

app.registerExtension({
  name: "Nibble.Panel",
  setup() {
    for (const name of USER_EVENTS) window.addEventListener(name, noteEdit, { capture: true });
    for (const name of PAGE_EVENTS) api.addEventListener(name, noteEdit);
    api.addEventListener("nibble.changed", askAgain);
    forecastsFor({}); // notes which files the page's lists were made from
    keepFresh();
  },
  nodeCreated(node) {
    addPanel(node);
    noteEdit();
  },
  refreshComboInNodes: askAgain,
  async onNodeOutputsUpdated(outputs) {
    await Promise.resolve(); // older front ends announce an empty object, and then fill it
    if (app.isGraphReady && activeWorkflow()) adoptOutputs(outputs);
    noteEdit();
  },
});
