// Swaps other GGUF packs' loaders for ours, in a workflow's JSON. The table comes from nodes/migration.py.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const replacements = new Map();
const isMissing = (type) => !(type in LiteGraph.registered_node_types);
const tell = (detail) => app.extensionManager.toast.add({ severity: "info", summary: "Nibble", detail, life: 5000 });

function newValues({ input_mapping }, oldValue) {
  const pairs = input_mapping.map(({ new_id, old_id, set_value }) => [new_id, set_value ?? oldValue(old_id)]);
  return Object.fromEntries(pairs.filter(([, value]) => value != null));
}

// Our loaders are taller. All that lies lower moves down, so that nothing is covered and each group keeps its nodes.
function grow(graph, node, height) {
  const [top, extra] = [node.pos[1], height - node.size[1]];
  if (extra <= 0) return;
  const covers = ({ pos: [x, y], size: [width] }) =>
    y > top && y < top + height + LiteGraph.NODE_TITLE_HEIGHT && x < node.pos[0] + node.size[0] && x + width > node.pos[0];
  const pushes = !node.flags?.collapsed && graph.nodes.some(covers);
  node.size[1] = height;
  if (!pushes) return;
  for (const { pos } of [...graph.nodes, ...(graph.reroutes ?? graph.extra?.reroutes ?? [])]) {
    if (pos[1] > top) pos[1] += extra;
  }
  for (const { bounding } of graph.groups ?? []) {
    if (bounding[1] > top) bounding[1] += extra;
    else if (bounding[1] + bounding[3] > top) bounding[3] += extra;
  }
}

function swapNode(graph, node, graphs) {
  const replacement = replacements.get(node.type);
  const { new_node_id, old_widget_ids, input_mapping } = replacement;
  const newName = (name) => input_mapping.find(({ old_id }) => old_id === name)?.new_id;
  const values = newValues(replacement, (name) => node.widgets_values?.[old_widget_ids.indexOf(name)]);
  const fresh = LiteGraph.createNode(new_node_id);
  node.type = new_node_id;
  node.widgets_values = fresh.widgets.filter((w) => w.serialize !== false).map((w) => values[w.name] ?? w.value);
  node.properties = { ...fresh.properties, models: node.properties?.models }; // not the other pack's name and version
  node.inputs = (node.inputs ?? []).flatMap((input) => {
    const name = newName(input.name);
    return name ? [{ ...input, name }] : input.link == null ? [] : [input];
  });
  for (const { type, properties } of graphs.flatMap(({ nodes }) => nodes)) {
    for (const promoted of (type === graph.id && properties?.proxyWidgets) || []) {
      if (String(promoted[0]) === String(node.id)) promoted[1] = newName(promoted[1]) ?? promoted[1];
    }
  }
  grow(graph, node, fresh.size[1]);
}

function swap(workflow, isWanted) {
  const within = (graph) => [graph, ...(graph.definitions?.subgraphs ?? []).flatMap(within)];
  const graphs = within(workflow).filter(({ nodes }) => nodes);
  let count = 0;
  for (const graph of graphs) {
    for (const node of graph.nodes.filter(({ type }) => replacements.has(type) && isWanted(type))) {
      swapNode(graph, node, graphs);
      count++;
    }
  }
  if (count) tell(`${count} GGUF ${count > 1 ? "loaders now run" : "loader now runs"} on Nibble, with the same files.`);
  return count;
}

async function switchToNibble() {
  const workflow = JSON.parse(JSON.stringify(app.rootGraph.serialize()));
  if (!swap(workflow, () => true)) return tell("This workflow has no loader of another GGUF pack.");
  const { changeTracker } = app.extensionManager.workflow.activeWorkflow;
  await changeTracker.updateState([workflow], changeTracker.undoQueue); // as a redo does, so that Undo takes it back
}

// A workflow from Windows or macOS may differ from our lists in letter case, slashes or the form of accents.
function respell(node) {
  const plain = (text) => String(text).normalize().toLowerCase().replaceAll("\\", "/");
  for (const widget of (node.comfyClass?.startsWith("Nibble") && node.widgets) || []) {
    const choices = Array.isArray(widget.options.values) ? widget.options.values : [];
    const alike = choices.filter((choice) => plain(choice) === plain(widget.value));
    if (alike.length === 1) widget.value = alike[0];
  }
}

app.registerExtension({
  name: "Nibble.Migration",
  commands: [{ id: "Nibble.Switch", label: "Switch to Nibble", icon: "pi pi-sync", function: switchToNibble }],
  menuCommands: [{ path: ["Edit"], commands: ["Nibble.Switch"] }],
  getNodeMenuItems: (node) => (replacements.has(node.type) ? [{ content: "Switch to Nibble", callback: switchToNibble }] : []),
  beforeConfigureGraph: (workflow) => swap(workflow, isMissing),
  loadedGraphNode: respell,
  async init() {
    for (const found of Object.values(await (await api.fetchApi("/node_replacements")).json()).flat()) {
      if (found.new_node_id.startsWith("Nibble")) replacements.set(found.old_node_id, found);
    }
    // There is no hook for a dropped API-format workflow, and the page would leave its unknown nodes out.
    const { loadApiJson } = app;
    app.loadApiJson = function (prompt, ...rest) {
      for (const node of Object.values(prompt)) {
        const found = isMissing(node.class_type) && replacements.get(node.class_type);
        if (found) Object.assign(node, { class_type: found.new_node_id, inputs: newValues(found, (name) => node.inputs?.[name]) });
      }
      const result = loadApiJson.call(this, prompt, ...rest);
      app.rootGraph.nodes.forEach(respell);
      return result;
    };
  },
});
