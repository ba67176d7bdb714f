// Draws a run's graph. Text from tasks is only ever set as textContent.
"use strict";
(() => {
    const [HEIGHT, PAD, MIN_WIDTH, MAX_WIDTH, READABLE_SCALE] = [52, 12, 104, 230, 0.7];
    const canvas = document.querySelector(".graph .canvas");
    if (!canvas) return;
    const textContext = document.createElement("canvas").getContext("2d");
    const state = { text: null, topology: null, layout: null, zoom: null, nodes: new Map() };

    function appendSvg(parent, tag, attributes, text) {
        const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
        Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
        if (text !== undefined) element.textContent = text;
        return parent.appendChild(element);
    }

    function measureWidth(text, font) {
        textContext.font = `${font} ${getComputedStyle(canvas).fontFamily}`;
        return textContext.measureText(text).width;
    }

    function truncateText(text, font, width) {
        const characters = [...text].slice(0, 80);
        if (measureWidth(text, font) <= width) return text;
        while (characters.length && measureWidth(`${characters.join("")}…`, font) > width) characters.pop();
        return `${characters.join("")}…`;
    }

    // Nodes are named by index, because dagre mishandles a name such as "constructor".
    function layOut(nodes, rankdir) {
        const graph = new dagre.graphlib.Graph();
        graph.setGraph({ rankdir, nodesep: 22, ranksep: 44, marginx: 20, marginy: 24 });
        nodes.forEach((node, index) => {
            const minWidth = node.is_collapsed ? MIN_WIDTH + 50 : MIN_WIDTH;
            const width = Math.min(MAX_WIDTH, Math.max(minWidth, measureWidth(node.label, "600 13px") + 2 * PAD + 1));
            graph.setNode(`n${index}`, { width, height: HEIGHT });
        });
        nodes.forEach((node, index) => node.after.forEach((from) => graph.setEdge(`n${from}`, `n${index}`, { to: index })));
        dagre.layout(graph);
        return graph;
    }

    function chooseLayout(nodes) {
        const horizontal = layOut(nodes, "LR");
        if (horizontal.graph().width * READABLE_SCALE <= canvas.clientWidth) return horizontal;
        const vertical = layOut(nodes, "TB");
        return vertical.graph().width < horizontal.graph().width ? vertical : horizontal;
    }

    // Connects the side midpoints of two boxes, through the bend points that avoid other boxes.
    function buildEdgePath(graph, edge) {
        const isHorizontal = graph.graph().rankdir === "LR";
        const getSideMidpoint = ({ x, y, width, height }, sign) => (isHorizontal ? { x: x + (sign * width) / 2, y } : { x, y: y + (sign * height) / 2 });
        const { points } = graph.edge(edge);
        const bends = points.length > 3 ? points.slice(1, -1) : [];
        const stops = [getSideMidpoint(graph.node(edge.v), 1), ...bends, getSideMidpoint(graph.node(edge.w), -1)];
        const curves = stops.slice(1).map((to, i) => {
            const from = stops[i];
            const [x, y] = [(from.x + to.x) / 2, (from.y + to.y) / 2];
            return `C${isHorizontal ? `${x},${from.y} ${x},${to.y}` : `${from.x},${y} ${to.x},${y}`} ${to.x},${to.y}`;
        });
        return `M${stops[0].x},${stops[0].y}${curves.join("")}`;
    }

    function buildSvg(nodes) {
        const graph = (state.layout = chooseLayout(nodes));
        canvas.replaceChildren();
        const svg = appendSvg(canvas, "svg", { viewBox: `0 0 ${graph.graph().width} ${graph.graph().height}`, "aria-label": "Workflow graph" });
        const arrow = appendSvg(svg, "marker", { id: "ray-arrow", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 5, markerHeight: 5, orient: "auto" });
        appendSvg(arrow, "path", { d: "M0,0L8,4L0,8z" });
        for (const edge of graph.edges()) {
            appendSvg(svg, "path", { class: "edge", d: buildEdgePath(graph, edge), "marker-end": "url(#ray-arrow)", "data-to": graph.edge(edge).to });
        }
        nodes.forEach((_, index) => {
            const { x, y, width } = graph.node(`n${index}`);
            state.nodes.set(index, appendSvg(svg, "a", { transform: `translate(${x - width / 2},${y - HEIGHT / 2})` }));
        });
        resize();
    }

    function drawNode(node, index) {
        const [link, { width }] = [state.nodes.get(index), state.layout.node(`n${index}`)];
        const text = JSON.stringify(node);
        if (link.drawnJson === text) return;
        link.drawnJson = text;
        link.replaceChildren();
        Object.assign(link.dataset, { statusClass: node.status_class, state: node.state, key: node.label });
        if (node.url) link.setAttribute("href", node.url);
        const [contentWidth, top] = [width - 2 * PAD, node.segments.length ? 19 : 22];
        appendSvg(link, "title", {}, `${node.label}: ${node.detail}`);
        for (const shift of node.is_collapsed ? [6, 3, 0] : [0]) {
            appendSvg(link, "rect", { class: "box", x: shift, y: -shift, width, height: HEIGHT, rx: node.is_wait ? 18 : 6 });
        }
        appendSvg(link, "text", { class: "label", x: PAD, y: top }, truncateText(node.label, "600 13px", contentWidth));
        appendSvg(link, "text", { class: "detail", x: PAD, y: top + 16 }, truncateText(node.detail, "11.5px", contentWidth));
        if (node.segments.length) appendSvg(link, "rect", { class: "track", x: PAD, y: 42, width: contentWidth, height: 4 });
        let x = PAD;
        for (const [statusClass, fraction] of node.segments) {
            appendSvg(link, "rect", { class: "segment", "data-status-class": statusClass, x, y: 42, width: contentWidth * fraction, height: 4 });
            x += contentWidth * fraction;
        }
    }

    const getFitScale = () => Math.min(1.15, (canvas.clientWidth - 2) / state.layout.graph().width);
    const getScale = () => state.zoom ?? Math.max(READABLE_SCALE, getFitScale());

    function resize() {
        if (!state.layout) return;
        const { width, height } = state.layout.graph();
        canvas.firstChild.setAttribute("width", width * getScale());
        canvas.firstChild.setAttribute("height", height * getScale());
    }

    function drawGraph() {
        const text = document.getElementById("ray-graph").textContent;
        if (text === state.text) return;
        state.text = text;
        const nodes = JSON.parse(text);
        if (!nodes.length) return;
        const topology = JSON.stringify(nodes.map((node) => [node.label, node.after]));
        if (topology !== state.topology) buildSvg(nodes);
        state.topology = topology;
        nodes.forEach(drawNode);
        for (const edge of canvas.querySelectorAll(".edge")) {
            edge.classList.toggle("unreached", !nodes[edge.dataset.to].is_reached);
        }
    }

    document.addEventListener("click", ({ target }) => {
        const { zoom } = target.dataset;
        if (!zoom || !state.layout) return;
        const fitScale = Math.min(getFitScale(), (innerHeight * 0.68) / state.layout.graph().height);
        state.zoom = zoom === "fit" ? fitScale : Math.min(2, Math.max(0.05, getScale() * zoom));
        resize();
    });
    canvas.addEventListener("pointermove", (event) => {
        if (event.buttons === 1 && event.pointerType === "mouse") canvas.scrollBy(-event.movementX, -event.movementY);
    });
    addEventListener("resize", resize);
    document.addEventListener("ray:refreshed", drawGraph);
    drawGraph();
})();
