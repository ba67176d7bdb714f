// Draws each .chart from the dashboard's series, and again when they, the size or the theme change.
"use strict";
(() => {
    const LEGEND_HEIGHT = 26;
    const compact = new Intl.NumberFormat(undefined, { notation: "compact", maximumSignificantDigits: 3 });
    const UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"], [0.001, "ms"]];
    const FORMATS = {
        count: (value) => compact.format(value),
        seconds(value) {
            const [size, unit] = UNITS.find(([minimum]) => value >= minimum) ?? UNITS.at(-1);
            return value ? `${compact.format(value / size)} ${unit}` : "0";
        },
    };
    const plots = new Map();
    const readData = () => JSON.parse(document.getElementById("ray-charts").textContent);
    const getSize = (container) => ({ width: container.clientWidth, height: container.clientHeight - LEGEND_HEIGHT });

    function createPlot(container, { timezone, times, charts }) {
        const { unit, series } = charts[container.dataset.chart];
        const getColor = (name) => getComputedStyle(container).getPropertyValue(`--${name}`).trim();
        const axis = {
            stroke: () => getColor("body-quiet-color"),
            grid: { stroke: () => getColor("hairline-color"), width: 1 },
            ticks: { show: false },
            font: `11px ${getComputedStyle(container).fontFamily}`,
        };
        const spansDays = times.at(-1) - times[0] > 2 * 86400;
        const createFormat = (parts) => new Intl.DateTimeFormat(undefined, { timeZone: timezone, hourCycle: "h23", ...parts });
        const timeParts = { hour: "2-digit", minute: "2-digit" };
        const tickFormat = createFormat(spansDays ? { month: "short", day: "numeric" } : timeParts);
        const legendFormat = createFormat(spansDays ? { weekday: "short", ...timeParts } : timeParts);
        const getLatestValue = (plot, index) => plot.data[index].findLast((value) => value !== null);
        const options = {
            ...getSize(container),
            padding: [10, 14, 0, 0],
            tzDate: (seconds) => uPlot.tzDate(new Date(seconds * 1000), timezone),
            cursor: { y: false, drag: { x: false } },
            legend: { markers: { width: 0, fill: (_, index) => index && getColor(series[index - 1].status_class) } },
            scales: { y: { range: (_, low, high) => [0, high * 1.1 || 1] } },
            axes: [
                { ...axis, size: 26, space: 64, values: (_, ticks) => ticks.map((at) => tickFormat.format(at * 1000)) },
                { ...axis, size: 52, values: (_, ticks) => ticks.map(FORMATS[unit]) },
            ],
            series: [
                { label: " ", value: (_, at) => (at ? legendFormat.format(at * 1000) : "") },
                ...series.map(({ label, status_class }) => ({
                    label,
                    stroke: getColor(status_class),
                    fill: `${getColor(status_class)}22`,
                    width: 1.6,
                    // A point between two nulls has no line segment, so it is drawn as a dot.
                    points: { size: 4, fill: getColor(status_class), show: false, filter: findIsolatedPoints },
                    value(plot, value, index, cursorIndex) {
                        const shown = cursorIndex === null ? getLatestValue(plot, index) : value;
                        return Number.isFinite(shown) ? FORMATS[unit](shown) : "–";
                    },
                })),
            ],
        };
        const plot = new uPlot(options, [[], ...series.map(() => [])], container);
        new ResizeObserver(() => plot.setSize(getSize(container))).observe(container);
        return plot;
    }

    function findIsolatedPoints(plot, index) {
        const values = plot.data[index];
        const isNull = (i) => (values[i] ?? null) === null;
        return [...values.keys()].filter((i) => !isNull(i) && isNull(i - 1) && isNull(i + 1));
    }

    function drawCharts() {
        const data = readData();
        for (const container of document.querySelectorAll(".chart")) {
            if (!plots.has(container)) plots.set(container, createPlot(container, data));
            plots.get(container).setData([data.times, ...data.charts[container.dataset.chart].series.map((line) => line.values)]);
        }
    }

    document.addEventListener("ray:refreshed", drawCharts);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
    new MutationObserver(drawCharts).observe(document.documentElement, { attributeFilter: ["data-theme"] });
    drawCharts();
})();
