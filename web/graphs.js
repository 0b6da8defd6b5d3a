// Finding one's way through a workflow's subgraphs.

export function allNodes(root) {
  const graphs = new Set([root]);
  for (const graph of graphs) {
    for (const node of graph.nodes) if (node.isSubgraphNode()) graphs.add(node.subgraph);
  }
  return [...graphs].flatMap((graph) => graph.nodes);
}

// The nodes that stand for a subgraph. Each has its own values for the subgraph's promoted widgets.
export function hostsOf(subgraph) {
  return allNodes(subgraph.rootGraph).filter((node) => node.isSubgraphNode() && node.subgraph === subgraph);
}

export function findWidget(node, name) {
  return node.widgets?.find((widget) => widget.name === name);
}

// What is linked to an input: a node's output or one of the subgraph's own inputs. Empty where nothing is.
export function sourceOf(node, name) {
  const link = node.graph.getLink(node.inputs.find((input) => input.name === name)?.link);
  if (!link) return {};
  if (link.originIsIoNode) return { link, subgraphInput: node.graph.inputs[link.origin_slot] };
  return { link, origin: node.graph.getNodeById(link.origin_id) };
}
