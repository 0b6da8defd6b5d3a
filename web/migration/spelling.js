// A workflow from Windows or macOS may differ from our lists in letter case, slashes or the form of accents.
import { findWidget, hostsOf, sourceOf } from "../graphs.js";

export const plain = (text) => String(text).normalize().toLowerCase().replaceAll("\\", "/");

// Every widget that can give an input its value: its own, a primitive node's, and those that it is promoted to.
function widgetsBehind(node, name) {
  const found = [{ owner: node, widget: findWidget(node, name) }];
  let { origin, subgraphInput } = sourceOf(node, name);
  const passed = new Set();
  while (origin?.type === "Reroute" && !passed.has(origin)) {
    passed.add(origin);
    ({ origin, subgraphInput } = sourceOf(origin, origin.inputs[0].name));
  }
  if (origin?.type === "PrimitiveNode") found.push({ owner: origin, widget: origin.widgets?.[0] });
  if (subgraphInput) found.push(...hostsOf(node.graph).flatMap((host) => widgetsBehind(host, subgraphInput.name)));
  return found.filter(({ widget }) => widget);
}

// The page looks for a pasted node's files at once. Word of the change takes back its "missing" mark.
function announce(node, widget, old) {
  if (!node.graph) return;
  node.onWidgetChanged?.(widget.name, widget.value, old, widget);
  node.setDirtyCanvas(true, true);
}

export function respell(node) {
  for (const { name, options } of node.widgets ?? []) {
    if (!Array.isArray(options.values)) continue;
    for (const { owner, widget } of widgetsBehind(node, name)) {
      const old = widget.value;
      const alike = options.values.filter((choice) => plain(choice) === plain(old));
      if (alike.length !== 1 || alike[0] === old) continue;
      widget.value = alike[0];
      setTimeout(() => announce(owner, widget, old));
    }
  }
}
