// Fit a chart from reporting/chart_data.py to the width of its container, and add tooltips and links.
// The server computes the limits, ticks and tick labels. The SVG needs no stylesheet, so it can be downloaded as it is.
import {
  AXIS_COLOUR, FOREGROUND, LINE_HEIGHT_PX,
  appendElement, createSvg, drawLines, drawText, measureMaxWidth, measureWidth, setAttributes, wrapText,
} from "./svg.js";

const GRID_COLOUR = "#eeedf3";
const WRAPPED_LINE_PX = 14, HOVER_RADIUS_PX = 14, POINT_LAYER_COUNT = 6;

const drawLine = (parent, x1, y1, x2, y2, stroke) => appendElement(parent, "line", { x1, y1, x2, y2, stroke });

// Return a function from a data value to a pixel coordinate.
function createScale(axis, startPx, endPx) {
  const transform = axis.log ? Math.log : Number, [low, high] = axis.limits.map(transform);
  return (value) => Math.round(10 * (startPx + (endPx - startPx) * (transform(value) - low) / (high - low))) / 10;
}

// Draw the colour bar and the legend entries, and return their height.
function drawLegend(svg, { legend, colour_bar: colourBar }, width) {
  let x = 0, y = LINE_HEIGHT_PX / 2;
  if (colourBar) {
    const maxWidth = Math.min(measureWidth(colourBar.label), width / 2);
    drawText(svg, colourBar.label, 0, y, { fill: FOREGROUND, maxWidth });
    drawText(svg, colourBar.low_label, maxWidth + 14, y);
    x = maxWidth + measureWidth(colourBar.low_label) + 20;
    for (const fill of colourBar.colours) {
      appendElement(svg, "rect", { x, y: y - 5, width: 14, height: 10, fill });
      x += 14;
    }
    drawText(svg, colourBar.high_label, x + 6, y);
    x += measureWidth(colourBar.high_label) + 26;
  }
  for (const { label, colour } of legend) {
    const maxWidth = Math.min(measureWidth(label), width - 18);
    if (x && x + maxWidth + 18 > width) [x, y] = [0, y + LINE_HEIGHT_PX];
    appendElement(svg, "circle", { cx: x + 6, cy: y, r: 5, fill: colour });
    drawText(svg, label, x + 17, y, { fill: FOREGROUND, maxWidth });
    x += maxWidth + 32;
  }
  return x ? y + LINE_HEIGHT_PX : 0;
}

// A mark has one colour, so one path can hold all its shapes. Each function returns the path commands of shape i.
const PATH_BUILDERS = {
  points: (mark, i, x, y) => `M${x(mark.x[i])},${y(mark.y[i])}h.01`,
  line: (mark, i, x, y) => `${i ? "L" : "M"}${x(mark.x[i])},${y(mark.y[i])}`,
  steps: (mark, i, x, y) => (i ? `H${x(mark.x[i])}V${y(mark.y[i])}` : `M${x(mark.x[i])},${y(mark.y[i])}`),
  ticks: (mark, i, x, y) => `M${x(mark.x[i])},${y(mark.y[i]) - mark.size_px / 2}v${mark.size_px}`,
  segments: (mark, i, x, y) => `M${x(mark.x[i])},${y(mark.y[i])}L${x(mark.x_end[i])},${y(mark.y_end[i])}`,
  rectangles: (mark, i, x, y) => `M${x(mark.x[i])},${y(mark.y[i])}H${x(mark.x_end[i])}V${y(mark.y_end[i])}H${x(mark.x[i])}Z`,
};

function drawMark(svg, mark, x, y) {
  const { kind, colour, opacity } = mark, shapes = mark.x.map((_, i) => PATH_BUILDERS[kind](mark, i, x, y));
  const style = {
    class: kind, opacity, fill: "none", stroke: colour, "stroke-width": mark.line_width_px, "stroke-linejoin": "round",
    "stroke-dasharray": mark.dashed ? "4 4" : undefined,
    ...{ points: { "stroke-linecap": "round", "stroke-width": mark.size_px }, rectangles: { fill: colour, "stroke-width": 0.6 } }[kind],
  };
  // A path does not darken where it overlaps itself, so translucent points are distributed over several paths.
  const layerCount = Math.min(kind === "points" && opacity < 1 ? POINT_LAYER_COUNT : 1, shapes.length);
  for (let layer = 0; layer < layerCount; layer++) {
    appendElement(svg, "path", { ...style, d: shapes.filter((_, i) => i % layerCount === layer).join("") });
  }
}

function addPointInteraction(svg, marks, x, y) {
  const tooltip = document.getElementById("tooltip");
  const marker = appendElement(svg, "circle", { class: "hover-marker", r: 7, fill: "none", stroke: FOREGROUND, display: "none" });
  const points = marks.flatMap((mark) => mark.tooltips.map((text, i) => ({ cx: x(mark.x[i]), cy: y(mark.y[i]), text, link: mark.links[i] })));
  function findNearestPoint({ clientX, clientY }) {
    const { left, top } = svg.getBoundingClientRect();
    let nearest, minDistance = HOVER_RADIUS_PX;
    for (const point of points) {
      const distance = Math.hypot(left + point.cx - clientX, top + point.cy - clientY);
      if (distance <= minDistance) [nearest, minDistance] = [point, distance];
    }
    return nearest;
  }
  svg.onmousemove = svg.onmouseleave = (event) => {
    const point = event.type === "mousemove" && findNearestPoint(event);
    tooltip.hidden = !point;
    setAttributes(marker, { display: point ? "inline" : "none", cx: point?.cx, cy: point?.cy });
    svg.style.cursor = point?.link ? "pointer" : "";
    if (!point) return;
    tooltip.textContent = point.text;
    tooltip.style.left = `${Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20)}px`;
    tooltip.style.top = `${Math.min(event.clientY + 14, innerHeight - tooltip.offsetHeight - 8)}px`;
  };
  svg.onclick = (event) => {
    const link = findNearestPoint(event)?.link;
    if (link && !event.target.closest("a")) location.assign(link);
  };
}

// Draw the grid lines and the tick labels. In a narrow chart, skip an x label that would overlap the previous one.
function drawTicks(svg, chart, { left, right, top, bottom, x, y }) {
  chart.y.ticks.forEach((value, i) => {
    drawLine(svg, left, y(value), right, y(value), GRID_COLOUR);
    drawText(svg, chart.y.tick_labels[i], left - 8, y(value), { anchor: "end" });
  });
  const minSpacing = measureMaxWidth(chart.x.tick_labels) + 8;
  let previousX = -Infinity;
  chart.x.ticks.forEach((value, i) => {
    drawLine(svg, x(value), top, x(value), bottom, GRID_COLOUR);
    if (x(value) - previousX < minSpacing) return;
    previousX = x(value);
    drawText(svg, chart.x.tick_labels[i], previousX, bottom + 14, { anchor: "middle" });
  });
  if (chart.x.ticks.length) drawLine(svg, left, bottom, right, bottom, AXIS_COLOUR);
}

export function drawChart(container, chart) {
  const width = container.clientWidth, { marks, rows, risk_table: riskTable } = chart, hasRiskTable = riskTable.length > 0;
  const svg = createSvg({ role: "group", "aria-label": [chart.y.label, chart.x.label].filter(Boolean).join(" against ") });
  const background = appendElement(svg, "rect", { fill: "#fff" });
  const maxWidth = width * (hasRiskTable ? 0.2 : 0.5), rowLines = rows.map((row) => wrapText(row.label, maxWidth));
  const labelWidth = Math.min(measureMaxWidth([...riskTable.map((row) => row.label), ...rowLines.flat()]), maxWidth);
  const tickWidth = measureMaxWidth(chart.y.tick_labels);
  const left = Math.max(labelWidth + (hasRiskTable ? 26 : 12), tickWidth + (chart.y.label ? 32 : 8));
  const right = width - measureMaxWidth(rows.map((row) => row.note)) - 18;
  const top = drawLegend(svg, chart, width) + 8;
  const bottom = top + Math.max(chart.height_px, ...rowLines.map((lines) => (lines.length * WRAPPED_LINE_PX + 8) * rows.length));
  const x = createScale(chart.x, left, right), y = createScale(chart.y, bottom, top);

  drawTicks(svg, chart, { left, right, top, bottom, x, y });
  rows.forEach(({ href, note }, index) => {
    const parent = href ? appendElement(svg, "a", { href }) : svg;
    drawLines(parent, rowLines[index], left - 12, y(index), { lineHeight: WRAPPED_LINE_PX, anchor: "end", fill: FOREGROUND, maxWidth });
    if (note) drawText(svg, note, width, y(index), { anchor: "end" });
  });
  let height = bottom + (chart.x.ticks.length ? 22 : 0);
  const centre = (left + right) / 2, axisLabelWidth = 2 * Math.min(centre, width - centre);
  const axisLines = wrapText(chart.x.label, axisLabelWidth), axisLabelY = height + (axisLines.length + 1) / 2 * WRAPPED_LINE_PX;
  drawLines(svg, axisLines, centre, axisLabelY, { lineHeight: WRAPPED_LINE_PX, anchor: "middle", maxWidth: axisLabelWidth });
  height += axisLines.length * WRAPPED_LINE_PX;
  if (chart.y.label) {
    drawText(svg, chart.y.label, -(top + bottom) / 2, left - tickWidth - 24, { anchor: "middle", maxWidth: chart.height_px, transform: "rotate(-90)" });
  }
  if (hasRiskTable) drawText(svg, "At risk", 0, height, { fill: FOREGROUND, bold: true });
  for (const row of riskTable) {
    height += LINE_HEIGHT_PX;
    drawText(svg, row.label, left - 26, height, { anchor: "end", fill: row.colour, maxWidth, bold: true });
    row.counts.forEach((count, i) => drawText(svg, count, x(chart.x.ticks[i]), height, { anchor: "middle", fill: FOREGROUND }));
  }
  height += LINE_HEIGHT_PX / 2;

  for (const mark of marks) drawMark(svg, mark, x, y);
  setAttributes(background, { width, height });
  setAttributes(svg, { width, height, viewBox: `0 0 ${width} ${height}` });
  addPointInteraction(svg, marks, x, y);
  container.replaceChildren(svg);
}
